"""Driving the engine: blocks of strain in, records out, with false-alarm rates and estimates."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from chirpwatch.kernels.precompile import start_precompiling
from chirpwatch.models.inference.model import get_model_path
from chirpwatch.stream.alerts.alert import EventUpdate
from chirpwatch.stream.alerts.sky_map import compute_sky_map
from chirpwatch.stream.alerts.sky_map_file import encode_fits
from chirpwatch.stream.conditioning.chunks import END_OF_TIME, Chunk, ChunkAssembler
from chirpwatch.stream.conditioning.conditioner import BlockWhitener
from chirpwatch.stream.conditioning.strain_buffer import NO_DATA_SLOT, WhitenedStrainBuffer
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS, SNR_ONLY_DETECTORS
from chirpwatch.stream.core.segment_tracker import SegmentTracker
from chirpwatch.stream.core.strain import Block
from chirpwatch.stream.core.tables import LOUD_STATISTIC, EventTable, LivetimeTable
from chirpwatch.stream.pipeline.analysis_result import AnalysisResult, SearchSummary
from chirpwatch.stream.pipeline.engine import ChunkResult
from chirpwatch.stream.pipeline.event_updates import EventTracker
from chirpwatch.stream.pipeline.factory import build_engine, load_estimator
from chirpwatch.stream.pipeline.record_builder import TriggerBuilder
from chirpwatch.stream.pipeline.warm_up import warm_up
from chirpwatch.stream.records import Record, Trigger
from chirpwatch.stream.search.single_triggers import compute_followup_triggers
from chirpwatch.stream.settings import DEFAULTS, Settings
from chirpwatch.stream.significance.background import BackgroundSet
from chirpwatch.stream.significance.far import FarEstimator
from chirpwatch.stream.significance.noise_model import load_noise_model
from chirpwatch.stream.significance.p_astro import compute_p_astro
from chirpwatch.stream.significance.selection import Selection, TriggerSelector, select_offline

logger = logging.getLogger(__name__)

PASSED_MESSAGE = "%d of %d windows passed the screen"


class Pipeline:
    """Analyzes time in order, for `detectors`: H1, L1 or both, and any SNR_ONLY_DETECTORS."""

    def __init__(self, detectors: Sequence[str], settings: Settings = DEFAULTS) -> None:
        if settings.device == "cpu":
            start_precompiling()
        self._snr_only_detectors = [name for name in detectors if name in SNR_ONLY_DETECTORS]
        self.estimator = load_estimator(settings)
        searched = [detector for detector in detectors if detector in SEARCH_DETECTORS]
        self.engine = build_engine(searched, settings, self.estimator.post_merger_steps)
        self._builder = TriggerBuilder(self.engine.bank, settings, self.engine.screen.model.digest)
        fingerprint, self._max_far = self.engine.ranking_fingerprint, settings.max_far
        noise_model = load_noise_model(get_model_path(settings.screen), fingerprint)
        self.far_estimator = FarEstimator(BackgroundSet(fingerprint), noise_model)
        self.window_count = self.passed_window_count = 0
        self.segment_tracker, self._assembler, self._selector, self._events = self._build_stages()

    def restart(self, last_finalized_step: int = 0, log_level: int = logging.WARNING) -> None:
        """Reset all state but the models and the backgrounds.

        Steps up to `last_finalized_step` only initialize the filters: their records have been
        returned before. Gaps are logged at `log_level`.
        """
        self.engine.reset(last_finalized_step)
        self.far_estimator.reset()
        stages = self._build_stages(log_level)
        self.segment_tracker, self._assembler, self._selector, self._events = stages

    def _build_stages(
        self, log_level: int = logging.WARNING
    ) -> tuple[SegmentTracker, ChunkAssembler, TriggerSelector, EventTracker]:
        selector = TriggerSelector(self.far_estimator, self._max_far)
        snr_only_whitener = BlockWhitener(self._snr_only_detectors, log_level)
        events = EventTracker(self.engine, self.estimator, snr_only_whitener)
        return SegmentTracker(log_level), ChunkAssembler(self.engine.detectors), selector, events

    @property
    def backgrounds(self) -> BackgroundSet:
        """Those that the FARs are counted from."""
        return self.far_estimator.backgrounds

    @backgrounds.setter
    def backgrounds(self, backgrounds: BackgroundSet) -> None:
        self.far_estimator.backgrounds = backgrounds

    @property
    def step(self) -> int:
        """The last step that has been searched."""
        return self.engine.state.step

    @property
    def is_idle(self) -> bool:
        """Between blocks: whether every trigger up to `step` has had its estimate."""
        return not self._events.has_pending_estimate

    @property
    def has_open_event(self) -> bool:
        """Whether a later candidate, or Virgo's data, could still concern a published trigger."""
        previous = self._selector.previous
        may_get_duplicate = previous is not None and self.step < previous.last_duplicate_step
        return may_get_duplicate or self._events.is_awaiting_snr_only

    def get_bns_ranges(self) -> dict[str, float]:
        """Return the latest range in Mpc of each detector that has had data recently."""
        buffer = self.engine.buffer
        return {
            detector: float(buffer.bns_ranges[slot])
            for index, detector in enumerate(buffer.detectors)
            if (slot := buffer.find_latest_slot(index, self.step)) != NO_DATA_SLOT
        }

    def process(self, blocks: Iterable[Block]) -> Iterator[Record]:
        """Live: yield the triggers and the estimates of `process_events`."""
        for output in self.process_events(blocks):
            if isinstance(output, Trigger):
                yield output
            elif output.estimate and not output.is_late:
                yield output.estimate

    def process_events(
        self, blocks: Iterable[Block], has_preliminary_maps: bool = False
    ) -> Iterator[Trigger | EventUpdate]:
        """Live: yield each trigger as soon as it is final, with a FAR from the background so far.

        Its updates follow all triggers of the same block. With `has_preliminary_maps`, the first
        has a map from the strain so far. The next has the estimate, which for a tentative trigger
        waits until nothing can supersede it. One more follows if Virgo's data comes later.
        """
        for block in blocks:
            if block.detector in SNR_ONLY_DETECTORS:
                self._events.add_snr_only_block(block)
            else:
                self._assembler.add(block)
                yield from self._process_live_chunk(has_preliminary_maps)
            yield from self._events.build_late_updates()
        yield from self._process_live_chunk(has_preliminary_maps, END_OF_TIME)

    def analyze_chunks(self, chunks: Iterable[Chunk]) -> AnalysisResult:
        """Offline: return the candidates of `chunks`, and their background events."""
        self.window_count = self.passed_window_count = 0
        summary, loud_times, strains = SearchSummary(), set(), []
        livetime, background = [LivetimeTable.make_empty()], [EventTable.make_empty()]
        for chunk in chunks:
            self.segment_tracker.add_segments(chunk.gaps)
            result = self._process_chunk(chunk)
            livetime += result.livetime
            background += result.background
            summary.candidates += result.candidates
            loud_times |= {
                candidate.time
                for candidate, _ in result.candidates
                if candidate.statistic >= LOUD_STATISTIC and not candidate.is_other_analyzed
            }
            strains += [event for event in result.event_strains if event.time in loud_times]
        summary.state_segments = self.segment_tracker.drain()
        summary.window_count = self.window_count
        summary.passed_window_count = self.passed_window_count
        tables = LivetimeTable.concatenate(livetime), EventTable.concatenate(background)
        return AnalysisResult(self.engine.ranking_fingerprint, *tables, summary, strains)

    def analyze(self, blocks: Iterable[Block]) -> AnalysisResult:
        """Offline: `analyze_chunks` for `blocks`, after which no data follows."""
        chunks = self._assembler.iterate_chunks(blocks, self.engine.max_batch_steps)
        return self.analyze_chunks(chunks)

    def search(self, blocks: Iterable[Block]) -> list[Trigger]:
        """Offline: return the triggers of `blocks`, with FARs from the background of them all."""
        self.backgrounds = BackgroundSet(self.engine.ranking_fingerprint)
        tracked = self.analyze(blocks).add_to(self.far_estimator)
        selections = select_offline(self.far_estimator, tracked, self._max_far)
        return [self.build_trigger(selection) for selection in selections]

    def build_trigger(
        self, selection: Selection, snr_only_buffer: WhitenedStrainBuffer | None = None
    ) -> Trigger:
        """Return the record of a selected candidate. Call it in time order."""
        buffer = snr_only_buffer or self._events.snr_only_whitener.buffer
        bank, screen = self.engine.bank, self.engine.screen.model
        followups = compute_followup_triggers(buffer, selection.candidate, bank, screen)
        p_astro = compute_p_astro(self.far_estimator, selection.candidate)
        return self._builder.build_trigger(selection, followups, p_astro)

    def warm_up(self) -> None:
        """Compile and load everything now, so that the first event is as quick as the rest."""
        self.log_runtime()
        event, bank = warm_up(self.engine, self.estimator), self.engine.bank
        # These need both segment lengths, and between them the most memory.
        for template_id in (
            bank.log_priors.argmax(),
            bank.durations.argmax(),
            len(bank.durations) - 1,
        ):
            sky_map = compute_sky_map(event, bank, int(template_id), self.engine.xp)
        sky_map.compute_distance_quantiles([0.5])
        encode_fits(sky_map, event.id, 0)

    def log_runtime(self) -> None:
        """Log the device and the runtime of the models."""
        model = self.engine.screen.model
        logger.info("The models run on %s, with %s", model.device, model.runtime)

    def log_summary(self) -> None:
        """Log each detector's analyzed time and gaps, and the screen's pass count."""
        for detector in self.engine.detectors:
            logger.info("%s", self.segment_tracker.format_summary(detector))
        snr_only_tracker = self._events.snr_only_whitener.segment_tracker
        for detector in self._snr_only_detectors:
            logger.info("%s", snr_only_tracker.format_summary(detector))
        logger.info(PASSED_MESSAGE, self.passed_window_count, self.window_count)

    def _process_chunk(self, chunk: Chunk) -> ChunkResult:
        result = self.engine.process_chunk(chunk)
        self.segment_tracker.add_segments(result.state_segments)
        self.window_count += result.window_count
        self.passed_window_count += result.passed_window_count
        return result

    def _process_live_chunk(
        self, has_preliminary_maps: bool, last_step: int | None = None
    ) -> Iterator[Trigger | EventUpdate]:
        chunk = self._assembler.pop_chunk(last_step)
        self.segment_tracker.add_segments(chunk.gaps)
        for part in chunk.split_for_latency(self.step):
            result = self._process_chunk(part)
            yield from self._select_live_triggers(result)
            self._events.add_event_strains(result.event_strains)
        if has_preliminary_maps:
            yield from self._events.build_preliminary_updates()
        yield from self._events.build_due_updates()
        self.backgrounds.compact()

    def _select_live_triggers(self, result: ChunkResult) -> Iterator[Trigger | EventUpdate]:
        """Each candidate's FAR is from the background up to its own step, and no later."""
        livetime, background, estimator = result.livetime, result.background, self.far_estimator
        for step, candidates in groupby(result.candidates, key=lambda item: item[1]):
            earlier_livetime, livetime = _split_tables(livetime, step)
            earlier_background, background = _split_tables(background, step)
            tracked = estimator.add_results(earlier_livetime, earlier_background, list(candidates))
            if selection := self._selector.select_step(tracked):
                trigger = self.build_trigger(selection)
                retractions = self._events.add_trigger(trigger, selection)
                yield trigger
                yield from retractions
            estimator.remove_signals(tracked)
        if livetime or background:
            estimator.add_results(livetime, background)


def _split_tables[T: (EventTable, LivetimeTable)](
    tables: list[T], step: int
) -> tuple[list[T], list[T]]:
    """The rows of `tables` up to `step`, and those after it."""
    earlier = [table.select(table.steps <= step) for table in tables]
    return earlier, [table.select(table.steps > step) for table in tables]


_thread_cache = threading.local()


def get_cached_pipeline(detectors: Sequence[str], settings: Settings, contents: str) -> Pipeline:
    """Return this thread's pipeline of its last task, if that was the same: it is initialized.

    `contents` names what is in the files of `settings`, which may change while a worker lives.
    """
    if getattr(_thread_cache, "key", None) != (key := (list(detectors), settings, contents)):
        _thread_cache.pipeline, _thread_cache.key = Pipeline(detectors, settings), key
    return _thread_cache.pipeline
