"""Running each pipeline on a segment. Outputs are named arrays, and the names are stored keys."""

import heapq
import logging
import time
from collections.abc import Iterator, Sequence

import numpy as np

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.geometry import STEPS_PER_SECOND, TICKS_PER_STEP
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND, to_ticks
from chirpwatch.stream.core.strain import Gap, StrainBlock
from chirpwatch.stream.pipeline.pipeline import Pipeline, get_cached_pipeline
from chirpwatch.stream.records import Trigger
from chirpwatch.stream.search.template_bank import TemplateBank
from chirpwatch.stream.settings import Settings
from chirpwatch.stream.significance.background import BackgroundSet
from chirpwatch.stream.sources.blocks import clip_block, split_on_grid
from chirpwatch.training.campaign.recipe import PipelineName, Run
from chirpwatch.training.campaign.segments import Segment, SegmentGenerator

Arrays = dict[str, np.ndarray]

MAX_FAR = 1.0
"""Hz. This is high enough to select every candidate."""

BASELINE_VERSION = 3
"""Increase this when the baseline's triggers change, so that cached ones are not read."""

_UNSCREENED_SECONDS = 2
_UNSCREENED_STEPS = _UNSCREENED_SECONDS * STEPS_PER_SECOND


def _split_segment(segment: Segment, block_seconds: int) -> Iterator[StrainBlock | Gap]:
    def split_block(block: StrainBlock) -> Iterator[StrainBlock | Gap]:
        for interval in split_on_grid(block.start, block.end, to_ticks(block_seconds)):
            yield from clip_block(block, *interval)

    return heapq.merge(*map(split_block, segment.blocks), key=lambda block: block.start)


def _search_offline(pipeline: Pipeline, segment: Segment) -> Arrays:
    return pipeline.analyze(_split_segment(segment, 32)).as_arrays()


def _search_unscreened(pipeline: Pipeline, segment: Segment) -> Arrays:
    """Bypass the screen near each injection, or for every window if there are no injections."""
    if len(segment.injections):
        seconds = segment.injections["gps"].astype(int)
        first_steps = seconds // _UNSCREENED_SECONDS * _UNSCREENED_STEPS
        steps = (first_steps[:, None] + 1 + np.arange(_UNSCREENED_STEPS)).ravel()
    else:
        ticks = [np.arange(block.start, block.end + 1, TICKS_PER_STEP) for block in segment.blocks]
        steps = np.concatenate(ticks) // TICKS_PER_STEP
    screen = pipeline.engine.screen
    screen.unscreened_steps = steps
    try:
        return _search_offline(pipeline, segment)
    finally:
        screen.unscreened_steps = steps[:0]


def _search_live(pipeline: Pipeline, segment: Segment, detector_combination: str) -> Arrays:
    """Return the triggers' FARs, and the background's livetime, duration and event count."""
    records = list(pipeline.process(_split_segment(segment, 8)))
    triggers = [record for record in records if isinstance(record, Trigger)]
    superseded_ids = {trigger.supersedes for trigger in triggers}
    background = pipeline.backgrounds[detector_combination]
    return {
        "fars": np.array([trigger.far for trigger in triggers if trigger.id not in superseded_ids]),
        "lengths": np.array([background.livetime, background.seconds]),
        "events": np.array(background.event_count),
    }


def load_circular_templates(settings: Settings) -> np.ndarray:
    """Return mass1, mass2, spin1z and spin2z (n, 4) of the bank's circular templates."""
    bank = TemplateBank.load(settings.bank)
    return bank.parameters[: bank.circular_template_count]


def _search_baseline(segment: Segment, settings: Settings) -> Arrays:
    from chirpwatch.training.campaign.pycbc_baseline.singles import find_single_triggers

    blocks = segment.blocks
    if len(blocks) != 2 or len({(block.start, block.rate) for block in blocks}) > 1:
        raise InputError("the pycbc pipeline needs strain with no gaps or shifts, at one rate")
    strains = {block.detector: block.strain for block in blocks}
    start, templates = blocks[0].start // TICKS_PER_SECOND, load_circular_templates(settings)
    injections = segment.injections[["gps", "mass1", "mass2"]].tolist() or None
    noise = {block.detector: block.strain for block in segment.noise_blocks} if injections else None
    result = find_single_triggers(strains, start, blocks[0].rate, templates, injections, noise)
    return result.triggers | {"span": np.array([result.start, result.end])}


def _run_pipeline(
    name: PipelineName, run: Run, segment: Segment, settings: Settings, ranking_fingerprint: str
) -> Arrays:
    if name == "pycbc":
        return _search_baseline(segment, settings)
    settings = settings.model_copy(update={"max_far": MAX_FAR})
    pipeline = get_cached_pipeline(run.detectors, settings, ranking_fingerprint)
    pipeline.restart(log_level=logging.DEBUG)
    pipeline.backgrounds = BackgroundSet(ranking_fingerprint)
    if run.is_live:
        return _search_live(pipeline, segment, run.detector_combination)
    search = _search_unscreened if name == "unscreened" else _search_offline
    return search(pipeline, segment)


def analyze_segment(
    generator: SegmentGenerator,
    settings: Settings,
    ranking_fingerprint: str,
    task: tuple[int, Sequence[PipelineName]],
) -> Iterator[tuple[int, PipelineName, Arrays]]:
    """Generate the segment whose index is in `task`, and yield each pipeline's output for it."""
    index, pipeline_names = task
    segment = generator.generate_segment(index)
    for name in pipeline_names:
        start_time = time.process_time()
        arrays = _run_pipeline(name, generator.run, segment, settings, ranking_fingerprint)
        cpu_seconds = np.array(time.process_time() - start_time)
        yield index, name, arrays | {"injected": segment.injections, "cpu_seconds": cpu_seconds}
