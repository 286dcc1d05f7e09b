"""The baseline's single-detector triggers in one segment of strain."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, log2

import numpy as np
from pycbc.conversions import tau0_from_mass1_mass2
from pycbc.psd import find_trigger_value

from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.errors import InputError
from chirpwatch.training.campaign.pycbc_baseline.conditioning import (
    FILTER_SAMPLE_RATE,
    LOW_FREQUENCY_CUTOFF,
    OverwhitenedStrain,
    overwhiten_strain,
)
from chirpwatch.training.campaign.pycbc_baseline.matched_filter import (
    RINGDOWN_SAMPLES,
    TRIGGER_DTYPE,
    BaselineTemplate,
    MatchedFilter,
    build_template,
)

_START_PAD_SECONDS, _END_PAD_SECONDS = 32, 16
_MIN_SEGMENT_SECONDS = 2 * (_START_PAD_SECONDS + _END_PAD_SECONDS)
_MAX_TEMPLATE_SECONDS = 20
_INJECTION_WINDOW_SAMPLES = FILTER_SAMPLE_RATE // 2
_CHIRP_TIME_WINDOW_SECONDS, _CHIRP_TIME_WINDOW_FRACTION = 0.5, 0.15

_Schedule = dict[tuple[int, int], dict[int, Sequence[int]]]
"""The first valid sample of each FFT block, by (duration, valid sample count) and template id."""


@dataclass(frozen=True)
class SegmentTriggers:
    """The triggers from GPS `start` to `end`.

    templates: (n, 4) mass1, mass2, spin1z and spin2z.
    triggers: each detector's table of TRIGGER_DTYPE, sorted by template id.
    is_complete: false if only the times around injections were filtered.
    """

    start: int
    end: int
    templates: np.ndarray
    triggers: dict[str, np.ndarray]
    is_complete: bool


def find_single_triggers(
    strains: Mapping[str, np.ndarray],
    start: int,
    sample_rate: int,
    templates: np.ndarray,
    injections: Sequence[tuple[float, float, float]] | None = None,
    psd_strains: Mapping[str, np.ndarray] | None = None,
) -> SegmentTriggers:
    """Filter the raw H1 and L1 `strains`, which begin at GPS `start`, with `templates` (n, 4).

    injections: (GPS time, mass1, mass2) of each. Only the half second around each is then
        filtered, with the templates of similar chirp time.
    psd_strains: the same strains without injections, for the PSD and its variation. Injections
        that are a few seconds apart would bias them.
    """
    bank = [build_template(*row) for row in templates.tolist()]
    if (seconds := max(template.duration for template in bank)) > _MAX_TEMPLATE_SECONDS:
        raise InputError(
            f"the baseline's templates can last at most {_MAX_TEMPLATE_SECONDS} s, "
            f"but one lasts {seconds:.0f} s"
        )
    duration = min(len(strains[detector]) for detector in SEARCH_DETECTORS) // sample_rate
    if duration < _MIN_SEGMENT_SECONDS:
        raise InputError(f"the baseline needs {_MIN_SEGMENT_SECONDS} s of strain, not {duration} s")
    valid_start, valid_end = start + _START_PAD_SECONDS, start + duration - _END_PAD_SECONDS
    if injections is None:
        schedule = _schedule_full_search(bank, duration)
    else:
        rows = np.reshape(injections, (-1, 3))
        is_valid = (valid_start <= rows[:, 0]) & (rows[:, 0] < valid_end)
        schedule = _schedule_injection_search(bank, rows[is_valid] - [start, 0, 0])
    triggers = {}
    for detector in SEARCH_DETECTORS:
        psd_strain = psd_strains[detector] if psd_strains else None
        strain = overwhiten_strain(strains[detector], sample_rate, psd_strain)
        table = _filter_strain(strain, bank, schedule)
        table["psd_var_val"] = find_trigger_value(strain.psd_variation, table["end_time"], 0, 1)
        table["end_time"] += start
        triggers[detector] = table[table["end_time"] < valid_end]
    return SegmentTriggers(valid_start, valid_end, templates, triggers, injections is None)


def _schedule_full_search(bank: Sequence[BaselineTemplate], duration: int) -> _Schedule:
    schedule: _Schedule = defaultdict(dict)
    start = _START_PAD_SECONDS * FILTER_SAMPLE_RATE
    stop = (duration - _END_PAD_SECONDS) * FILTER_SAMPLE_RATE
    for template_id, template in enumerate(bank):
        # The cost of a chi-square is proportional to the block's length, so short ones are faster.
        block_seconds = 16 if template.duration <= 3 else 32
        stride = (block_seconds - ceil(template.duration)) * FILTER_SAMPLE_RATE - RINGDOWN_SAMPLES
        schedule[block_seconds, stride][template_id] = range(start, stop, stride)
    return schedule


def _schedule_injection_search(
    bank: Sequence[BaselineTemplate], injections: np.ndarray
) -> _Schedule:
    """Apply the chirp-time window of PyCBC's InjFilterRejector, widened for longer signals."""
    times, mass1, mass2 = injections.T
    first_samples = np.rint(times * FILTER_SAMPLE_RATE).astype(int) - _INJECTION_WINDOW_SAMPLES // 2
    chirp_times = tau0_from_mass1_mass2(mass1, mass2, LOW_FREQUENCY_CUTOFF)
    windows = _CHIRP_TIME_WINDOW_SECONDS + _CHIRP_TIME_WINDOW_FRACTION * chirp_times
    margin_seconds = (_INJECTION_WINDOW_SAMPLES + RINGDOWN_SAMPLES) / FILTER_SAMPLE_RATE
    schedule: _Schedule = defaultdict(dict)
    for template_id, template in enumerate(bank):
        chirp_time = tau0_from_mass1_mass2(*template.parameters[:2], LOW_FREQUENCY_CUTOFF)
        if samples := first_samples[np.abs(chirp_times - chirp_time) <= windows].tolist():
            block_seconds = max(2 ** ceil(log2(template.duration + margin_seconds)), 4)
            schedule[block_seconds, _INJECTION_WINDOW_SAMPLES][template_id] = samples
    return schedule


def _filter_strain(
    strain: OverwhitenedStrain, bank: Sequence[BaselineTemplate], schedule: _Schedule
) -> np.ndarray:
    """Return the triggers, sorted by template id, with times from the start of `strain`."""
    tables = [np.empty(0, TRIGGER_DTYPE)] * len(bank)
    for block_shape, first_samples_by_template in schedule.items():
        matched_filter = MatchedFilter(strain, *block_shape)
        for template_id, first_samples in first_samples_by_template.items():
            tables[template_id] = matched_filter.find_triggers(bank[template_id], first_samples)
            tables[template_id]["template_id"] = template_id
    return np.concatenate(tables, dtype=TRIGGER_DTYPE)
