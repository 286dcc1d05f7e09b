"""Running the posterior sampler on injections, and measuring its results."""

import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from cached_results import hash_files
from scipy.spatial import KDTree

from chirpwatch import kernels, models
from chirpwatch.stream import estimation, posterior
from chirpwatch.stream.pipeline.factory import load_estimator
from chirpwatch.stream.posterior.reweighting import reweight_samples
from chirpwatch.stream.posterior.sampler import sample_posterior
from chirpwatch.stream.posterior.samples import add_derived_parameters

PARAMETER_LABELS = {
    "chirp_mass": "chirp mass",
    "mass_ratio": "mass ratio",
    "chi_eff": "effective spin",
    "eccentricity": "eccentricity",
    "luminosity_distance": "distance",
    "theta_jn": "inclination",
    "chirp_mass_source": "source chirp mass",
    "sky": "sky",
}

_NEIGHBOR_COUNT = 20
_get_estimator = cache(load_estimator)


def hash_sampler_code():
    """Return a digest of the code and the weights that the samples depend on."""
    directories = [Path(part.__file__).parent for part in (kernels, models, estimation, posterior)]
    paths = [path for directory in directories for path in sorted(directory.rglob("*.*"))]
    return hash_files(path for path in paths if "__pycache__" not in path.parts)


def estimate_and_sample(event, **options):
    """Return the estimate of `event`, its samples, and their CPU seconds.

    An event whose estimate has no chirp mass has no samples.
    """
    (estimate,) = _get_estimator().estimate_parameters([event])
    if estimate.chirp_mass is None:
        return estimate, None, np.nan
    start = time.process_time()
    samples = sample_posterior(event, estimate.chirp_mass.tolist(), **options)
    return estimate, samples, time.process_time() - start


def _to_unit_vectors(columns):
    ra, dec = columns["ra"], columns["dec"]
    return np.column_stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])


def compute_sky_levels(columns, targets):
    """Return for each of `targets` the fraction of the samples that have closer neighbors."""
    directions = _to_unit_vectors(columns)
    tree = KDTree(np.unique(directions, axis=0))
    # A sample's nearest neighbor is itself.
    radii, _ = tree.query(directions, [_NEIGHBOR_COUNT + 1])
    target_radii, _ = tree.query(_to_unit_vectors(targets), [_NEIGHBOR_COUNT])
    return np.mean(radii.ravel() < target_radii, axis=1)


def compute_credible_levels(columns, truth):
    """Return the level of the smallest central interval, or sky region, that holds `truth`.

    The levels are by parameter. Those named `NAME_rank` are the fractions below the true value.
    """
    columns, truth = add_derived_parameters(columns), add_derived_parameters(truth)
    ranks = {name: np.mean(columns[name] < truth[name]) for name in list(PARAMETER_LABELS)[:-1]}
    levels = {name: abs(2 * rank - 1) for name, rank in ranks.items()}
    levels["sky"] = ranks["sky"] = compute_sky_levels(columns, truth).item()
    return levels | {f"{name}_rank": rank for name, rank in ranks.items()}


def measure_injection(injections, index):
    """Return an injection's credible levels, and the sampler's statistics."""
    event, truth = injections.load(index)
    estimate, samples, seconds = estimate_and_sample(event)
    row = {f"true_{name}": value for name, value in truth.items()} | {
        "index": index,
        "has_samples": samples is not None,
        "flags": " ".join(estimate.flags + (samples.flags if samples else [])),
    }
    if samples is None:
        return row
    return (
        row
        | compute_credible_levels(samples.columns, truth)
        | {
            "seconds": seconds,
            "effective_sample_size": samples.effective_sample_size,
            "log_bayes_factor": samples.log_bayes_factor,
            "circular_chirp_mass": compute_credible_levels(samples.circular_columns, truth)[
                "chirp_mass"
            ],
        }
    )


def measure_records(injections, indices):
    """Return the records' log odds, and whether their intervals hold the chirp mass, as columns."""
    events, truths = zip(*map(injections.load, indices), strict=True)
    estimates = _get_estimator().estimate_parameters(events)
    intervals = [(0, 0, 0) if row.chirp_mass is None else row.chirp_mass for row in estimates]
    (lower, _, upper), masses = np.transpose(intervals), [truth["chirp_mass"] for truth in truths]
    return {
        "record": np.array([estimate.log_odds_eccentric for estimate in estimates]),
        "is_in_estimate_interval": (lower <= masses) & (masses <= upper),
    }


def measure_reweighting(injections, sample_count, index):
    """Return the statistics of `reweight_samples` for `sample_count` of an injection's samples.

    Half as many circular samples are used.
    """
    event, truth = injections.load(index)
    _, samples, _ = estimate_and_sample(event)
    row = {f"true_{name}": value for name, value in truth.items()} | {"index": index}
    if samples is None:
        return row
    rng = np.random.default_rng(index)

    def draw_subset(columns, count):
        rows = rng.permutation(len(columns["chirp_mass"]))[:count]
        return {name: column[rows] for name, column in columns.items()}

    subset = replace(
        samples,
        columns=draw_subset(samples.columns, sample_count),
        circular_columns=draw_subset(samples.circular_columns, sample_count // 2),
    )
    start = time.process_time()
    exact = reweight_samples(event, subset)
    return row | {
        "seconds": time.process_time() - start,
        "efficiency": exact.effective_sample_size / len(exact.columns["chirp_mass"]),
        "exact": exact.log_bayes_factor,
        "exact_error": exact.log_bayes_factor_error,
        "sampler": samples.log_bayes_factor,
        "flags": " ".join(exact.flags),
    }
