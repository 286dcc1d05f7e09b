"""The half-second steps, the position of a merger in a window, and the time slides.

A window is searched once the raw data reaches its step. The whitened data then ends RESAMPLER_DELAY
earlier, and a merger's age is measured back from that end. These numbers set the latency.
"""

import numpy as np

from chirpwatch.kernels.coincidence import LAG_COUNT
from chirpwatch.kernels.constants import SAMPLE_RATE, SAMPLES_PER_STEP, SNR_SAMPLE_RATE
from chirpwatch.kernels.fir import RESAMPLER_DELAY
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND, to_ticks

STEPS_PER_SECOND = SAMPLE_RATE // SAMPLES_PER_STEP
TICKS_PER_STEP = TICKS_PER_SECOND // STEPS_PER_SECOND
TICKS_PER_SNR_SAMPLE = TICKS_PER_SECOND // SNR_SAMPLE_RATE

MIN_MERGER_AGE_SECONDS, MAX_MERGER_AGE_SECONDS = 0.04, 0.67
"""The part of a window that is searched. With the resampler's delay, that is up to 0.73 s old."""

CLUSTER_DELAY_SECONDS = 0.16
"""A younger merger than this waits for the next window, in case a better candidate follows it."""

TIME_SLIDE_COUNT = 4096
"""They turn a day of data into 11 years of background."""

TIME_SLIDE_OFFSETS = np.append(0, SNR_SAMPLE_RATE + (LAG_COUNT + 1) * np.arange(TIME_SLIDE_COUNT))
"""SNR samples into the secondary detector's past. Slide 0 is zero lag.

Their spacing exceeds the coincidence window, so no two slides test the same pair of samples.
"""

SINGLE_SLIDE_IDS = {name: id for id, name in enumerate(SEARCH_DETECTORS, TIME_SLIDE_COUNT + 1)}
"""In a table of events, these follow the time slides, and mark one detector's background."""

MAX_TEMPLATE_SECONDS = 7.0
"""The lightest templates start here, at about 25 Hz."""

_MAX_SLIDE_SECONDS = TIME_SLIDE_OFFSETS[-1] / SNR_SAMPLE_RATE
HISTORY_STEPS = STEPS_PER_SECOND * int(_MAX_SLIDE_SECONDS + MAX_TEMPLATE_SECONDS + 4)
"""The whitened strain that the search of one window reads: every slide, a template and a margin."""

FIRST_WINDOW_SECONDS = 9
"""The valid strain that the first PSD estimate and the filters need."""


def get_window_end[Steps: (int, np.ndarray)](step: Steps) -> Steps:
    """Return the tick at which the whitened data of `step` ends."""
    return step * TICKS_PER_STEP - RESAMPLER_DELAY * (TICKS_PER_SECOND // SAMPLE_RATE)


def get_final_step[Ticks: (int, np.ndarray)](ticks: Ticks) -> Ticks:
    """Return the first step in whose window a merger at `ticks` is CLUSTER_DELAY_SECONDS old."""
    delay = to_ticks(CLUSTER_DELAY_SECONDS) - get_window_end(0)
    return (ticks + (delay + TICKS_PER_STEP - 1)) // TICKS_PER_STEP
