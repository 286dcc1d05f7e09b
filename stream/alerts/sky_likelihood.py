"""From an event's strain to the likelihood of each sky direction. See docs/localization.md."""

from dataclasses import dataclass
from functools import cache
from types import ModuleType

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from chirpwatch.kernels import fft
from chirpwatch.kernels.backend import iterate_tiles, to_host
from chirpwatch.kernels.coincidence import log_sum_exp
from chirpwatch.kernels.constants import (
    HIGH_FREQUENCY_CUTOFF,
    SAMPLE_RATE,
    SNR_SAMPLE_RATE,
    STRAIN_SCALE,
)
from chirpwatch.kernels.importance_weights import select_without_replacement
from chirpwatch.kernels.matched_filter import compute_band_spectrum
from chirpwatch.kernels.sky_localization import SnrSamples, marginalize_directions
from chirpwatch.models.features.heterodyne import HETERODYNE_DURATION, MERGER_TIME
from chirpwatch.models.features.inputs import HETERODYNE_SLICE
from chirpwatch.stream.alerts.upstream_filter import list_corrected_strains
from chirpwatch.stream.core.gps_time import to_seconds
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.search.template_bank import TemplateBank

MAX_EFFECTIVE_SNR = 40.0
"""SNRs are scaled to stay below this: calibration and waveforms are good to a few percent."""

NEIGHBORHOOD_COUNT, MAX_TEMPLATE_COUNT, SAMPLE_COUNT = 3, 24, 32
"""The neighborhoods that are filtered, their best templates, and (template, time) samples."""

_SERIES_RATE = 4096
_MAX_TIME_OFFSET_SECONDS = 1 / 16
"""Between the trigger's time and the peak of another template."""

_MAX_LAG_SECONDS = 1 / 32
"""More than the light travel time between any two detectors."""

_PADDING_SAMPLES = 8
"""At SNR_SAMPLE_RATE: the half length of the filter that upsamples a series to _SERIES_RATE."""

_PADDED_HALF_WIDTH = _PADDING_SAMPLES + round(
    (_MAX_TIME_OFFSET_SECONDS + _MAX_LAG_SECONDS) * SNR_SAMPLE_RATE
)
_POST_MERGER_SECONDS = HETERODYNE_DURATION - MERGER_TIME
_PROPOSAL_EXPONENT = 0.7
"""Samples are drawn from a wider distribution than their posterior, for the tails of the map."""

_MAX_LOG_EVIDENCE_DEFICIT, _MAX_LOG_BOUND_DEFICIT = 8.0, 25.0
"""Templates, and a direction's samples, that are so far below the best are skipped."""

_CPU_TILE_TEMPLATES = 16
_HORIZON_FREQUENCIES = np.arange(19.0, HIGH_FREQUENCY_CUTOFF, 2)


@dataclass(frozen=True)
class SkyLikelihood:
    """The likelihood of an event, and the geometry of its detectors in equatorial coordinates.

    tensors: (detectors, 3, 3) the response tensors.
    baselines: (detectors, 3) in light seconds, from the detector that has the samples' times.
    """

    samples: SnrSamples
    tensors: np.ndarray
    baselines: np.ndarray

    def evaluate(self, directions: np.ndarray) -> np.ndarray:
        """Return (3, n): the log likelihood, and the mean distance (Mpc) and its square.

        `directions` (n, 3) are unit vectors, none of them at a pole.
        """
        patterns = compute_antenna_patterns(self.tensors, directions)
        lags = (_MAX_LAG_SECONDS - directions @ self.baselines.T) * _SERIES_RATE
        return to_host(marginalize_directions(self.samples, patterns, lags))


def build_sky_likelihood(
    event_strain: EventStrain, bank: TemplateBank, template_id: int, xp: ModuleType = np
) -> SkyLikelihood:
    """Return the likelihood, marginalized over `template_id` and its neighbors in `bank`.

    If a detector's strain was filtered upstream, it is marginalized over that filter too.
    """
    template_ids = _find_neighbors(bank, template_id)
    responses = np.array([item.responses for item in list_corrected_strains(event_strain)])
    padded_series, norms = _filter_templates(event_strain, responses, bank, template_ids, xp)
    tensors, locations = get_geometry(event_strain.detectors, to_seconds(event_strain.time))

    # A hypothesis is a pair of responses and a template.
    powers = abs(padded_series[..., _PADDING_SAMPLES:-_PADDING_SAMPLES]) ** 2
    trigger_powers = powers[:, template_ids.searchsorted(template_id)]
    reference = int(trigger_powers[:, powers.shape[2] // 2].argmax())
    baselines = locations - locations[reference]
    network_powers = _sum_coincident_powers(powers, baselines, SNR_SAMPLE_RATE)
    scale = (1 + float(network_powers.max() / MAX_EFFECTIVE_SNR**2) ** 2) ** -0.25
    log_priors = np.tile(bank.log_priors[template_ids], len(responses))
    log_evidences = log_sum_exp(scale**2 / 2 * network_powers, axis=1) + log_priors
    best = np.argsort(-log_evidences)[: MAX_TEMPLATE_COUNT * len(responses)]
    best = best[log_evidences[best] > log_evidences.max() - _MAX_LOG_EVIDENCE_DEFICIT]

    series = scale * padded_series[:, best] @ _get_upsampling_matrix()
    log_bounds = _sum_coincident_powers(abs(series) ** 2, baselines, _SERIES_RATE) / 2
    log_bounds += log_priors[best, None]
    sample_count = SAMPLE_COUNT * min(len(responses), 2)
    indices, log_probabilities = _draw_samples(log_bounds.ravel(), sample_count)
    rows, times = np.unravel_index(indices, log_bounds.shape)
    windows = sliding_window_view(series, round(2 * _MAX_LAG_SECONDS * _SERIES_RATE) + 1, axis=2)
    sensitivities = (norms / np.linalg.norm(norms, axis=0))[:, best[rows]].T
    response_rows, template_rows = np.divmod(best[rows], len(template_ids))
    sampled_ids, columns = np.unique(template_ids[template_rows], return_inverse=True)
    horizons = _compute_horizons(responses, bank.parameters[sampled_ids])[response_rows, columns]
    samples = SnrSamples(
        xp.asarray(np.ascontiguousarray(windows[:, rows, times].swapaxes(0, 1), np.complex64)),
        xp.asarray(np.ascontiguousarray(sensitivities, np.float32)),
        xp.asarray(log_priors[best[rows]] - log_probabilities, np.float32),
        xp.asarray(scale * horizons, np.float32),
        float(log_bounds.max() - _MAX_LOG_BOUND_DEFICIT),
    )
    return SkyLikelihood(samples, tensors, baselines)


def _find_neighbors(bank: TemplateBank, template_id: int) -> np.ndarray:
    """The sorted ids of the neighborhoods in which `template_id` is nearest to the center."""
    rows, ranks = np.nonzero(bank.neighbor_template_ids == template_id)
    nearest = rows[np.argsort(ranks, kind="stable")[:NEIGHBORHOOD_COUNT]]
    return np.union1d(bank.neighbor_template_ids[nearest], template_id)


def _filter_templates(
    event_strain: EventStrain,
    responses: np.ndarray,
    bank: TemplateBank,
    template_ids: np.ndarray,
    xp: ModuleType,
) -> tuple[np.ndarray, np.ndarray]:
    """The padded SNR series (detectors, hypotheses, samples), and the whitened templates' norms.

    The hypotheses are all templates with the first of `responses` (n, detectors, bins), and so on.
    """
    seconds = HETERODYNE_DURATION
    if bank.durations[template_ids].max() < seconds / 2 - _POST_MERGER_SECONDS:
        seconds //= 2
    max_duration = seconds - _POST_MERGER_SECONDS - _MAX_TIME_OFFSET_SECONDS
    center = round((seconds - _POST_MERGER_SECONDS) * SNR_SAMPLE_RATE)
    samples = slice(center - _PADDED_HALF_WIDTH, center + _PADDED_HALF_WIDTH + 1)
    strains = event_strain.strains[:, HETERODYNE_SLICE][:, -seconds * SAMPLE_RATE :]
    responses = xp.asarray(responses.swapaxes(0, 1)[..., :: HETERODYNE_DURATION // seconds].copy())
    spectra = compute_band_spectrum(xp.asarray(strains.copy()))[:, None] * responses.conj()
    spectra = spectra.reshape(-1, bin_count := spectra.shape[2])
    gains = abs(responses.reshape(spectra.shape)) ** 2
    norms = xp.empty((len(spectra), len(template_ids)), np.float32)
    series = xp.empty((*norms.shape, 2 * _PADDED_HALF_WIDTH + 1), np.complex64)
    for tile in iterate_tiles(xp, len(template_ids), _CPU_TILE_TEMPLATES):
        templates = bank.compute_spectra(template_ids[tile], seconds, max_duration, xp).conj()
        norms[:, tile] = xp.sqrt(gains @ (abs(templates) ** 2).T)
        products = xp.zeros((len(templates), seconds * SNR_SAMPLE_RATE), np.complex64)
        for row, spectrum in enumerate(spectra):
            xp.multiply(spectrum, templates, out=products[:, :bin_count])
            series[row, tile] = fft.ifft(products)[:, samples]
    series *= 1 / norms[..., None]
    shape = len(strains), -1
    return to_host(series).reshape(*shape, series.shape[2]), to_host(norms).reshape(shape)


@cache
def _get_upsampling_matrix() -> np.ndarray:
    """The Kaiser-windowed sinc (padded samples, samples at _SERIES_RATE), for an SNR's band."""
    step, half_width = SNR_SAMPLE_RATE / _SERIES_RATE, _PADDED_HALF_WIDTH - _PADDING_SAMPLES
    inputs = np.arange(-_PADDED_HALF_WIDTH, _PADDED_HALF_WIDTH + 1)
    offsets = np.arange(-half_width, half_width + step, step) - inputs[:, None]
    window = np.i0(12 * np.sqrt(np.maximum(1 - (offsets / _PADDING_SAMPLES) ** 2, 0))) / np.i0(12)
    carrier = np.exp(1j * np.pi * offsets * HIGH_FREQUENCY_CUTOFF / SNR_SAMPLE_RATE)
    taps = np.sinc(offsets) * window * carrier * (abs(offsets) < _PADDING_SAMPLES)
    return taps.astype(np.complex64)


def _sum_coincident_powers(powers: np.ndarray, baselines: np.ndarray, rate: int) -> np.ndarray:
    """The largest squared network SNR (templates, times) that the light travel times allow."""
    from scipy.ndimage import maximum_filter1d

    margin = round(_MAX_LAG_SECONDS * rate)
    max_lags = np.ceil(np.linalg.norm(baselines, axis=1) * rate).astype(int)
    peaks = [
        maximum_filter1d(detector_powers, 2 * max_lag + 1)[:, margin:-margin]
        for detector_powers, max_lag in zip(powers, max_lags, strict=True)
    ]
    return np.sum(peaks, axis=0)


def _draw_samples(log_bounds: np.ndarray, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices in descending order of `log_bounds`, and the log of their probabilities."""
    log_weights = _PROPOSAL_EXPONENT * log_bounds
    indices, log_probabilities = select_without_replacement(log_weights, sample_count)
    order = np.argsort(-log_bounds[indices])
    return indices[order], log_probabilities[order]


def _compute_horizons(responses: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """`SnrSamples.horizons` (n, templates) in Mpc, for `responses` (n, detectors, bins).

    `parameters` (templates, 4) are masses and spins. The bank has no absolute amplitudes, so they
    are IMRPhenomXAS's, whatever the eccentricity.
    """
    import lal
    import lalsimulation

    frequencies = lal.CreateREAL8Sequence(len(_HORIZON_FREQUENCIES))
    frequencies.data = _HORIZON_FREQUENCIES
    gains = (abs(responses) ** 2).sum(axis=1).reshape(len(responses), -1, 2 * HETERODYNE_DURATION)
    weights = gains.sum(axis=2)[:, -len(_HORIZON_FREQUENCIES) :]
    amplitudes = [
        lalsimulation.SimInspiralChooseFDWaveformSequence(
            *(0, mass1 * lal.MSUN_SI, mass2 * lal.MSUN_SI, 0, 0, spin1z, 0, 0, spin2z),
            *(20, 1e6 * lal.PC_SI, 0, None, lalsimulation.IMRPhenomXAS, frequencies),
        )[0].data.data
        * STRAIN_SCALE
        for mass1, mass2, spin1z, spin2z in parameters.tolist()
    ]
    return np.sqrt(2 * SAMPLE_RATE / HETERODYNE_DURATION * weights @ np.abs(amplitudes).T ** 2)


def compute_antenna_patterns(tensors: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return F+ - i Fx (n, detectors) for unit vectors (n, 3), at a polarization angle of 0."""
    x, y, z = directions.T
    # The unit vector to the east, plus i times the one to the north.
    basis = np.array([-y - 1j * z * x, x - 1j * z * y, 1j * (1 - z**2)]) / np.hypot(x, y)
    return (tensors @ basis * basis).sum(axis=1).T


def get_geometry(detectors: list[str], gpstime: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the response tensors, and the locations in light seconds, in equatorial axes."""
    import lal

    angle = lal.GreenwichMeanSiderealTime(gpstime)
    cosine, sine = np.cos(angle), np.sin(angle)
    rotation = np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])
    sites = [lal.cached_detector_by_prefix[detector] for detector in detectors]
    tensors = rotation @ np.array([site.response for site in sites]) @ rotation.T
    return tensors, np.array([site.location for site in sites]) @ rotation.T / lal.C_SI
