"""The likelihood of a waveform with any modes, marginalized over time, orbital phase and distance.

With higher modes the orbital phase has no closed-form integral, so it is summed on a grid, as the
arrival time is. The distance is integrated as in Thrane & Talbot 2019 (arXiv:1809.02293).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import lal
import numpy as np
import scipy.fft
from scipy.signal import ZoomFFT
from scipy.special import logsumexp, softmax

from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF, SAMPLE_RATE, STRAIN_SCALE
from chirpwatch.kernels.conversions import MEGAPARSEC_SECONDS, SOLAR_MASS_SECONDS
from chirpwatch.kernels.matched_filter import compute_band_spectrum
from chirpwatch.models.features.heterodyne import HETERODYNE_DURATION, MERGER_TIME
from chirpwatch.models.features.inputs import HETERODYNE_SLICE, SECONDS_BEFORE_MERGER
from chirpwatch.stream.core.gps_time import to_seconds
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.posterior.extrinsic import MIN_SNR

_FREQUENCIES = np.arange(HIGH_FREQUENCY_CUTOFF * HETERODYNE_DURATION) / HETERODYNE_DURATION
_TAPER_SECONDS = 0.25
_MAX_TIME_OFFSET_SECONDS = 1 / 32
_TIME_COUNT, _PHASE_COUNT, _SNR_PER_REFINEMENT = 256, 96, 10
"""The likelihood's width is inversely proportional to the SNR, so the grid is refined with it."""

_MAX_POWER_DEFICIT = 40.0
"""Grid cells whose squared SNR is so far below the best are skipped."""

_SNR_OFFSETS = (np.arange(800) + 0.5) / 50


@dataclass(frozen=True)
class ModeSpectra:
    """The `spectra` (modes, bins) of h+ - i hx at 1 Mpc, in the units of `compute_band_spectrum`.

    modes: each one's degree and order, which has both signs.
    """

    modes: list[tuple[int, int]]
    spectra: np.ndarray


def transform_modes(
    modes: Sequence[tuple[int, int]], times: np.ndarray, values: np.ndarray, total_mass: float
) -> ModeSpectra:
    """Return the spectra of a non-precessing binary, from its `modes` of positive order.

    `values` (modes, n) are h r / M at evenly spaced `times` (n,), in seconds from the merger.
    """
    time_step = (times[-1] - times[0]) / (len(times) - 1)
    taper = np.sin(np.pi / 2 * np.minimum((times - times[0]) / _TAPER_SECONDS, 1)) ** 2
    transforms = scipy.fft.fft(values * taper, round(HETERODYNE_DURATION / time_step))
    bins = np.arange(len(_FREQUENCIES))
    parities = np.array([[(-1) ** degree] for degree, _ in modes])
    spectra = np.concatenate([transforms[:, bins], parities * transforms[:, -bins].conj()])
    scale = total_mass * SOLAR_MASS_SECONDS / MEGAPARSEC_SECONDS * STRAIN_SCALE
    scale *= time_step * math.sqrt(2 * SAMPLE_RATE / HETERODYNE_DURATION)
    spectra = spectra * (scale * np.exp(-2j * np.pi * _FREQUENCIES * times[0]))
    return ModeSpectra([*modes, *((degree, -order) for degree, order in modes)], spectra)


@dataclass(frozen=True)
class LikelihoodGrid:
    """The inner products of one sample's waveform at 1 Mpc, at each arrival time and phase.

    snrs: (times, phases) the matched-filter SNR of the network. A negative one is the positive SNR
        of the polarization angle `psi` plus pi / 2, over which the grid thus extends too.
    sigmas: (phases,) the optimal SNR.
    """

    gpstimes: np.ndarray
    psi: float
    snrs: np.ndarray
    sigmas: np.ndarray

    def _weigh_cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The flat indices of the cells that matter, and their likelihood's integral in volume."""
        powers = self.snrs.ravel() ** 2
        cells = np.flatnonzero(powers > powers.max() - _MAX_POWER_DEFICIT)
        log_integrals = np.interp(np.sqrt(powers[cells]), *_tabulate_snr_integrals())
        log_volumes = 3 * np.log(self.sigmas)[cells % len(self.sigmas)]
        return cells, powers[cells] / 2 + log_integrals + log_volumes

    def marginalize(self) -> float:
        """Return the log of the likelihood ratio's mean over the grid, integrated with d^2 dd."""
        return float(logsumexp(self._weigh_cells()[1])) - math.log(2 * self.snrs.size)

    def draw_parameters(self, rng: np.random.Generator) -> dict[str, float]:
        """Return a draw of the marginalized columns from their posterior, with its likelihood."""
        cells, log_weights = self._weigh_cells()
        row, column = divmod(rng.choice(cells, p=softmax(log_weights)), len(self.sigmas))
        snr = self.snrs[row, column]
        optimal_snrs, log_densities = _compute_snr_posterior(abs(snr))
        distance = self.sigmas[column] / rng.choice(optimal_snrs, p=softmax(log_densities))
        amplitudes = self.sigmas / distance
        log_likelihoods = np.sign(snr) * self.snrs[row] * amplitudes - amplitudes**2 / 2
        return {
            "geocent_time": self.gpstimes[row],
            "luminosity_distance": distance,
            "psi": (self.psi + (snr < 0) * np.pi / 2) % np.pi,
            "log_likelihood": logsumexp(log_likelihoods) - math.log(len(amplitudes)),
        }


def compute_likelihood_grid(
    event: EventStrain, waveform: ModeSpectra, sample: Mapping[str, float]
) -> LikelihoodGrid:
    """Return the grid for a `sample`'s ra, dec, psi and theta_jn, around its geocent_time.

    The sample's log_likelihood sets the resolution. The angles follow LAL's conventions.
    """
    orders, signals = _project_modes(event, waveform, sample)
    data = compute_band_spectrum(event.strains[:, HETERODYNE_SLICE].copy())
    refinement = math.ceil(math.sqrt(2 * max(sample["log_likelihood"], 1)) / _SNR_PER_REFINEMENT)
    offsets, transform = _get_time_transform(refinement * _TIME_COUNT)
    overlaps = transform((signals * data.conj()).sum(axis=1))
    phases = np.linspace(0, 2 * np.pi, refinement * _PHASE_COUNT, endpoint=False)
    phasors, flattened = np.exp(1j * np.outer(orders, phases)), signals.reshape(len(orders), -1)
    gram = flattened.conj() @ flattened.T
    sigmas = np.sqrt((phasors.conj() * (gram @ phasors)).sum(axis=0).real)
    snrs = (overlaps.T @ (phasors / sigmas)).real
    return LikelihoodGrid(sample["geocent_time"] + offsets, sample["psi"], snrs, sigmas)


def _project_modes(
    event: EventStrain, waveform: ModeSpectra, sample: Mapping[str, float]
) -> tuple[np.ndarray, np.ndarray]:
    """The orders m, and the whitened signals (orders, detectors, bins) at zero orbital phase."""
    direction, gpstime = (sample["ra"], sample["dec"]), sample["geocent_time"]
    harmonics = np.array(
        [
            [
                lal.SpinWeightedSphericalHarmonic(sample["theta_jn"], 0, -2, degree, order),
                lal.SpinWeightedSphericalHarmonic(sample["theta_jn"], 0, -2, degree, -order)
                * (-1) ** degree,
            ]
            for degree, order in waveform.modes
        ]
    ).real
    mode_orders = np.array([order for _, order in waveform.modes])
    orders = np.unique(mode_orders)
    offset = gpstime - to_seconds(event.start) - SECONDS_BEFORE_MERGER + MERGER_TIME
    sidereal_time, signals = lal.GreenwichMeanSiderealTime(gpstime), []
    for detector, response in zip(event.detectors, event.responses, strict=True):
        site = lal.cached_detector_by_prefix[detector]
        plus, cross = lal.ComputeDetAMResponse(
            site.response, *direction, sample["psi"], sidereal_time
        )
        delay = offset + lal.TimeDelayFromEarthCenter(site.location, *direction, gpstime)
        # The strain is the real part of (F+ + i Fx) (h+ - i hx).
        factors = harmonics @ [plus + 1j * cross, plus - 1j * cross] / 2
        spectra = (orders[:, None] == mode_orders) * factors @ waveform.spectra
        signals.append(spectra * (response * np.exp(-2j * np.pi * _FREQUENCIES * delay)))
    return orders, np.stack(signals, axis=1)


@cache
def _get_time_transform(count: int) -> tuple[np.ndarray, ZoomFFT]:
    """`count` time offsets in seconds, and the Fourier transform from a spectrum's bins to them."""
    limits = -_MAX_TIME_OFFSET_SECONDS, _MAX_TIME_OFFSET_SECONDS
    transform = ZoomFFT(len(_FREQUENCIES), limits, count, fs=HETERODYNE_DURATION)
    return np.linspace(*limits, count, endpoint=False), transform


def _compute_snr_posterior(snr: float) -> tuple[np.ndarray, np.ndarray]:
    """Optimal SNRs, and the log of rho^-4 exp(-(rho - `snr`)^2 / 2) d rho at each."""
    optimal_snrs = max(snr - _SNR_OFFSETS.mean(), MIN_SNR) + _SNR_OFFSETS
    log_priors = np.log((_SNR_OFFSETS[1] - _SNR_OFFSETS[0]) / optimal_snrs**4)
    return optimal_snrs, log_priors - (optimal_snrs - snr) ** 2 / 2


@cache
def _tabulate_snr_integrals() -> tuple[np.ndarray, np.ndarray]:
    """Matched-filter SNRs, and the log of the sum of `_compute_snr_posterior` for each."""
    snrs = np.geomspace(1, 1001, 400) - 1
    return snrs, logsumexp([_compute_snr_posterior(snr)[1] for snr in snrs], axis=1)
