"""The baseline's matched filter, peak clustering and chi-square tests, for one detector."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pycbc.fft
from pycbc import DYN_RANGE_FAC, pnutils
from pycbc.events import ThresholdCluster
from pycbc.events.ranking import newsnr
from pycbc.filter.matchedfilter import Correlator
from pycbc.types import zeros
from pycbc.vetoes import (
    power_chisq_at_points_from_precomputed,
    power_chisq_bins_from_sigmasq_series,
)
from pycbc.waveform import get_fd_waveform
from pycbc.waveform.sinegauss import fd_sine_gaussian

from chirpwatch.training.campaign.pycbc_baseline.conditioning import (
    FILTER_SAMPLE_RATE,
    HIGH_FREQUENCY_CUTOFF,
    LOW_FREQUENCY_CUTOFF,
    OverwhitenedStrain,
)

TRIGGER_DTYPE = np.dtype(
    [("end_time", "f8"), ("template_id", "i4"), ("chisq_dof", "i2")]
    + [(name, "f4") for name in ("snr", "coa_phase", "chisq", "sg_chisq", "sigmasq", "psd_var_val")]
)
"""The columns of PyCBC's trigger files, in which `chisq_dof` is the number of bins."""

RINGDOWN_SAMPLES = FILTER_SAMPLE_RATE // 2
"""The samples at the end of an FFT block that are not searched."""

_SNR_THRESHOLD = 4.0
_CHISQ_SNR_THRESHOLD = 5.25
"""PyCBC's --chisq-snr-threshold. A weaker trigger has a chi-square of 0 and is not reweighted."""

_CLUSTER_SAMPLES = FILTER_SAMPLE_RATE // 4
_SG_MIN_NEWSNR, _SG_MIN_TOTAL_MASS = 6, 30
_SG_QUALITY_FACTOR, _SG_OFFSETS_HZ, _SG_HALF_WIDTH_HZ = 20, range(15, 121, 15), 50


@dataclass(frozen=True)
class BaselineTemplate:
    """`parameters` are mass1, mass2, spin1z and spin2z. `duration` is in seconds, with a margin."""

    parameters: tuple[float, float, float, float]
    duration: float
    chisq_bin_count: int


@cache
def build_template(mass1: float, mass2: float, spin1z: float, spin2z: float) -> BaselineTemplate:
    """Return the template of a binary whose masses are in solar masses."""
    parameters = mass1, mass2, spin1z, spin2z
    duration = pnutils.get_imr_duration(*parameters, LOW_FREQUENCY_CUTOFF, "IMRPhenomD")
    peak_frequency = pnutils.get_freq("fSEOBNRv4Peak", *parameters)
    bin_count = int(max(0.72 * peak_frequency**0.7, 11))
    return BaselineTemplate(parameters, max(float(duration), 0.5), bin_count)


@cache
def _compute_template_spectrum(template: BaselineTemplate, duration: int) -> np.ndarray:
    plus, _ = get_fd_waveform(
        approximant="IMRPhenomXAS",
        **dict(zip(("mass1", "mass2", "spin1z", "spin2z"), template.parameters, strict=True)),
        f_lower=LOW_FREQUENCY_CUTOFF,
        f_final=HIGH_FREQUENCY_CUTOFF,
        delta_f=1 / duration,
        distance=1 / DYN_RANGE_FAC,
    )
    plus.resize(duration * FILTER_SAMPLE_RATE // 2)
    return plus.numpy().astype(np.complex64)


class MatchedFilter:
    """Filters FFT blocks of `duration` seconds, and searches `valid_sample_count` samples of each.

    These are the steps of PyCBC's MatchedFilterControl, without the series objects that it builds
    in each call, which cost as much as a short FFT.
    """

    def __init__(self, strain: OverwhitenedStrain, duration: int, valid_sample_count: int) -> None:
        size = duration * FILTER_SAMPLE_RATE
        self._duration, self._padding = duration, size - RINGDOWN_SAMPLES - valid_sample_count
        self._compute_block_spectrum = cache(partial(strain.compute_spectrum, duration=duration))
        self._inverse_psd = strain.compute_inverse_psd(duration)
        self._correlation, snr = zeros(size, np.complex64), zeros(size, np.complex64)
        self._template, self._block = (zeros(size // 2, np.complex64) for _ in range(2))
        self._correlator = Correlator(self._template, self._block, self._correlation[: size // 2])
        self._inverse_fft = _plan_inverse_fft(self._correlation, snr)
        self._clusterer = ThresholdCluster(snr[self._padding : size - RINGDOWN_SAMPLES])

    def find_triggers(self, template: BaselineTemplate, first_samples: Iterable[int]) -> np.ndarray:
        """Return the triggers in the valid samples that start at each of `first_samples`.

        They are a table of TRIGGER_DTYPE with no `template_id` or `psd_var_val`, and with times
        from the strain's start.
        """
        duration, peaks = self._duration, []
        spectrum = self._template.data[:] = _compute_template_spectrum(template, duration)
        sigmasqs = np.cumsum(np.abs(spectrum) ** 2 * self._inverse_psd, dtype=float) * 4 / duration
        bin_edges = power_chisq_bins_from_sigmasq_series(
            sigmasqs, template.chisq_bin_count, LOW_FREQUENCY_CUTOFF * duration, len(sigmasqs)
        )
        norm = 4 / duration / float(sigmasqs[-1]) ** 0.5
        uses_sg_chisq = sum(template.parameters[:2]) > _SG_MIN_TOTAL_MASS
        threshold, block = _SNR_THRESHOLD / norm, self._block.data
        for first_sample in first_samples:
            block_start = first_sample - self._padding
            block[:] = self._compute_block_spectrum(block_start)
            self._correlator.correlate()
            self._inverse_fft.execute()
            values, indices = self._clusterer.threshold_and_cluster(threshold, _CLUSTER_SAMPLES)
            if not len(indices):
                continue
            indices, snrs = indices.astype(int) + self._padding, values * norm
            chisq, sg_chisq = np.zeros(len(indices)), np.ones(len(indices))
            if (max_snr := np.abs(snrs).max()) >= _CHISQ_SNR_THRESHOLD:
                is_tested = np.abs(snrs) >= _CHISQ_SNR_THRESHOLD
                chisq[is_tested] = power_chisq_at_points_from_precomputed(
                    self._correlation, values[is_tested], norm, bin_edges, indices[is_tested]
                )
            if uses_sg_chisq and max_snr >= _SG_MIN_NEWSNR:
                is_loud = newsnr(np.abs(snrs), chisq / (2 * len(bin_edges) - 4)) >= _SG_MIN_NEWSNR
                sg_chisq[is_loud] = self._compute_sg_chisq(indices[is_loud], bin_edges)
            peaks.append((indices + block_start, snrs, chisq, sg_chisq))
        if not peaks:
            return np.empty(0, TRIGGER_DTYPE)
        samples, snrs, chisq, sg_chisq = map(np.concatenate, zip(*peaks, strict=True))
        triggers = np.zeros(len(samples), TRIGGER_DTYPE)
        triggers["end_time"], triggers["sigmasq"] = samples / FILTER_SAMPLE_RATE, sigmasqs[-1]
        triggers["snr"], triggers["coa_phase"] = np.abs(snrs), np.angle(snrs)
        triggers["chisq"], triggers["chisq_dof"] = chisq, template.chisq_bin_count
        triggers["sg_chisq"] = sg_chisq
        return triggers

    def _compute_sg_chisq(self, indices: np.ndarray, bin_edges: np.ndarray) -> np.ndarray:
        """Return PyCBC's reduced sine-Gaussian chi-square (arXiv:1709.08974), with cached tiles."""
        duration = self._duration
        peak_frequency = round((2 * bin_edges[-2] - bin_edges[-3]) / duration)
        if peak_frequency + _SG_OFFSETS_HZ[-1] + _SG_HALF_WIDTH_HZ > 0.9 * FILTER_SAMPLE_RATE / 2:
            return np.ones(len(indices))
        bins, tiles = _compute_sg_tiles(peak_frequency, duration)
        shifts = np.exp(2j * np.pi / (duration * FILTER_SAMPLE_RATE) * np.outer(indices, bins))
        overlaps = (shifts * self._block.data[bins]) @ tiles
        squared_snrs = 4 / duration * np.abs(overlaps) ** 2 / (self._inverse_psd[bins] @ tiles**2)
        return squared_snrs.mean(axis=1) / 2


@cache
def _compute_sg_tiles(peak_frequency: int, duration: int) -> tuple[np.ndarray, np.ndarray]:
    """Return frequency bins (n,), and the spectra (n, tiles) of sine-Gaussians above the peak."""
    tiles = np.zeros((duration * FILTER_SAMPLE_RATE // 2, len(_SG_OFFSETS_HZ)))
    for tile, offset in zip(tiles.T, _SG_OFFSETS_HZ, strict=True):
        center = peak_frequency + offset
        band = max(center - _SG_HALF_WIDTH_HZ, LOW_FREQUENCY_CUTOFF), center + _SG_HALF_WIDTH_HZ
        spectrum = fd_sine_gaussian(1, _SG_QUALITY_FACTOR, center, *band, 1 / duration)
        tile[: len(spectrum)] = spectrum.numpy().real
    bins = np.flatnonzero(tiles.any(axis=1))
    return bins, tiles[bins]


def _plan_inverse_fft(spectrum: pycbc.types.Array, series: pycbc.types.Array) -> pycbc.fft.IFFT:
    """Use a measured FFTW plan, which is faster but too slow to create for PyCBC's other FFTs."""
    if "fftw" not in pycbc.fft.get_backend_names():
        return pycbc.fft.IFFT(spectrum, series)
    pycbc.fft.fftw.set_measure_level(1)
    transform = pycbc.fft.IFFT(spectrum, series)
    pycbc.fft.fftw.set_measure_level(0)
    return transform
