"""The distance distribution of a pixel: DISTNORM r^2 Normal(r; DISTMU, DISTSIGMA), for r > 0.

It is the form of Singer et al. 2016 (arXiv:1603.07333), which every reader of sky maps expects.
"""

import numpy as np
from scipy.special import ndtr

_SHAPES = np.sinh(np.linspace(8, -2, 2001))
"""Values of DISTMU / DISTSIGMA, in increasing order of the relative width."""


def _compute_normal_density(values: np.ndarray) -> np.ndarray:
    return np.exp(-(values**2) / 2) / np.sqrt(2 * np.pi)


def _compute_moments(shapes: np.ndarray) -> list[np.ndarray]:
    """The integrals of x^k Normal(x; shape, 1) over x > 0, for k = 2, 3 and 4."""
    moments = [ndtr(shapes), shapes * ndtr(shapes) + _compute_normal_density(shapes)]
    for order in range(1, 4):
        moments.append(shapes * moments[order] + order * moments[order - 1])
    return moments[2:]


def convert_moments_to_parameters(
    means: np.ndarray, stds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return DISTMU, DISTSIGMA and DISTNORM. A width that the form cannot have is clipped."""
    second, third, fourth = _compute_moments(_SHAPES)
    shapes = np.interp(stds / means, np.sqrt(fourth * second / third**2 - 1), _SHAPES)
    second, third, _ = _compute_moments(shapes)
    sigmas = means * second / third
    return shapes * sigmas, sigmas, 1 / (sigmas**2 * second)


def integrate_distance_densities(
    distance: float, mus: np.ndarray, sigmas: np.ndarray, norms: np.ndarray
) -> np.ndarray:
    """Return the integral of each pixel's density from minus infinity to `distance`."""
    deviations = (distance - mus) / sigmas
    edges = sigmas * (distance + mus) * _compute_normal_density(deviations)
    return norms * ((mus**2 + sigmas**2) * ndtr(deviations) - edges)
