"""The estimator's input: the coherent sum of the detectors' strain, heterodyned by a template.

All detectors measure the same (2,2) mode up to a delay and a complex factor, so one weighted sum
contains all their information on the binary. After demodulation with the phase of the best circular
reference waveform, a signal varies slowly, and eccentricity appears as overtones at multiples of
the radial frequency. Training and the search share this code, on the CPU or a GPU.
"""

import hashlib
import inspect
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from chirpwatch.kernels.backend import Array, get_fft_module, iterate_tiles
from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF, SAMPLE_RATE
from chirpwatch.kernels.matched_filter import normalize
from chirpwatch.kernels.storage import load_cached_array, load_npz
from chirpwatch.kernels.td_waveforms import (
    KNOTS_PER_CYCLE,
    SOLAR_MASS_SECONDS,
    CompressedWaveforms,
    resample_by_phase,
    sample_waveforms,
)
from chirpwatch.models.model_card import WEIGHTS_DIRECTORY
from chirpwatch.models.prior import CHIRP_MASS_RANGE

HETERODYNE_DURATION = 8
"""The length of the segment, in seconds."""

MERGER_TIME = 7.5
"""The merger's offset in the segment, in seconds, to within MAX_LAG_SECONDS."""

MAX_LAG_SECONDS = 0.047
COARSE_LAG_RATE = 512
"""Hz. The reference waveform is selected on lags of this spacing."""

PHASE_BIN_COUNT = 160 * KNOTS_PER_CYCLE
REFERENCE_SPINS = (-0.6, -0.3, 0.0, 0.3, 0.6)
EQUAL_MASS_CHIRP_FRACTION = 0.25**0.6

_OVERTONES = np.array([-1, 0, 1, 2])
_PSD_BAND_EDGES = HETERODYNE_DURATION * np.array([16, 20, 25, 32, 40, 52, 70, 100, 150, 250, 480])
CHANNEL_COUNT = 2 * len(_OVERTONES) + 2
CONTEXT_SIZE = len(_PSD_BAND_EDGES) + 3

_FREQUENCIES = np.arange(HETERODYNE_DURATION * HIGH_FREQUENCY_CUTOFF) / HETERODYNE_DURATION
_COARSE_BAND = slice(16 * HETERODYNE_DURATION, 256 * HETERODYNE_DURATION)
_SUBBAND_SIZE, _CANDIDATE_COUNT, _CPU_TILE_SIZE = 4 * HETERODYNE_DURATION, 12, 4
_LIGHT_TRAVEL_SECONDS = 0.011
_EPSILON = 1e-20
REFERENCES_PATH = WEIGHTS_DIRECTORY / "references.npz"


def load_reference_waveforms() -> CompressedWaveforms:
    """Return the equal-mass circular waveforms, one for each of REFERENCE_SPINS."""
    return CompressedWaveforms(**load_npz(REFERENCES_PATH))


def _compute_reference_chirp_masses() -> np.ndarray:
    """Return a grid over the prior, coarser where the signals are shorter."""

    def compute_step(mass: float) -> float:
        return 1 + min(0.012 * (mass / 10) ** (5 / 3), 0.07)

    # Trained weights depend on the grid's points from 6 solar masses up.
    masses = [6.0]
    while masses[-1] < 135:
        masses.append(masses[-1] * compute_step(masses[-1]))
    while masses[0] > CHIRP_MASS_RANGE[0]:
        masses.insert(0, masses[0] / compute_step(masses[0]))
    return np.array(masses)


def _compute_reference_spectra(
    waveforms: CompressedWaveforms, indices: Array, total_masses: Array
) -> Array:
    """Return unit-norm spectra (n, bins) of `waveforms` at `indices` and `total_masses` (n,)."""
    merger_times = 0 * total_masses + MERGER_TIME
    strains = sample_waveforms(waveforms, indices, total_masses, merger_times, HETERODYNE_DURATION)
    return normalize(get_fft_module(strains).fft(strains)[:, : len(_FREQUENCIES)])[0]


def _load_coarse_conjugates(
    waveforms: CompressedWaveforms, indices: np.ndarray, total_masses: np.ndarray
) -> np.ndarray:
    """Return conjugate spectra (n, coarse bins), cached as they cost more than a short search."""

    def compute() -> np.ndarray:
        batches = zip(np.array_split(indices, 64), np.array_split(total_masses, 64), strict=True)
        spectra = (_compute_reference_spectra(waveforms, *batch) for batch in batches)
        return np.vstack([batch[:, _COARSE_BAND].conj() for batch in spectra])

    sources = REFERENCES_PATH, Path(__file__), Path(inspect.getfile(sample_waveforms))
    key = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return load_cached_array("references", key, compute)


def _make_lag_indices(sample_rate: int) -> np.ndarray:
    max_lag = int(MAX_LAG_SECONDS * sample_rate)
    return np.arange(-max_lag, max_lag + 1, dtype=np.int32)


def _compute_twiddles(sample_rate: int, band: slice = slice(None)) -> np.ndarray:
    """Return exp(2 pi i lag frequency), (lags, bins). A table lookup is faster than exp."""
    period = sample_rate * HETERODYNE_DURATION
    roots = np.exp(2j * np.pi * np.arange(period) / period).astype(np.complex64)
    bins = np.arange(len(_FREQUENCIES), dtype=np.int32)[band]
    return roots.take(np.outer(_make_lag_indices(sample_rate), bins) % period)


@dataclass(frozen=True)
class HeterodynedStrain:
    """The network's inputs for n events, and the best reference waveform of each.

    series: (n, CHANNEL_COUNT, PHASE_BIN_COUNT) the overtones, envelope and bin widths.
    context: (n, CONTEXT_SIZE) the reference's parameters, the detector count and the PSD shape.
    chirp_masses: (n,) of the reference, in solar masses.
    snrs: (n,) the reference's network SNR.
    lags: (n,) its merger time in the loudest detector minus MERGER_TIME, in seconds.
    """

    series: Array
    context: Array
    chirp_masses: Array
    snrs: Array
    lags: Array

    @property
    def inputs(self) -> dict[str, Array]:
        """The network's inputs, by name."""
        return {"series": self.series, "context": self.context}


class Heterodyner:
    """Heterodynes strain with the best of a grid of chirp masses and REFERENCE_SPINS, on `xp`."""

    def __init__(self, xp: ModuleType = np) -> None:
        self._xp, waveforms = xp, load_reference_waveforms()
        grid = np.meshgrid(_compute_reference_chirp_masses(), np.arange(len(REFERENCE_SPINS)))
        masses, indices = map(np.ravel, grid)
        total_masses, spins = masses / EQUAL_MASS_CHIRP_FRACTION, np.array(REFERENCE_SPINS)
        knots = waveforms.offsets[1:, None] + np.arange(-PHASE_BIN_COUNT - 1, 0)
        times = waveforms.times[knots].astype(float)
        edge_times = MERGER_TIME + times[indices] * SOLAR_MASS_SECONDS * total_masses[:, None]
        # The post-Newtonian parameter v^2, and the ratio of radial to orbital frequency at 2PN.
        x = (np.pi / KNOTS_PER_CYCLE / np.diff(times)) ** (2 / 3)
        ratio = np.sqrt(np.maximum(1 - 6 * x + 7 * spins[:, None] * x**1.5 + 3.5 * x**2, 0.01))
        radial_phase = np.cumsum(ratio * np.pi / KNOTS_PER_CYCLE, axis=1)
        radial_phase -= radial_phase[:, -1:]

        def to_device(values: np.ndarray) -> Array:
            dtype = np.complex64 if np.iscomplexobj(values) else np.float32
            return xp.asarray(np.ascontiguousarray(values, dtype))

        self._waveforms, self._waveform_indices = waveforms.to_device(xp), xp.asarray(indices)
        self._total_masses = xp.asarray(total_masses)
        self._first_knots = xp.asarray(knots[:, 0] - waveforms.offsets[:-1])
        self._chirp_masses, self._spins = to_device(masses), to_device(spins[indices])
        self._edges = to_device(SAMPLE_RATE * edge_times)
        conjugates = _load_coarse_conjugates(waveforms, indices, total_masses)
        self._coarse_conjugates = to_device(conjugates)
        self._coarse_powers = xp.abs(self._coarse_conjugates.T) ** 2
        twiddles = _compute_twiddles(COARSE_LAG_RATE, _COARSE_BAND)
        self._coarse_twiddles = to_device(twiddles.T)
        self._subband_conjugates = to_device(conjugates.T.reshape(-1, _SUBBAND_SIZE, len(masses)))
        # Averaging a twiddle over a subband lowers the SNR at large lags, and this restores it.
        means = twiddles.reshape(len(twiddles), -1, _SUBBAND_SIZE).mean(axis=2)
        self._subband_twiddles = to_device(1 / means.conj())
        self._lags = to_device(_make_lag_indices(4096) / 4096)
        self._twiddles = to_device(_compute_twiddles(4096))
        self._overtones = to_device(np.exp(-1j * _OVERTONES[:, None] * radial_phase[:, None]))
        bands = np.searchsorted(_PSD_BAND_EDGES, np.arange(len(_FREQUENCIES)), side="right") - 1
        self._band_weights = to_device(bands[:, None] == np.arange(len(_PSD_BAND_EDGES) - 1))
        self._band_weights /= self._band_weights.sum(axis=0)

    def __call__(self, spectra: Array, responses: Array) -> HeterodynedStrain:
        """Heterodyne HETERODYNE_DURATION seconds of whitened strain for each of n events.

        spectra: (n, detectors, bins) from `compute_band_spectrum`.
        responses: (n, detectors, bins) of the whitening filters, zero for a missing detector.
        """
        xp = self._xp
        weighted = spectra * responses.conj()
        gains = responses.real**2 + responses.imag**2
        reference = self._find_best_references(
            weighted[..., _COARSE_BAND], gains[..., _COARSE_BAND]
        )
        template = _compute_reference_spectra(
            self._waveforms, self._waveform_indices[reference], self._total_masses[reference]
        )
        norms = xp.sqrt((gains * (xp.abs(template) ** 2)[:, None]).sum(axis=2) + _EPSILON)
        snrs, lags = self._find_peaks(weighted * template.conj()[:, None], norms)
        amplitudes = (snrs / norms)[..., None]
        scale = xp.sqrt((xp.abs(amplitudes) ** 2 * gains).sum(axis=1) + _EPSILON)
        expected = scale * template
        coherent_sum = (amplitudes.conj() * weighted * self._twiddles[lags]).sum(axis=1) / scale
        network_snr = xp.sqrt((xp.abs(snrs) ** 2).sum(axis=1) + _EPSILON)
        sensitivity = xp.log(scale @ self._band_weights)
        log_masses, spins = xp.log(self._chirp_masses[reference] / 25), self._spins[reference]
        detector_counts = (gains.max(axis=2) > 0).sum(axis=1).astype(np.float32)
        scalars = [log_masses, 2 * spins, xp.log(network_snr / 15), detector_counts - 1.5]
        psd_shapes = sensitivity - sensitivity.max(axis=1)[:, None] + 1
        return HeterodynedStrain(
            self._compute_series(coherent_sum - expected, expected, reference),
            xp.concatenate([xp.stack(scalars, axis=1), psd_shapes], axis=1),
            self._chirp_masses[reference],
            network_snr,
            self._lags[lags[xp.arange(len(lags)), xp.abs(snrs).argmax(axis=1)]],
        )

    def _find_best_references(self, weighted: Array, gains: Array) -> Array:
        """Return the index (n,) of the reference with the highest network SNR.

        All references are ranked with one twiddle for each subband, and the best few exactly.
        """
        xp, (count, detectors, bin_count) = self._xp, weighted.shape
        norms = gains.reshape(-1, bin_count) @ self._coarse_powers + _EPSILON
        norms, best = norms.reshape(count, detectors, -1), []
        subbands = weighted.reshape(count * detectors, -1, _SUBBAND_SIZE).transpose(1, 0, 2)
        sums = (subbands @ self._subband_conjugates).reshape(len(subbands), count, -1)
        for tile in iterate_tiles(xp, count, _CPU_TILE_SIZE):
            overlaps = self._subband_twiddles @ sums[:, tile].reshape(len(sums), -1)
            peaks = xp.abs(overlaps).max(axis=0).reshape(norms[tile].shape)
            candidates = (peaks**2 / norms[tile]).sum(axis=1).argsort()[:, -_CANDIDATE_COUNT:]
            products = weighted[tile, :, None] * self._coarse_conjugates[candidates[:, None]]
            overlaps = products.reshape(-1, bin_count) @ self._coarse_twiddles
            peaks = xp.abs(overlaps).max(axis=1).reshape(products.shape[:3])
            squared_snrs = peaks**2 / xp.take_along_axis(norms[tile], candidates[:, None], axis=2)
            best.append(candidates[xp.arange(len(peaks)), squared_snrs.sum(axis=1).argmax(axis=1)])
        return xp.concatenate(best)

    def _find_peaks(self, products: Array, norms: Array) -> tuple[Array, Array]:
        """Return complex SNRs and lag indices (n, detectors) coincident with the loudest peak."""
        xp = self._xp
        series = products.reshape(norms.size, -1) @ self._twiddles.T
        series = series.reshape(*norms.shape, -1) / norms[..., None]
        loudest = self._lags[xp.abs(series).max(axis=1).argmax(axis=1)]
        is_near = xp.abs(self._lags - loudest[:, None, None]) <= _LIGHT_TRAVEL_SECONDS
        lags = (xp.abs(series) * is_near).argmax(axis=2)
        return xp.take_along_axis(series, lags[..., None], axis=2)[..., 0], lags

    def _compute_series(self, residual: Array, expected: Array, reference: Array) -> Array:
        xp, indices, edges = self._xp, self._waveform_indices[reference], self._edges[reference]

        def resample(spectrum: Array) -> Array:
            length = HETERODYNE_DURATION * SAMPLE_RATE
            strain = get_fft_module(spectrum).ifft(spectrum, length, norm="ortho")
            return resample_by_phase(strain, edges, self._first_knots[indices])

        overtones = resample(residual)[:, None] * self._overtones[indices]
        envelope = xp.abs(resample(expected))[:, None]
        widths = xp.log((edges[:, 1:] - edges[:, :-1]) / 8)[:, None]
        series = xp.concatenate([overtones.real, overtones.imag, envelope, widths], axis=1)
        # Nearly linear for noise, and bounded in effect for glitches and very loud signals.
        return 4 * xp.arcsinh(series / 4)
