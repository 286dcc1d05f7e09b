import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chirpwatch.kernels.constants import STRAIN_SCALE
from chirpwatch.kernels.fir import get_resampler_history
from chirpwatch.stream.conditioning.chunks import ChunkAssembler, prefetch
from chirpwatch.stream.conditioning.validation import StrainValidator
from chirpwatch.stream.core.segment_tracker import StateSegment
from chirpwatch.stream.core.strain import Gap, StrainBlock

RATE, STEP_LENGTH, STEP_TICKS = 1024, 512, 8192
HISTORY = get_resampler_history(RATE)
STRAIN = np.random.default_rng(0).normal(0, 1e-21, 8 * STEP_LENGTH)
SCALED = np.pad(STRAIN * STRAIN_SCALE, (HISTORY, 0)).astype(np.float32)


@given(st.lists(st.integers(1, 4095), unique=True, max_size=12))
def test_steps_are_independent_of_block_boundaries(boundaries):
    validator = StrainValidator("H1", pytest.fail)
    parts = zip([0, *sorted(boundaries)], np.split(STRAIN, sorted(boundaries)), strict=True)
    steps = [
        segment.clip(step, step)
        for start, part in parts
        for segment in validator.add(StrainBlock("H1", 16 * start, RATE, part))
        for step in range(segment.first_step, segment.last_step + 1)
    ]
    assert [segment.first_step for segment in steps] == list(range(1, 9))
    for index, segment in enumerate(steps):
        expected = SCALED[index * STEP_LENGTH :][: HISTORY + STEP_LENGTH]
        np.testing.assert_array_equal(segment.samples, expected)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(np.nan, "NaN or infinity"), (0, "zeros"), (1e30, "values that are not calibrated strain")],
)
def test_invalid_step_splits_block_and_clears_resampler_history(value, cause):
    strain, gaps = STRAIN.copy(), []
    strain[3 * STEP_LENGTH - 2 : 3 * STEP_LENGTH], strain[5 * STEP_LENGTH] = value, 0
    before, after = StrainValidator("H1", gaps.append).add(StrainBlock("H1", 0, RATE, strain))
    assert gaps == [StateSegment("H1", 2 * STEP_TICKS, 3 * STEP_TICKS, cause)]
    assert (before.first_step, before.last_step, after.first_step, after.last_step) == (1, 2, 4, 8)
    assert not after.samples[:HISTORY].any()


def test_block_that_overlaps_a_gap_ending_between_samples_loses_only_the_first_step():
    validator, boundary = StrainValidator("H1", lambda _: None), 3 * STEP_LENGTH + 100
    blocks = [
        Gap("H1", 0, 1001, "no data"),
        StrainBlock("H1", 0, RATE, STRAIN[:boundary]),
        StrainBlock("H1", 16 * boundary, RATE, STRAIN[boundary:]),
    ]
    segments = [segment for block in blocks for segment in validator.add(block)]
    assert [(item.first_step, item.last_step) for item in segments] == [(2, 3), (4, 4), (5, 8)]


def test_chunk_waits_for_slowest_detector_and_splits_at_gaps():
    assembler = ChunkAssembler(["H1", "L1"])
    for start in (0, 100 * STEP_TICKS):
        assembler.add(StrainBlock("H1", start, RATE, STRAIN))
    assert assembler.pop_chunk().segments == []
    assembler.add(Gap("L1", 0, 103 * STEP_TICKS, "no data"))
    parts = [
        (part.last_step, [(segment.first_step, segment.last_step) for segment in part.segments])
        for part in assembler.pop_chunk().split(0, 6)
    ]
    assert parts == [(6, [(1, 6)]), (12, [(7, 8)]), (100, []), (103, [(101, 103)])]


def test_prefetch_preserves_order_and_propagates_errors():
    def generate():
        yield from range(3)
        raise OSError("unreadable")

    items = prefetch(generate())
    assert [next(items) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(OSError, match="unreadable"):
        next(items)
