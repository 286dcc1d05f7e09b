"""The three-dimensional sky map of an event, on an adaptive HEALPix grid.

astropy-healpix is imported on first use, since it takes half a second.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType

import numpy as np
from scipy.special import ndtri, softmax

from chirpwatch.stream.alerts.sky_distance import (
    convert_moments_to_parameters,
    integrate_distance_densities,
)
from chirpwatch.stream.alerts.sky_likelihood import SkyLikelihood, build_sky_likelihood
from chirpwatch.stream.alerts.sky_veto import select_usable_detectors
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.search.template_bank import TemplateBank

INITIAL_ORDER, REFINEMENT_COUNT, SPLIT_PIXEL_COUNT = 4, 5, 512
"""Each refinement splits so many pixels into four. A map has at most 10,752."""

MAX_PIXEL_PROBABILITY = 1e-3
"""A grid on which no pixel holds more is not refined further."""

DISTANCE_SCALE, LOG_DISTANCE_SCATTER = 1.035, 0.07
"""For the error of the bank's discrete masses and its prior. Both are fitted to injections."""

_SQUARE_DEGREES_PER_STERADIAN = np.degrees(1) ** 2


@dataclass(frozen=True, eq=False)
class SkyMap:
    """The posterior of a source's direction (ICRS) and luminosity distance.

    The arrays are the columns (pixels,) of a multi-order map, sorted by `uniq`.

    uniq: 4 ** (order + 1) plus the pixel's nested HEALPix index.
    probdensity: the probability per steradian.
    distmu, distsigma, distnorm: in Mpc, Mpc and Mpc^-2. See `sky_distance`.
    detectors: those whose data the map uses.
    distance_mean, distance_std: in Mpc, marginalized over the sky.
    """

    uniq: np.ndarray
    probdensity: np.ndarray
    distmu: np.ndarray
    distsigma: np.ndarray
    distnorm: np.ndarray
    detectors: tuple[str, ...]
    distance_mean: float
    distance_std: float

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The probability of each pixel."""
        return self.probdensity * _compute_pixel_areas(self.uniq)

    def compute_area(self, probability: float) -> float:
        """Return the area in square degrees of the smallest region that holds `probability`."""
        _check_probabilities([probability])
        order = np.argsort(-self.probdensity)
        levels = np.append(0, self.probabilities[order].cumsum())
        areas = np.append(0, _compute_pixel_areas(self.uniq)[order].cumsum())
        return float(np.interp(probability, levels, areas) * _SQUARE_DEGREES_PER_STERADIAN)

    def compute_distance_cdf(self, distance: float) -> float:
        """Return the probability that the source is nearer than `distance` Mpc."""
        return self._integrate_distance(distance) - self._zero_distance_integral

    def compute_distance_quantiles(self, probabilities: Sequence[float]) -> list[float]:
        """Return the distances in Mpc at which the marginal distribution has `probabilities`."""
        from scipy.optimize import brentq

        # This is nearly linear, so a root takes few evaluations.
        @cache
        def compute_probit(distance: float) -> float:
            return ndtri(np.clip(self.compute_distance_cdf(distance), 1e-15, 1 - 1e-15))

        _check_probabilities(probabilities)
        max_distance = self.distance_mean + 20 * self.distance_std
        return [
            brentq(
                lambda distance, probit: compute_probit(distance) - probit,
                *(0, max_distance, ndtri(probability)),
                rtol=1e-5,
            )
            for probability in probabilities
        ]

    def _integrate_distance(self, distance: float) -> float:
        parameters = self.distmu, self.distsigma, self.distnorm
        return float(self.probabilities @ integrate_distance_densities(distance, *parameters))

    @cached_property
    def _zero_distance_integral(self) -> float:
        return self._integrate_distance(0)

    def find_most_probable_position(self) -> tuple[float, float]:
        """Return the right ascension and declination of the highest density, in degrees."""
        x, y, z = _compute_directions(self.uniq[[self.probdensity.argmax()]])[0]
        return float(np.degrees(np.arctan2(y, x)) % 360), float(np.degrees(np.arcsin(z)))

    def find_pixels(self, right_ascensions: np.ndarray, declinations: np.ndarray) -> np.ndarray:
        """Return the rows of the pixels that contain these positions, which are in degrees."""
        from astropy import units
        from astropy_healpix import lonlat_to_healpix, uniq_to_level_ipix

        orders, indices = uniq_to_level_ipix(self.uniq)
        starts = indices << 2 * (orders.max() - orders)
        positions = right_ascensions * units.deg, declinations * units.deg
        targets = lonlat_to_healpix(*positions, 1 << int(orders.max()), order="nested")
        rows = np.argsort(starts)
        return rows[starts[rows].searchsorted(targets, side="right") - 1]

    def compute_credible_levels(self) -> np.ndarray:
        """Return each pixel's credible level: its probability plus that of all denser pixels."""
        order, levels = np.argsort(-self.probdensity), np.empty(len(self.uniq))
        levels[order] = self.probabilities[order].cumsum()
        return levels

    def rasterize(self, column_count: int = 720) -> "SkyRaster":
        """Return the map at the centers of a grid with `column_count` right ascensions."""
        right_ascensions = (np.arange(column_count) + 0.5) * 360 / column_count
        declinations = right_ascensions[: column_count // 2] - 90
        rows = self.find_pixels(*np.meshgrid(right_ascensions, declinations))
        densities = self.probdensity[rows] / _SQUARE_DEGREES_PER_STERADIAN
        levels = self.compute_credible_levels()[rows]
        return SkyRaster(right_ascensions, declinations, densities, levels)


@dataclass(frozen=True)
class SkyRaster:
    """A sky map on a regular grid, for matplotlib's `pcolormesh` and `contour`.

    right_ascensions, declinations: (columns,) and (rows,), increasing, in degrees.
    densities: (rows, columns) the probability per square degree.
    credible_levels: (rows, columns). The 90% region is where they are at most 0.9.
    """

    right_ascensions: np.ndarray
    declinations: np.ndarray
    densities: np.ndarray
    credible_levels: np.ndarray


def compute_sky_map(
    event_strain: EventStrain, bank: TemplateBank, template_id: int, xp: ModuleType = np
) -> SkyMap:
    """Return the sky map of the event that `template_id` of `bank` found in `event_strain`.

    It takes any of H1, L1 and V1. The likelihood is computed on the device of `xp`.
    """
    if not event_strain.detectors:
        raise ValueError(f"event_strain {event_strain.id!r} has no detectors to localize with")
    if not 0 <= template_id < len(bank.parameters):
        raise ValueError(f"template_id {template_id} is not in a bank of {len(bank.parameters)}")
    usable = select_usable_detectors(event_strain, bank, template_id)
    uniq, values = _refine_grid(build_sky_likelihood(usable, bank, template_id, xp))
    log_likelihoods, means, mean_squares = values.astype(float)
    means *= DISTANCE_SCALE
    mean_squares *= DISTANCE_SCALE**2 * np.exp(LOG_DISTANCE_SCATTER**2)
    areas, densities = _compute_pixel_areas(uniq), np.exp(log_likelihoods - log_likelihoods.max())
    densities /= densities @ areas
    stds = np.sqrt(mean_squares - means**2)
    mean, mean_square = np.array([means, mean_squares]) @ (densities * areas)
    return SkyMap(
        uniq,
        densities,
        *convert_moments_to_parameters(means, stds),
        detectors=tuple(usable.detectors),
        distance_mean=float(mean),
        distance_std=float(np.sqrt(mean_square - mean**2)),
    )


def _refine_grid(likelihood: SkyLikelihood) -> tuple[np.ndarray, np.ndarray]:
    """The sorted pixels (n,) that tile the sky, and `likelihood.evaluate` at their centers."""
    uniq = np.arange(4 ** (INITIAL_ORDER + 1), 4 ** (INITIAL_ORDER + 2), dtype=np.int64)
    values = likelihood.evaluate(_compute_directions(uniq))
    for _ in range(REFINEMENT_COUNT):
        log_areas = np.log(_compute_pixel_areas(uniq))
        if softmax(values[0] + log_areas).max() < MAX_PIXEL_PROBABILITY:
            break
        # The root of the density favors large pixels, whose centers can miss a narrow peak.
        order = np.argsort(values[0] / 2 + log_areas)
        unchanged, split = order[:-SPLIT_PIXEL_COUNT], order[-SPLIT_PIXEL_COUNT:]
        children = (4 * np.sort(uniq[split])[:, None] + np.arange(4)).ravel()
        uniq = np.append(uniq[unchanged], children)
        values = np.hstack(
            [values[:, unchanged], likelihood.evaluate(_compute_directions(children))]
        )
    order = np.argsort(uniq)
    return uniq[order], values[:, order]


def _compute_directions(uniq: np.ndarray) -> np.ndarray:
    """The unit vectors (n, 3) of the pixels' centers."""
    from astropy_healpix import healpix_to_xyz, uniq_to_level_ipix

    orders, indices = uniq_to_level_ipix(uniq)
    return np.stack(healpix_to_xyz(indices, 1 << orders, order="nested"), axis=1)


def _compute_pixel_areas(uniq: np.ndarray) -> np.ndarray:
    """In steradians."""
    # A pixel of order k has a `uniq` of 2 k + 3 or 2 k + 4 bits.
    return np.ldexp(np.pi / 3, -(np.frexp(uniq)[1] - 3 & ~1))


def _check_probabilities(probabilities: Sequence[float]) -> None:
    for probability in probabilities:
        if not 0 < probability < 1:
            raise ValueError(f"probability {probability} is not between 0 and 1")
