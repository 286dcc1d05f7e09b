"""Proposal distributions for the intrinsic parameters.

A point's coordinates are the mass ratio, the spins' difference, the eccentricity, chi_eff, the log
chirp mass, and the radial phase. Densities are relative to a uniform radial phase. A circular orbit
has an eccentricity of 0, and densities in the other four coordinates.
"""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from scipy.special import betaln, gammaln, i0e, softmax

from chirpwatch.models import prior
from chirpwatch.models.surrogate import BinaryParameters

RATIO, SPIN_DIFFERENCE, ECCENTRICITY, CHI_EFF, LOG_MASS, PHASE = range(6)

_DEGREES_OF_FREEDOM, _MAX_COMPONENT_COUNT, _SAMPLES_PER_COMPONENT = 7, 8, 35
_LOCAL_SCALE = 0.3
_EM_ITERATION_COUNT, _MAX_CONCENTRATION = 8, 200.0


def to_binaries(points: np.ndarray) -> BinaryParameters:
    """Return the binaries of `points` (n, 6)."""
    ratios, differences, eccentricities, chi_effs, log_masses, _ = points.T
    total_masses = np.exp(log_masses) / prior.compute_chirp_mass_fraction(ratios)
    spins2 = chi_effs - differences / (1 + ratios)
    return BinaryParameters(total_masses, ratios, spins2 + differences, spins2, eccentricities)


class Proposal(Protocol):
    """A normalized distribution of points."""

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return points (count, 6)."""

    def compute_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log densities (n,) at `points` (n, 6)."""


@dataclass(frozen=True)
class Prior:
    """The prior of `models.prior`, within a range of the log chirp mass."""

    is_eccentric: bool
    log_mass_range: tuple[float, float] = tuple(np.log(prior.CHIRP_MASS_RANGE))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return points (count, 6)."""
        ratios = rng.uniform(*prior.MASS_RATIO_RANGE, count)
        spins = prior.MAX_SPIN * (2 * rng.beta(prior.SPIN_SHAPE, prior.SPIN_SHAPE, (2, count)) - 1)
        chi_effs, log_masses = (
            prior.compute_chi_eff(ratios, *spins),
            rng.uniform(*self.log_mass_range, count),
        )
        total_masses = np.exp(log_masses) / prior.compute_chirp_mass_fraction(ratios)
        eccentricities = rng.uniform(0, prior.compute_max_eccentricity(total_masses, chi_effs))
        phases = rng.uniform(-np.pi, np.pi, count)
        columns = ratios, spins[0] - spins[1], eccentricities * self.is_eccentric, chi_effs
        return np.c_[*columns, log_masses, phases]

    def compute_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log densities (n,) at `points` (n, 6), which are -inf outside the prior."""
        lower, upper = np.transpose([prior.MASS_RATIO_RANGE, self.log_mass_range])
        inside = points.copy()
        inside[:, [RATIO, LOG_MASS]] = points[:, [RATIO, LOG_MASS]].clip(lower, upper)
        inside[:, CHI_EFF] = points[:, CHI_EFF].clip(-1, 1)
        binaries, is_inside = to_binaries(inside), (inside == points).all(axis=1)
        spins = np.array([binaries.spins1, binaries.spins2]) / prior.MAX_SPIN
        densities = (np.maximum(1 - spins**2, 0) / 4).prod(axis=0) ** (prior.SPIN_SHAPE - 1)
        if self.is_eccentric:
            limits = prior.compute_max_eccentricity(binaries.total_masses, inside[:, CHI_EFF])
            is_inside &= (binaries.eccentricities > 0) & (binaries.eccentricities < limits)
            densities /= limits
        log_volume = np.log((upper - lower).prod() * (2 * prior.MAX_SPIN) ** 2)
        log_volume += 2 * betaln(prior.SPIN_SHAPE, prior.SPIN_SHAPE)
        with np.errstate(divide="ignore"):
            return np.log(densities * is_inside) - log_volume


def _compute_ridge_features(points: np.ndarray, chi_effs: np.ndarray | None = None) -> np.ndarray:
    """Return the terms (n, terms) on which the phase of a waveform depends most."""
    ratios = points[:, RATIO].clip(*prior.MASS_RATIO_RANGE)
    asymmetry, power = (1 - ratios) / (1 + ratios), points[:, ECCENTRICITY].clip(0, 0.7) ** 2
    mass_term = asymmetry**2
    terms = [1 + 0 * power, mass_term, power, asymmetry * points[:, SPIN_DIFFERENCE]]
    terms += [mass_term**2, power**2, mass_term * power]
    if chi_effs is not None:
        terms += [chi_effs, chi_effs * mass_term, chi_effs * power, chi_effs**2]
    return np.array(terms).T


def _fit_ridge(features: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return regression coefficients, shrunk so that a narrow sample extrapolates safely."""
    mean = weights @ values
    gram = (features.T * weights) @ features + 1e-7 * np.eye(features.shape[1])
    coefficients = np.linalg.solve(gram, (weights * (values - mean)) @ features)
    coefficients[0] += mean
    return coefficients


@dataclass(frozen=True)
class MixtureProposal:
    """A mixture of Student's t distributions, each with a von Mises distribution of the phase.

    The likelihood has a thin, curved ridge in chi_eff and the chirp mass. The mixture describes
    their residuals from polynomials, whose coefficients are `ridges`.

    columns: the d coordinates of the t distributions.
    log_weights, mean_phases, concentrations: (components,).
    means: (components, d).
    factors: (components, d, d) Cholesky factors of the scale matrices.
    """

    columns: list[int]
    ridges: tuple[np.ndarray, np.ndarray]
    log_weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    mean_phases: np.ndarray
    concentrations: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Self:
        """Fit `points` (n, 6), with `weights` (n,) that sum to 1, by expectation-maximization."""
        is_eccentric, effective_size = points[:, ECCENTRICITY].any(), 1 / np.square(weights).sum()
        columns = [column for column in range(PHASE) if is_eccentric or column != ECCENTRICITY]
        features = _compute_ridge_features(points, points[:, CHI_EFF])
        spin_ridge = _fit_ridge(_compute_ridge_features(points), points[:, CHI_EFF], weights)
        ridges = spin_ridge, _fit_ridge(features, points[:, LOG_MASS], weights)
        values = _subtract_ridges(points, ridges)[:, columns]
        phasors = np.exp(1j * points[:, PHASE])
        centered = values - weights @ values
        total = (centered.T * weights) @ centered + 1e-12 * np.eye(len(columns))
        count = int(np.clip(effective_size // _SAMPLES_PER_COMPONENT, 1, _MAX_COMPONENT_COUNT))
        # Each component starts with the points that are nearest to a random one.
        scaled = centered / np.sqrt(total.diagonal())
        scaled = np.c_[scaled, is_eccentric * phasors.real, is_eccentric * phasors.imag]
        centers = scaled[rng.choice(len(points), count, p=weights)]
        log_densities = -np.square(scaled - centers[:, None]).sum(axis=2)
        for _ in range(_EM_ITERATION_COUNT):
            memberships = np.exp(log_densities - log_densities.max(axis=0)) + 1e-9
            memberships *= weights / memberships.sum(axis=0)
            fractions = memberships.sum(axis=1)
            memberships /= fractions[:, None]
            means, resultants = memberships @ values, memberships @ phasors
            deviations = values - means[:, None]
            covariances = (deviations.mT * memberships[:, None]) @ deviations
            # A component with few effective points shrinks toward the whole sample's shape.
            shrinkages = 1 / (1 + 0.25 / np.square(memberships).sum(axis=1))
            covariances += shrinkages[:, None, None] * (0.5 * total - covariances)
            lengths = abs(resultants) * (1 - shrinkages / 2) * is_eccentric
            # Half of Banerjee's estimate of the concentration, for wider tails.
            concentrations = np.minimum(
                0.5 * lengths * (2 - lengths**2) / (1 - lengths**2), _MAX_CONCENTRATION
            )
            mixture = cls(
                *(columns, ridges, np.log(fractions), means, np.linalg.cholesky(covariances)),
                *(np.angle(resultants), concentrations),
            )
            log_densities = mixture._compute_component_densities(values, points[:, PHASE])
        return mixture

    def add_components(self, centers: np.ndarray, weights: np.ndarray) -> Self:
        """Return the mixture with a narrow component at each of `centers` (n, 6).

        They get `weights` (n,), whose sum is under 1, and the shape of the nearest component.
        """
        means, phases = _subtract_ridges(centers, self.ridges)[:, self.columns], centers[:, PHASE]
        nearest = self._compute_component_densities(means, phases).argmax(axis=0)
        concentrations = (
            self.concentrations[nearest] + (ECCENTRICITY in self.columns) / 3
        ) / _LOCAL_SCALE**2
        return replace(
            self,
            log_weights=np.r_[self.log_weights + np.log1p(-weights.sum()), np.log(weights)],
            means=np.r_[self.means, means],
            factors=np.r_[self.factors, _LOCAL_SCALE * self.factors[nearest]],
            mean_phases=np.r_[self.mean_phases, phases],
            concentrations=np.r_[
                self.concentrations, np.minimum(concentrations, _MAX_CONCENTRATION)
            ],
        )

    def _compute_component_densities(self, values: np.ndarray, phases: np.ndarray) -> np.ndarray:
        """Return the log of each component's weight times its density, (components, n)."""
        inverses, size = np.linalg.inv(self.factors), len(self.columns)
        degrees = _DEGREES_OF_FREEDOM
        whitened = (inverses.reshape(-1, size) @ values.T).reshape(len(inverses), size, -1)
        whitened -= inverses @ self.means[..., None]
        distances = np.einsum("cdn,cdn->cn", whitened, whitened).astype(np.float32)
        constants = self.log_weights - np.log(self.factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
        constants += gammaln((degrees + size) / 2) - gammaln(degrees / 2)
        constants -= size / 2 * np.log(degrees * np.pi)
        constants -= np.log(i0e(self.concentrations)) + self.concentrations
        cosines = np.cos((phases - self.mean_phases[:, None]).astype(np.float32))
        log_densities = -(degrees + size) / 2 * np.log(1 + distances / degrees)
        log_densities += np.c_[self.concentrations] * cosines + np.c_[constants]
        return log_densities

    def compute_log_densities(self, points: np.ndarray) -> np.ndarray:
        """Return the log densities (n,) at `points` (n, 6)."""
        values = _subtract_ridges(points, self.ridges)[:, self.columns]
        log_densities = self._compute_component_densities(values, points[:, PHASE])
        maxima = log_densities.max(axis=0)
        return maxima + np.log(np.exp(log_densities - maxima).sum(axis=0))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return points (count, 6)."""
        components = rng.choice(len(self.means), count, p=softmax(self.log_weights))
        normals = rng.standard_normal((count, len(self.columns)))
        normals *= np.sqrt(_DEGREES_OF_FREEDOM / rng.chisquare(_DEGREES_OF_FREEDOM, (count, 1)))
        points = np.zeros((count, 6))
        deviations = np.einsum("nij,nj->ni", self.factors[components], normals)
        points[:, self.columns] = self.means[components] + deviations
        points[:, CHI_EFF] += _compute_ridge_features(points) @ self.ridges[0]
        points[:, LOG_MASS] += _compute_ridge_features(points, points[:, CHI_EFF]) @ self.ridges[1]
        points[:, PHASE] = rng.vonmises(
            self.mean_phases[components], self.concentrations[components]
        )
        return points


def _subtract_ridges(points: np.ndarray, ridges: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return the residuals of `points`. This map is triangular, with a Jacobian of 1."""
    features, residuals = _compute_ridge_features(points, points[:, CHI_EFF]), points.copy()
    residuals[:, CHI_EFF] -= features[:, : len(ridges[0])] @ ridges[0]
    residuals[:, LOG_MASS] -= features @ ridges[1]
    return residuals
