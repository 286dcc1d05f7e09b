"""The surrogate's higher modes, and all its modes as time series.

If the (2,2) mode is A exp(-i phase), the mode (l, m) is its ratio times A exp(-i m phase / 2). The
ratios are those of a circular orbit, as splines with the nodes of `models.surrogate`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from chirpwatch.kernels.backend import iterate_tiles
from chirpwatch.kernels.conversions import SOLAR_MASS_SECONDS
from chirpwatch.kernels.posterior import interpolate_knots, synthesize_modes
from chirpwatch.kernels.storage import load_npz
from chirpwatch.kernels.td_waveforms import KNOTS_PER_CYCLE
from chirpwatch.models.model_card import WEIGHTS_DIRECTORY
from chirpwatch.models.surrogate import SPLINE_MATRIX, BinaryParameters, Orbits

HIGHER_MODES_PATH = WEIGHTS_DIRECTORY / "higher-modes.npz"

HIGHER_MODES = (2, 1), (3, 3), (3, 2), (4, 4)
SURROGATE_MODES = (2, 2), *HIGHER_MODES
"""Each one's degree and order."""

MAX_KNOT_COUNT = 120 * KNOTS_PER_CYCLE
"""The ratios are fitted over so many of the last knots."""

POST_MERGER_SECONDS = 0.25

_TILE_SAMPLES = 2**15
_TERM_COUNT, _SPIN_TERM_COUNT = 20, 6


def compute_mode_features(binaries: BinaryParameters) -> np.ndarray:
    """Return the features (modes, n, terms). An odd mode changes sign with the bodies' order."""
    ratios, features = binaries.mass_ratios, binaries.spin_features
    mass_terms = (1 - ratios) / (1 + ratios) * features[:_TERM_COUNT]
    odd = np.r_[mass_terms, (binaries.spins1 - binaries.spins2) * features[:_SPIN_TERM_COUNT]]
    return np.array([(odd if order % 2 else features[: len(odd)]).T for _, order in HIGHER_MODES])


@cache
def _load_coefficients() -> np.ndarray:
    return load_npz(HIGHER_MODES_PATH)["coefficients"]


def compute_mode_ratios(binaries: BinaryParameters, knot_count: int) -> np.ndarray:
    """Return the ratios (n, modes, knots) at the last `knot_count` knots, or MAX_KNOT_COUNT."""
    controls = compute_mode_features(binaries).astype(np.complex64) @ _load_coefficients()
    matrix = SPLINE_MATRIX[-min(knot_count, MAX_KNOT_COUNT) :].T.astype(np.complex64)
    return (controls.swapaxes(0, 1).reshape(-1, len(matrix)) @ matrix).reshape(
        controls.shape[1], len(HIGHER_MODES), -1
    )


@dataclass(frozen=True)
class ModeSampling:
    """How the modes become complex time series, which end POST_MERGER_SECONDS after the merger.

    seconds, rate: the length of a series, and its sample rate in Hz.
    waveform_seconds: how long before its merger a waveform starts.
    """

    seconds: float
    rate: int
    waveform_seconds: float
    has_higher_modes: bool = False

    @property
    def modes(self) -> tuple[tuple[int, int], ...]:
        """The degree and the order of each mode."""
        return SURROGATE_MODES if self.has_higher_modes else SURROGATE_MODES[:1]

    @property
    def merger_sample(self) -> int:
        """The index of the merger in a series."""
        return round((self.seconds - POST_MERGER_SECONDS) * self.rate)

    def iterate_modes(
        self, orbits: Orbits, mean_anomalies: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield tiles of rows that fit a CPU's cache, and their h r / M (rows, modes, samples)."""
        masses, length = orbits.binaries.total_masses, round(self.seconds * self.rate)
        knots = orbits.compute_knots(mean_anomalies, self.waveform_seconds)
        knot_counts, ratios = np.diff(knots.offsets), np.empty((len(masses), 0, 0), np.complex64)
        if self.has_higher_modes:
            ratios = compute_mode_ratios(orbits.binaries, knot_counts.max())
        scales = (masses * SOLAR_MASS_SECONDS * self.rate).astype(np.float32)
        orders = np.array([order for _, order in self.modes], np.float32)
        merger, table = np.float32(self.merger_sample), np.empty((5, knot_counts.max()), np.float32)
        for tile in iterate_tiles(np, len(masses), max(_TILE_SAMPLES // length // len(orders), 1)):
            offsets = knots.offsets[tile.start : tile.stop + 1]
            polar = np.zeros((2, len(offsets) - 1, length), np.float32)
            interpolate_knots(
                knots.times, knots.amplitudes, offsets, scales[tile], merger, table, *polar
            )
            modes = np.empty((len(offsets) - 1, len(orders), length), np.complex64)
            synthesize_modes(*polar, knot_counts[tile], orders, ratios[tile], modes)
            yield tile, modes
