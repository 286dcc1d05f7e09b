"""Which detectors a sky map uses: those with data, less Virgo if it has a glitch.

The search has tested H1 and L1 for glitches, but nothing has tested Virgo.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from chirpwatch.kernels import fft
from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF, SAMPLE_RATE
from chirpwatch.kernels.matched_filter import compute_band_spectrum
from chirpwatch.kernels.whitening import compute_passband
from chirpwatch.models.features.heterodyne import HETERODYNE_DURATION, MERGER_TIME
from chirpwatch.models.features.inputs import HETERODYNE_SLICE
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.estimation.event_strain import MERGER_SAMPLE, EventStrain
from chirpwatch.stream.search.template_bank import TemplateBank

MIN_GLITCH_POWER = 30.0
"""The squared SNR of a wavelet. Gaussian noise exceeds it in about one event in a thousand."""

MIN_SNR_BIAS = 1.0
"""A wavelet is ignored if it changes the template's SNR by less, at every possible arrival time."""

MAX_WAVELET_EXCESS = 8.0
"""By so much, a wavelet's squared SNR may exceed the template's: it has more free parameters."""

MAX_RESIDUAL_FRACTION = 0.1
"""The fraction of a signal's power that may remain after its template is subtracted."""

MAX_AMPLITUDE_RATIO, AMPLITUDE_MARGIN = 3.0, 3.0
"""Virgo's SNR is at most the margin plus this multiple of the SNR that H1 and L1 predict."""

_FREQUENCIES = np.arange(HIGH_FREQUENCY_CUTOFF * HETERODYNE_DURATION) / HETERODYNE_DURATION
_WAVELET_LOG_BANDWIDTHS = 0.5, 0.2, 0.08
_MAX_LAG_SECONDS = 1 / 32
_PEAK_SAMPLES = slice(
    round((MERGER_TIME - _MAX_LAG_SECONDS) * SAMPLE_RATE),
    round((MERGER_TIME + _MAX_LAG_SECONDS) * SAMPLE_RATE),
)
_REQUIRED_SAMPLES = slice(MERGER_SAMPLE - SAMPLE_RATE // 2, MERGER_SAMPLE + SAMPLE_RATE // 32)


@dataclass(frozen=True)
class _TemplateFit:
    """A template's complex peak `snr` in `spectrum`, and its whitened `norm`.

    `template` is whitened, of unit norm, and shifted to the peak.
    """

    snr: complex
    norm: float
    spectrum: np.ndarray
    template: np.ndarray


def select_usable_detectors(
    event_strain: EventStrain, bank: TemplateBank, template_id: int
) -> EventStrain:
    """Return `event_strain` with the detectors that can localize the event. One always remains."""
    event_strain = remove_gated_detectors(event_strain)
    if not _can_test_virgo(event_strain):
        return event_strain
    (template,) = bank.compute_spectra(np.array([template_id]), HETERODYNE_DURATION)
    return remove_glitchy_detectors(event_strain, template)


def remove_gated_detectors(event_strain: EventStrain) -> EventStrain:
    """Remove a detector with a gap or a gate just before the merger: the signal would seem weak."""
    zero_fractions = (event_strain.strains[:, _REQUIRED_SAMPLES] == 0).mean(axis=1)
    rows = np.flatnonzero(zero_fractions <= zero_fractions.min() + 0.05)
    return event_strain.select_detectors([event_strain.detectors[row] for row in rows])


def remove_glitchy_detectors(event_strain: EventStrain, template: np.ndarray) -> EventStrain:
    """Remove Virgo if it has a glitch. `template` (bins,) is a spectrum that merges at time 0."""
    if not _can_test_virgo(event_strain):
        return event_strain
    detectors = event_strain.detectors
    fits = {name: _fit_template(event_strain, row, template) for row, name in enumerate(detectors)}
    searched = [name for name in detectors if name in SEARCH_DETECTORS]
    snrs, norms = np.array([(abs(fits[name].snr), fits[name].norm) for name in searched]).T
    amplitude = float(np.linalg.norm(snrs) / np.linalg.norm(norms))
    usable = [name for name in fits if name in searched or not _has_glitch(fits[name], amplitude)]
    return event_strain.select_detectors(usable)


def _can_test_virgo(event_strain: EventStrain) -> bool:
    """Whether it has Virgo, and a searched detector that predicts Virgo's SNR."""
    return len({name in SEARCH_DETECTORS for name in event_strain.detectors}) == 2


def _fit_template(event_strain: EventStrain, row: int, template: np.ndarray) -> _TemplateFit:
    spectrum = compute_band_spectrum(event_strain.strains[row, HETERODYNE_SLICE])
    whitened = template * event_strain.responses[row]
    norm = float(np.linalg.norm(whitened))
    products = np.zeros(HETERODYNE_DURATION * SAMPLE_RATE, np.complex64)
    products[: len(spectrum)] = spectrum * whitened.conj() * (1 / norm)
    series = fft.ifft(products)
    peak = _PEAK_SAMPLES.start + abs(series[_PEAK_SAMPLES]).argmax()
    shift = np.exp(-2j * np.pi * _FREQUENCIES * peak / SAMPLE_RATE)
    return _TemplateFit(complex(series[peak]), norm, spectrum, whitened * shift / norm)


def _has_glitch(fit: _TemplateFit, amplitude: float) -> bool:
    """Whether `fit` is too loud for a signal of `amplitude`, or a wavelet fits better."""
    from scipy.ndimage import maximum_filter1d

    snr = abs(fit.snr)
    if snr > MAX_AMPLITUDE_RATIO * amplitude * fit.norm + AMPLITUDE_MARGIN:
        return True
    spectra = np.array([fit.spectrum, fit.template], np.complex64)
    series, overlaps = fft.ifft(spectra[:, None] * _get_wavelets())
    lag_count = round(4 * _MAX_LAG_SECONDS * HIGH_FREQUENCY_CUTOFF) + 1
    snrs, residual_snrs = abs(series), abs(series - np.complex64(fit.snr) * overlaps)
    is_excessive = snrs**2 > max(MIN_GLITCH_POWER, snr**2 + MAX_WAVELET_EXCESS)
    is_excessive |= residual_snrs**2 > MIN_GLITCH_POWER + MAX_RESIDUAL_FRACTION * snr**2
    rows = is_excessive.any(axis=1)
    biases = snrs[rows] * maximum_filter1d(abs(overlaps[rows]), lag_count)
    return bool((is_excessive[rows] & (biases > MIN_SNR_BIAS)).any())


@cache
def _get_wavelets() -> np.ndarray:
    """Spectra (wavelets, bins) that are Gaussian in log frequency, with unit SNR variance."""
    log_frequencies = np.log(np.maximum(_FREQUENCIES, 1))
    exponents = [
        -(((log_frequencies - center) / (2 * bandwidth)) ** 2)
        for bandwidth in _WAVELET_LOG_BANDWIDTHS
        for center in np.arange(np.log(20), np.log(HIGH_FREQUENCY_CUTOFF), 1.2 * bandwidth)
    ]
    wavelets = np.exp(np.maximum(exponents, -30))
    norms = np.linalg.norm(wavelets * compute_passband(_FREQUENCIES), axis=1, keepdims=True)
    return (wavelets / norms).astype(np.float32)
