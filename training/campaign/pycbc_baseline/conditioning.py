"""The baseline's strain conditioning, in the order of `pycbc_inspiral`."""

from dataclasses import dataclass

import numpy as np
import pycbc.psd
import scipy.fft
from pycbc import DYN_RANGE_FAC
from pycbc.filter import highpass, resample_to_delta_t
from pycbc.strain import detect_loud_glitches, gate_data
from pycbc.types import FrequencySeries, TimeSeries

FILTER_SAMPLE_RATE = 1024
LOW_FREQUENCY_CUTOFF, HIGH_FREQUENCY_CUTOFF = 20, 480
"""Hz. Chirpwatch's whitening filter passes the same band."""

_PSD_SECONDS = 8
_PSD_SAMPLES = _PSD_SECONDS * FILTER_SAMPLE_RATE
_HIGH_PASS_FREQUENCY, _TAPER_HZ = 15, 10
_GATE_THRESHOLD, _GATE_SECONDS = 25, 0.125
_VARIATION_SECONDS, _VARIATION_OUTLIER_SECONDS, _VARIATION_PSD_SECONDS = 8, 0.25, 512


@dataclass(frozen=True)
class OverwhitenedStrain:
    """One detector's strain at FILTER_SAMPLE_RATE divided by `psd`, both scaled by DYN_RANGE_FAC.

    The whole segment is divided at once, so an FFT block needs no padding for that filter.
    `psd_variation` is the SNR's variance against time, from the strain's start (arXiv:2002.09407).
    """

    samples: np.ndarray
    psd: FrequencySeries
    psd_variation: TimeSeries

    def compute_spectrum(self, first_sample: int, duration: int) -> np.ndarray:
        """Return the FFT of `duration` seconds from `first_sample`, without its Nyquist bin."""
        size = duration * FILTER_SAMPLE_RATE
        samples = self.samples[first_sample : first_sample + size]
        return scipy.fft.rfft(samples, size)[:-1] / FILTER_SAMPLE_RATE

    def compute_inverse_psd(self, duration: int) -> np.ndarray:
        """Return 1 / PSD at the frequencies of `compute_spectrum` for `duration` seconds."""
        return 1 / _truncate_psd(self.psd, duration).numpy()[:-1].astype(np.float32)


def overwhiten_strain(
    strain: np.ndarray, sample_rate: int, psd_strain: np.ndarray | None = None
) -> OverwhitenedStrain:
    """Condition raw `strain` (n,) and divide it by the PSD of `psd_strain`, by default its own."""
    gated = _condition_strain(strain, sample_rate)
    psd_series = gated if psd_strain is None else _condition_strain(psd_strain, sample_rate)
    psd = pycbc.psd.welch(psd_series, _PSD_SAMPLES, _PSD_SAMPLES // 2, avg_method="median")
    variation = _compute_psd_variation(psd_series)
    duration = scipy.fft.next_fast_len(len(gated) // FILTER_SAMPLE_RATE + 1, real=True)
    gated.resize(duration * FILTER_SAMPLE_RATE)
    spectrum = gated.to_frequencyseries() / _truncate_psd(psd, duration)
    # The stopband of low-passed strain would dominate, and leak into the band of each FFT block.
    taper_edges = HIGH_FREQUENCY_CUTOFF, HIGH_FREQUENCY_CUTOFF + _TAPER_HZ
    spectrum.data *= np.interp(spectrum.sample_frequencies.numpy(), taper_edges, [1, 0])
    samples = spectrum.to_timeseries().numpy().astype(np.float32)
    return OverwhitenedStrain(samples, psd, variation)


@np.errstate(divide="ignore")  # PyCBC computes a weight at 0 Hz, and then discards it.
def _compute_psd_variation(series: TimeSeries) -> TimeSeries:
    return pycbc.psd.calc_filt_psd_variation(
        series,
        segment=_VARIATION_SECONDS,
        short_segment=_VARIATION_OUTLIER_SECONDS,
        psd_long_segment=min(_VARIATION_PSD_SECONDS, int(series.duration)),
        psd_duration=_PSD_SECONDS,
        psd_stride=_PSD_SECONDS // 2,
        psd_avg_method="median",
        low_freq=LOW_FREQUENCY_CUTOFF,
        high_freq=HIGH_FREQUENCY_CUTOFF,
    )


def _condition_strain(strain: np.ndarray, sample_rate: int) -> TimeSeries:
    series = TimeSeries(strain.astype(float) * DYN_RANGE_FAC, delta_t=1 / sample_rate, epoch=0)
    series = highpass(series, _HIGH_PASS_FREQUENCY)
    series = resample_to_delta_t(series, 1 / FILTER_SAMPLE_RATE, method="ldas")
    glitch_times = detect_loud_glitches(
        series, threshold=_GATE_THRESHOLD, cluster_window=0.25, low_freq_cutoff=_HIGH_PASS_FREQUENCY
    )
    gates = [(float(time), _GATE_SECONDS, _GATE_SECONDS) for time in glitch_times]
    # The filters' transients corrupt both ends.
    return gate_data(series, [*gates, (0, 1, 1), (series.duration, 1, 1)])


def _truncate_psd(psd: FrequencySeries, duration: int) -> FrequencySeries:
    """Return `psd` in steps of 1 / `duration` Hz, with its whitening filter cut to _PSD_SECONDS."""
    oversampling = -(-4 * _PSD_SECONDS // duration)
    interpolated = pycbc.psd.interpolate(psd, 1 / (duration * oversampling))
    truncated = pycbc.psd.inverse_spectrum_truncation(
        interpolated, _PSD_SAMPLES, low_frequency_cutoff=LOW_FREQUENCY_CUTOFF, trunc_method="hann"
    )
    return FrequencySeries(truncated.numpy()[::oversampling].copy(), delta_f=1 / duration)
