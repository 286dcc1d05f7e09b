"""Operations on importance weights."""

import numpy as np
from scipy.special import softmax


def normalize_weights(log_weights: np.ndarray) -> np.ndarray:
    """Return the weights (n,), with a sum of 1."""
    return softmax(log_weights.astype(float))


def compute_effective_size(log_weights: np.ndarray) -> float:
    """Return Kish's effective sample size."""
    return float(1 / np.square(normalize_weights(log_weights)).sum())


def resample(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` ascending indices, in proportion to the weights, by systematic sampling."""
    edges = np.floor(count * normalize_weights(log_weights).cumsum() + rng.random()).astype(int)
    edges = np.append(edges[:-1].clip(0, count), count)
    return np.arange(len(edges)).repeat(np.diff(edges, prepend=0))


def select_without_replacement(
    log_weights: np.ndarray, count: int, offset: float = 0.5
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` distinct ascending indices, and the log of their probabilities.

    The sampling is systematic, and unbiased for a uniform `offset` from 0 to 1.
    """
    weights = np.exp(np.maximum(log_weights - log_weights.max(), -30), dtype=float)
    # The largest weights are certain to be sampled, and the others share the remaining count.
    remainders = np.sort(weights).cumsum()[::-1][:count]
    factors = (count - np.arange(len(remainders))) / remainders
    probabilities = np.minimum(factors.max() * weights, 1)
    indices = np.flatnonzero(np.diff(np.floor(probabilities.cumsum() + offset), prepend=0))
    return indices, np.log(probabilities[indices])


def draw_columns(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` independent column indices for each row of `weights` (rows, columns).

    The rows' sums must be within about ten orders of magnitude.
    """
    rows, (row_count, column_count) = np.c_[: len(weights)], weights.shape
    cumulative = np.cumsum(weights.astype(float))
    ends = cumulative[column_count - 1 :: column_count, None]
    targets = ends - np.diff(ends, axis=0, prepend=0) * rng.random((row_count, count))
    return (cumulative.searchsorted(targets) - rows * column_count).clip(0, column_count - 1)
