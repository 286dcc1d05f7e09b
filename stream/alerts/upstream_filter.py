"""The high-pass or low-pass filter that a detector's strain passed before it was read.

Whitening undoes such a filter's gain, so the detector seems more sensitive than it was, and a
causal filter also delays the signal. The filter is inferred from the PSD, whose unfiltered shape
has a Gaussian mixture as its prior. See docs/localization.md.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np
from scipy.special import log_ndtr, logsumexp, softmax

from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF
from chirpwatch.kernels.whitening import compute_passband
from chirpwatch.stream.estimation.event_strain import EventStrain

MIN_LOG_BAYES_FACTOR = 5.0
"""Of a filter against none. With less, the response is not changed."""

GAIN_QUANTILES = 0.375, 0.625, 0.125, 0.875
"""Of the attenuation's posterior. Each gives a zero-phase filter and a causal one."""

_FREQUENCIES = np.geomspace(21, 400, 48)
_FINE_FREQUENCIES, _MAX_LINE_BINS = np.arange(19, 420, 0.5), 17
_MAX_PEAK_POINTS = 3
"""Peaks of the PSD are removed if they are narrower than this in either grid of frequencies."""

_STOPBAND_RATIO = 200
"""`smooth_psds` raises a stopband to this multiple of its floor."""

_EDGE_HZ, _EDGE_BINS = 1.5, 13
"""The whitening filter blurs a stopband's edge by the first. The second spans 3 Hz each way."""

_MAX_LOW_FREQUENCY, _MAX_WHITE_LOG_STD = 38, 0.15
_HIGH_PASS_CORNERS, _LOW_PASS_CORNERS = np.geomspace(12, 200, 72), np.geomspace(60, 600, 59)
_ORDERS = 1, 2, 3, 4, 6, 8, 12


@dataclass(frozen=True)
class _Butterworth:
    """A filter of `order` with its `corner` in Hz, applied `pass_count` times."""

    is_high_pass: bool
    corner: float
    order: int
    pass_count: int

    def compute_log_gains(self, frequencies: np.ndarray) -> np.ndarray:
        """Return the log of the amplitude gain at `frequencies` in Hz."""
        exponent = self.order * (-2 if self.is_high_pass else 2)
        return -self.pass_count / 2 * np.logaddexp(0, exponent * np.log(frequencies / self.corner))

    def compute_causal_phases(self, frequencies: np.ndarray) -> np.ndarray:
        """Return the phase in radians at `frequencies` in Hz, if every pass runs forward."""
        ratios = self.corner / frequencies if self.is_high_pass else -frequencies / self.corner
        angles = np.pi * (np.arange(self.order)[:, None] + 0.5) / self.order
        phases = np.arctan2(ratios + np.cos(angles), np.sin(angles)).sum(axis=0)
        return self.pass_count * phases


def list_corrected_strains(event_strain: EventStrain) -> list[EventStrain]:
    """Return copies of `event_strain` whose `responses` include equally probable upstream filters.

    The first has a zero-phase filter of nearly the median gain, and the second the causal filter of
    that gain. If no detector's PSD shows a filter, the only item is `event_strain` itself.
    """
    bin_count = event_strain.responses.shape[1]
    frequencies = np.maximum(np.arange(bin_count), 1) * HIGH_FREQUENCY_CUTOFF / bin_count
    draws = [_draw_filters(response, frequencies) for response in event_strain.responses]
    if not any(draws):
        return [event_strain]
    shape = len(GAIN_QUANTILES), len(draws), bin_count
    log_gains, phases = np.zeros(shape), np.zeros(shape)
    for row, detector_draws in enumerate(draws):
        for index, butterworth in detector_draws:
            log_gains[index, row] += butterworth.compute_log_gains(frequencies)
            phases[index, row] += butterworth.compute_causal_phases(frequencies)
    # The floor keeps the products of responses from being subnormal.
    zero_phase = event_strain.responses * np.exp(np.maximum(log_gains, -10))
    responses = np.stack([zero_phase, zero_phase * np.exp(1j * phases)], axis=1, dtype=np.complex64)
    return [replace(event_strain, responses=item) for item in np.concatenate(responses)]


def _draw_filters(response: np.ndarray, frequencies: np.ndarray) -> list[tuple[int, _Butterworth]]:
    """The filters that `response` shows, each with the index of its quantile in GAIN_QUANTILES."""
    log_psd, is_limit = _compute_log_psd(response, frequencies)
    if _is_unfiltered(log_psd, is_limit):
        return []
    likelihood = _ShapeLikelihood(log_psd, is_limit)
    no_filter = np.zeros(len(_FREQUENCIES))
    best = {True: no_filter, False: no_filter}
    draws: dict[bool, list[_Butterworth]] = {True: [], False: []}
    # A band-pass is fitted one edge at a time. Only a stopband is evidence of a low-pass, because
    # real PSDs also fall above their broad peaks.
    for is_high_pass in (True, False, True) if is_limit[-1] else (True,):
        filters, log_powers = _get_filter_grid(is_high_pass)
        values = likelihood.evaluate(np.vstack([no_filter, log_powers]) + best[not is_high_pass])
        best[is_high_pass], draws[is_high_pass] = no_filter, []
        if logsumexp(values[1:]) - np.log(len(filters)) - values[0] > MIN_LOG_BAYES_FACTOR:
            order = np.argsort(likelihood.compute_attenuations(log_powers))
            rows = order[softmax(values[1:])[order].cumsum().searchsorted(GAIN_QUANTILES)]
            best[is_high_pass] = log_powers[values[1:].argmax()]
            draws[is_high_pass] = [filters[row] for row in rows]
    return [*enumerate(draws[True]), *enumerate(draws[False])]


def _is_unfiltered(log_psd: np.ndarray, is_limit: np.ndarray) -> bool:
    """Whether the PSD rises toward low frequencies as a detector's does, or is white noise's."""
    is_low = _FREQUENCIES < _MAX_LOW_FREQUENCY
    if is_limit.any():
        # `smooth_psds` raises the low frequencies of white noise.
        return not is_limit[~is_low].any() and log_psd[~is_limit].std() < _MAX_WHITE_LOG_STD
    return bool((log_psd > _get_shape_prior()[0].min(axis=0))[is_low].all())


def _compute_log_psd(response: np.ndarray, frequencies: np.ndarray) -> tuple[np.ndarray, ...]:
    """The log PSD at _FREQUENCIES, without lines and in any unit, and where it is an upper limit.

    `smooth_psds` raises what is below its floor. So a stopband is a plateau, and the PSD just
    inside its edge is near the floor.
    """
    from scipy.ndimage import grey_opening, minimum_filter1d

    bins = frequencies.searchsorted(_FINE_FREQUENCIES)
    log_psd = 2 * np.log(compute_passband(_FINE_FREQUENCIES) / (abs(response[bins]) + 1e-30))
    log_psd = grey_opening(log_psd, _MAX_LINE_BINS, mode="nearest")
    log_psd -= log_psd.min()
    excesses = log_psd - 2 * np.log(np.maximum(50 / _FINE_FREQUENCIES, 1))
    is_raised = excesses > np.log(_STOPBAND_RATIO / 3)
    edges = _FINE_FREQUENCIES[is_raised & (minimum_filter1d(excesses, _EDGE_BINS) < 1)]
    center = _FINE_FREQUENCIES[log_psd.argmin()]
    start, stop = edges[edges < center].max(initial=0), edges[edges > center].min(initial=np.inf)
    is_limit = _FREQUENCIES.clip(start + _EDGE_HZ, stop - _EDGE_HZ) != _FREQUENCIES
    bins = _FINE_FREQUENCIES.searchsorted(_FREQUENCIES)
    log_psd = grey_opening(log_psd[bins], _MAX_PEAK_POINTS, mode="nearest")
    return log_psd - (is_limit & is_raised[bins]) * np.log(_STOPBAND_RATIO), is_limit


class _ShapeLikelihood:
    """The likelihood of filters, for the results of `_compute_log_psd`."""

    def __init__(self, log_psd: np.ndarray, is_limit: np.ndarray) -> None:
        self._log_psd, self._is_limit = log_psd, is_limit
        self._means, covariance = _get_shape_prior()
        self._precision = np.linalg.inv(covariance[~is_limit][:, ~is_limit])
        cross = covariance[~is_limit][:, is_limit]
        self._regression = self._precision @ cross
        variances = covariance.diagonal()[is_limit] - (cross * self._regression).sum(axis=0)
        self._limit_stds = np.sqrt(variances)

    def evaluate(self, log_powers: np.ndarray) -> np.ndarray:
        """Return the log likelihoods (n,) of the log power gains (n, frequencies)."""
        measured, limited = ~self._is_limit, self._is_limit
        residuals, filters = self._log_psd - self._means, log_powers[:, measured]
        shapes = residuals[:, measured]
        # The quadratic form of shapes - filters, expanded so that all pairs take one product.
        weighted_shapes, weighted_filters = shapes @ self._precision, filters @ self._precision
        values = weighted_shapes @ filters.T - (weighted_filters * filters).sum(axis=1) / 2
        values -= (weighted_shapes * shapes).sum(axis=1, keepdims=True) / 2
        if limited.any():
            shape_margins = residuals[:, limited] - shapes @ self._regression
            margins = shape_margins[:, None] - (log_powers[:, limited] - filters @ self._regression)
            # The limits are strongly correlated, so only the tightest counts.
            values += log_ndtr((margins / self._limit_stds).min(axis=2))
        return np.logaddexp.reduce(values)

    def compute_attenuations(self, log_powers: np.ndarray) -> np.ndarray:
        """Return the fraction (n,) of an inspiral's apparent squared SNR that filters remove."""
        weights = np.exp(-self._log_psd) * _FREQUENCIES ** (-4 / 3) * ~self._is_limit
        return 1 - np.exp(log_powers) @ weights / weights.sum()


@cache
def _get_filter_grid(is_high_pass: bool) -> tuple[list[_Butterworth], np.ndarray]:
    """The equally probable filters, and their log power gains (filters, frequencies)."""
    corners = _HIGH_PASS_CORNERS if is_high_pass else _LOW_PASS_CORNERS
    filters = [_Butterworth(is_high_pass, *row) for row in product(corners, _ORDERS, (1, 2))]
    return filters, np.array([2 * item.compute_log_gains(_FREQUENCIES) for item in filters])


@cache
def _get_shape_prior() -> tuple[np.ndarray, np.ndarray]:
    """The means (shapes, frequencies) and the covariance of an unfiltered log PSD.

    A shape sums a flat term, two power laws that rise toward low frequencies, and shot noise. The
    numbers cover the real PSDs of LIGO and Virgo from O1 to O4, and their design curves.
    """
    ratios = 1 / _FREQUENCIES
    means = [
        np.log(1 + (knee * ratios) ** exponent + (steep_knee * ratios) ** 11 + (500 * ratios) ** -2)
        for knee, exponent, steep_knee in product((48, 60, 72, 85), (3.2, 4), (0, 30, 36, 42))
    ]
    low, high = 1 / (1 + (60 * ratios) ** -3), 1 / (1 + (500 * ratios) ** 2)
    offsets = np.array([np.full_like(low, 10), 0.15 * low, 0.9 * high])
    ripples, scatters = 0.07 + 0.4 * low, 0.04 + 0.04 * low
    correlations = np.exp(-2 * abs(np.log(ratios / ratios[:, None])))
    covariance = offsets.T @ offsets + np.outer(ripples, ripples) * correlations
    return np.array(means), covariance + np.diag(scatters**2)
