"""Searching archived strain, and estimating a merger in it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from chirpwatch.stream.alerts.alert import EventUpdate
from chirpwatch.stream.alerts.template_selection import find_best_template
from chirpwatch.stream.conditioning.conditioner import BlockWhitener
from chirpwatch.stream.conditioning.schedule import WHITENING_MEMORY_STEPS
from chirpwatch.stream.conditioning.strain_buffer import WhitenedStrainBuffer
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS, SNR_ONLY_DETECTORS
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.geometry import FIRST_WINDOW_SECONDS, TICKS_PER_STEP
from chirpwatch.stream.core.gps_time import to_seconds, to_ticks
from chirpwatch.stream.core.segment_tracker import MISSING, SegmentTracker, StateSegment
from chirpwatch.stream.estimation.event_strain import (
    EventStrain,
    extract_event_strains,
    get_due_step,
    get_event_sample_count,
)
from chirpwatch.stream.offline.chunk_scheduler import ANALYSIS_CHUNK_TICKS, analyze_archive
from chirpwatch.stream.offline.executor import SERIAL_EXECUTOR, TaskExecutor
from chirpwatch.stream.offline.search_interval import SearchInterval
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.pipeline import record_builder
from chirpwatch.stream.pipeline.analysis_result import (
    AnalysisResult,
    SearchSummary,
    load_event_strains,
)
from chirpwatch.stream.pipeline.event_updates import build_updates, localize_event
from chirpwatch.stream.pipeline.factory import load_estimator
from chirpwatch.stream.pipeline.pipeline import PASSED_MESSAGE, Pipeline, get_cached_pipeline
from chirpwatch.stream.records import Estimate, Record
from chirpwatch.stream.search.template_bank import TemplateBank
from chirpwatch.stream.settings import Settings
from chirpwatch.stream.significance.background_file import load_backgrounds, save_backgrounds
from chirpwatch.stream.significance.selection import Selection, select_offline
from chirpwatch.stream.sources.archive.archive import Archive

logger = logging.getLogger(__name__)

_ESTIMATES_PER_BATCH = 64
_WHITENING_HISTORY_TICKS = WHITENING_MEMORY_STEPS * TICKS_PER_STEP


@dataclass(frozen=True)
class OfflineConfig:
    """The options of an archive search that are not `Settings`.

    interval: the requested merger times.
    checkpoint_directory: the results of finished chunks, from which the same search resumes.
    background: a file whose background is added to the search's, and is replaced by the sum.
    event_data_store: an empty store for the triggers' strain and the segments of `interval`.
    on_segments: receives the segments of `interval`.
    on_update: receives each trigger with its strain, its sky map and its estimate.
    """

    interval: SearchInterval = field(default_factory=SearchInterval)
    executor: TaskExecutor = SERIAL_EXECUTOR
    checkpoint_directory: Path | None = None
    background: Path | None = None
    event_data_store: EventDataStore = field(default_factory=partial(EventDataStore, None))
    on_segments: Callable[[list[StateSegment]], object] = lambda _: None
    on_update: Callable[[EventUpdate], object] = lambda _: None
    has_estimates: bool = True


def search_archive(
    archive: Archive,
    settings: Settings,
    progress_callback: Callable[[float], object] = lambda _: None,
    config: OfflineConfig | None = None,
) -> list[Record]:
    """Return each trigger in `archive`, followed by its estimate.

    `progress_callback` receives each completed fraction of the work.
    """
    config, pipeline = config or OfflineConfig(), Pipeline(archive.detectors, settings)
    total, fingerprint = SearchSummary(), pipeline.engine.ranking_fingerprint
    if config.background and config.background.exists():
        pipeline.backgrounds = load_backgrounds(config.background, fingerprint)
    content_key = fingerprint + pipeline.estimator.model.digest
    get_worker_pipeline = partial(get_cached_pipeline, archive.detectors, settings, content_key)
    get_pipeline = (lambda: pipeline) if config.executor is SERIAL_EXECUTOR else get_worker_pipeline
    if pipeline.engine.screen.model.device == "cuda":
        config.executor.assign_gpus()
    with TemporaryDirectory() as temporary_directory:
        directory = config.checkpoint_directory or Path(temporary_directory)
        paths = analyze_archive(
            archive, get_pipeline, fingerprint, directory, config.executor, progress_callback
        )
        tracked = []
        pipeline.restart()
        for path in paths.values():
            result = AnalysisResult.load(path)
            tracked += result.add_to(pipeline.far_estimator)
            total.extend(result.summary)
        _report_segments(pipeline, total, config)
        selections = select_offline(pipeline.far_estimator, tracked, settings.max_far)
        requested = (item for item in selections if item.candidate.time in config.interval.ticks)
        records = []
        for batch in batched(requested, _ESTIMATES_PER_BATCH):
            records += _build_records(archive, pipeline, batch, paths, config)
    if config.background:
        save_backgrounds(pipeline.backgrounds, config.background)
    return records


def _build_records(
    archive: Archive,
    pipeline: Pipeline,
    selections: Sequence[Selection],
    paths: dict[int, Path],
    config: OfflineConfig,
) -> list[Record]:
    """Return each selection's trigger and estimate, and pass on its strain and its sky map."""
    times = [item.candidate.time for item in selections]
    steps = pipeline.estimator.post_merger_steps
    triggers, snr_only_strains = [], []
    for selection, time in zip(selections, times, strict=True):
        buffer = _whiten_up_to(archive, SNR_ONLY_DETECTORS, get_due_step(time, steps))
        triggers.append(pipeline.build_trigger(selection, buffer))
        snr_only_strains += extract_event_strains(buffer, [time], steps)
    if not config.has_estimates:
        return [*triggers]
    events = _get_event_strains(archive, times, steps, paths, config.executor)
    events = [
        replace(event, id=trigger.id).append_detectors(snr_only_strain)
        for event, trigger, snr_only_strain in zip(events, triggers, snr_only_strains, strict=True)
    ]
    updates = build_updates(pipeline.engine, pipeline.estimator, triggers, events)
    for update in updates:
        config.event_data_store.save_event_strain(update.event_strain)
        config.on_update(update)
    return [record for update in updates for record in (update.trigger, update.estimate) if record]


def _report_segments(pipeline: Pipeline, total: SearchSummary, config: OfflineConfig) -> None:
    tracker = SegmentTracker()
    tracker.add_segments(_fill_missing_segments(total.state_segments))
    tracker.require_data()
    pipeline.log_runtime()
    for detector in pipeline.engine.detectors:
        logger.info("%s", tracker.format_summary(detector))
    logger.info(PASSED_MESSAGE, total.passed_window_count, total.window_count)
    segments = config.interval.clip_segments(tracker.drain())
    config.event_data_store.add_segments(segments)
    config.on_segments(segments)


def _get_event_strains(
    archive: Archive,
    times: Sequence[int],
    post_merger_steps: int,
    paths: dict[int, Path],
    executor: TaskExecutor,
) -> list[EventStrain]:
    """Return the strain of mergers at ticks `times`: as the search saved it, or whitened again."""
    events: dict[int, EventStrain] = {}
    for index, group in groupby(sorted(times), key=lambda time: time // ANALYSIS_CHUNK_TICKS):
        events |= load_event_strains(paths[index], list(group))
    # The chunk may have been searched for another estimator, which needs another length.
    length = get_event_sample_count(post_merger_steps)
    events = {time: event for time, event in events.items() if event.strains.shape[1] == length}
    tasks = (
        (archive.crop(time - _WHITENING_HISTORY_TICKS, time + _WHITENING_HISTORY_TICKS), time)
        for time in times
        if time not in events
    )
    whitened = list(executor.map_tasks(partial(_whiten_event, post_merger_steps), tasks))
    events |= {event.time: event for event in whitened}
    return [events[time] for time in times]


def _whiten_event(post_merger_steps: int, task: tuple[Archive, int]) -> Iterator[EventStrain]:
    archive, time = task
    buffer = _whiten_up_to(archive, SEARCH_DETECTORS, get_due_step(time, post_merger_steps))
    yield from extract_event_strains(buffer, [time], post_merger_steps)


def _fill_missing_segments(segments: Sequence[StateSegment]) -> Iterator[StateSegment]:
    """Recompute the MISSING segments, since a worker that starts inside one cannot detect it."""
    end_ticks: dict[str, int] = {}
    for segment in (item for item in segments if item.state != MISSING):
        previous_end = end_ticks.get(segment.detector, segment.start)
        if segment.start - previous_end >= 2 * TICKS_PER_STEP:
            yield StateSegment(segment.detector, previous_end, segment.start, MISSING)
        yield segment
        end_ticks[segment.detector] = segment.end


def analyze_event(archive: Archive, gps: float, settings: Settings) -> tuple[Estimate, EventStrain]:
    """Return the estimate and the strain of the loudest merger within 0.2 s of GPS time `gps`."""
    start, end = to_seconds(archive.start), to_seconds(archive.end)
    if not start <= gps <= end:
        raise InputError(f"--gps {gps} is outside the files, which span {start:.1f} to {end:.1f}")
    time, estimator = to_ticks(gps), load_estimator(settings)
    steps, bank = estimator.post_merger_steps, TemplateBank.load(settings.bank)
    end_step = get_due_step(time, steps) + 1
    buffer = _whiten_up_to(archive, SEARCH_DETECTORS, end_step, logging.WARNING)
    if not extract_event_strains(buffer, [time], steps)[0].detectors:
        raise InputError(
            f"no detector can be analyzed at GPS {gps}: it is in a gap, or there is too little"
            f" data before it to estimate a PSD, which takes {FIRST_WINDOW_SECONDS} s"
        )
    (event,) = extract_event_strains(buffer, [estimator.locate_merger(buffer, time)], steps)
    buffer = _whiten_up_to(archive, SNR_ONLY_DETECTORS, get_due_step(event.time, steps))
    (snr_only_strain,) = extract_event_strains(buffer, [event.time], steps)
    event = replace(event, id=record_builder.make_event_id(event.time)).append_detectors(
        snr_only_strain
    )
    (estimate,) = record_builder.build_estimate_records(estimator, [event])
    if estimate.chirp_mass:
        template_id = find_best_template(event, bank, estimate.chirp_mass.median)
        estimate = record_builder.add_localization(
            estimate, localize_event(event, bank, template_id)
        )
    return estimate, event


def _whiten_up_to(
    archive: Archive, detectors: Sequence[str], step: int, log_level: int = logging.DEBUG
) -> WhitenedStrainBuffer:
    """Return the whitened strain of the archive's `detectors`, as in a live run at `step`."""
    detectors = [detector for detector in archive.detectors if detector in detectors]
    whitener, end = BlockWhitener(detectors, log_level), step * TICKS_PER_STEP
    if detectors:
        for block in archive.iterate_blocks(start=end - _WHITENING_HISTORY_TICKS, end=end):
            whitener.add(block)
    return whitener.buffer
