"""The baseline's two-detector events, and their background from time slides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pycbc.detector import Detector
from pycbc.events.coinc import cluster_coincs, time_coincidence
from pycbc.events.ranking import get_newsnr_sgveto

from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.errors import InputError
from chirpwatch.training.campaign.pycbc_baseline.ranking import (
    TIMING_ERROR_SECONDS,
    CoincidenceRanker,
    NoiseFits,
)
from chirpwatch.training.campaign.pycbc_baseline.singles import SegmentTriggers

_SLIDE_STEP_SECONDS = 0.05
_CLUSTER_SECONDS = 1
_MIN_NETWORK_NEWSNR = 6.5
"""Noise exceeds this about once a minute. Weaker coincidences are not ranked."""


@dataclass(frozen=True)
class Coincidences:
    """Clustered coincident events.

    times, statistics, snrs: (n,) each zero-lag event's GPS time, statistic and network SNR.
    segment_indices: (n,) the index of each one's segment.
    background: (m,) the statistics of the events in `background_seconds` of time slides.
    """

    times: np.ndarray
    statistics: np.ndarray
    snrs: np.ndarray
    segment_indices: np.ndarray
    background: np.ndarray
    background_seconds: float


def find_coincidences(
    segments: Sequence[SegmentTriggers],
    ranking: str,
    use_time_slides: bool = False,
    log_priors: np.ndarray | None = None,
    noise_fits: NoiseFits | None = None,
) -> Coincidences:
    """Form, rank and cluster the coincidences of each segment. Slides stay within a segment.

    `ranking`, `log_priors` and `noise_fits` are as for CoincidenceRanker.
    """
    banks = [segment.templates for segment in segments]
    if not banks or not all(np.array_equal(bank, banks[0]) for bank in banks):
        raise InputError("segments must be one or more, all filtered with the same templates")
    if use_time_slides and not all(segment.is_complete for segment in segments):
        raise InputError("time slides need segments that were filtered in full")
    ranker = CoincidenceRanker(ranking, segments[0].templates, log_priors, noise_fits)
    step = _SLIDE_STEP_SECONDS if use_time_slides else 0.0
    events = [_find_events(segment, ranker, step) for segment in segments]
    times, statistics, snrs, background = map(np.concatenate, zip(*events, strict=True))
    segment_indices = np.repeat(np.arange(len(events)), [len(columns[0]) for columns in events])
    # Each slide overlaps by one step less than the previous one.
    durations = [segment.end - segment.start for segment in segments]
    seconds = sum(duration**2 / step - duration for duration in durations) if step else 0.0
    return Coincidences(times, statistics, snrs, segment_indices, background, seconds)


def _find_events(
    segment: SegmentTriggers, ranker: CoincidenceRanker, step: float
) -> tuple[np.ndarray, ...]:
    """Return the zero-lag times, statistics and network SNRs, and the time slides' statistics."""
    h1, l1, slide_ids = _pair_triggers(segment, step)
    if not len(slide_ids):
        return tuple(np.empty((4, 0), np.float32))
    statistics = ranker.compute_statistics({"H1": h1, "L1": l1}, slide_ids, step)
    end_times = h1["end_time"], l1["end_time"]
    indices = cluster_coincs(
        statistics, *end_times, slide_ids, step, _CLUSTER_SECONDS, method="cython"
    )
    zero_lag, background = indices[slide_ids[indices] == 0], indices[slide_ids[indices] != 0]
    times = (h1["end_time"][zero_lag] + l1["end_time"][zero_lag]) / 2
    snrs = np.hypot(h1["snr"][zero_lag], l1["snr"][zero_lag])
    return times, statistics[zero_lag], snrs, statistics[background]


def _pair_triggers(
    segment: SegmentTriggers, step: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return H1's and L1's triggers that coincide in template and time, and their slide ids."""
    window = Detector("H1").light_travel_time_to_detector(Detector("L1")) + TIMING_ERROR_SECONDS
    tables = [segment.triggers[detector] for detector in SEARCH_DETECTORS]
    h1_powers, l1_powers = (get_newsnr_sgveto(table) ** 2 for table in tables)
    h1_times, l1_times = (table["end_time"] - segment.start for table in tables)
    template_ids = np.arange(len(segment.templates) + 1)
    h1_bounds, l1_bounds = (np.searchsorted(table["template_id"], template_ids) for table in tables)
    pairs = [np.empty((3, 0), int)]
    for template_id in np.flatnonzero(np.diff(h1_bounds) * np.diff(l1_bounds)):
        h1_start, h1_stop = h1_bounds[template_id : template_id + 2]
        l1_start, l1_stop = l1_bounds[template_id : template_id + 2]
        h1_indices, l1_indices, slide_ids = time_coincidence(
            h1_times[h1_start:h1_stop], l1_times[l1_start:l1_stop], window, step
        )
        pair = np.array([h1_indices + h1_start, l1_indices + l1_start, slide_ids], int)
        pairs.append(pair[:, h1_powers[pair[0]] + l1_powers[pair[1]] >= _MIN_NETWORK_NEWSNR**2])
    h1_indices, l1_indices, slide_ids = np.concatenate(pairs, axis=1)
    return tables[0][h1_indices], tables[1][l1_indices], slide_ids
