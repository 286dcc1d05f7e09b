"""The eccentricity paper's test: errors by SNR, its figure 2, and the contours of figures 3-6."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import gaussian_kde

from chirpwatch.kernels.backend import to_host
from chirpwatch.kernels.matched_filter import compute_band_spectrum
from chirpwatch.models.features.inputs import HETERODYNE_SLICE, compute_spectrograms
from chirpwatch.models.networks.registry import TrainedModel
from chirpwatch.models.posterior import QUANTILE_LEVELS, Posterior
from chirpwatch.models.prior import compute_max_eccentricity
from chirpwatch.training.evaluation.base import (
    Columns,
    EvaluationResult,
    collect_batches,
    compute_mean,
    compute_rms,
    get_test_recipe,
    run_inference,
)
from chirpwatch.training.plotting import create_figure
from chirpwatch.training.tasks.paper_estimator import SNR_EDGES, draw_paper_snrs, draw_paper_strains
from chirpwatch.training.workspace import Split, Workspace

_TARGETS = ("chirp_mass", "eccentricity")
_SNR_BIN_NAMES = [f"{low}-{high}" for low, high in pairwise(SNR_EDGES)]
_CONTOUR_PROBABILITIES = (0.865, 0.393)
"""The probabilities inside the 2 and 1 sigma contours of a two-dimensional Gaussian."""


def _predict(
    workspace: Workspace, model: TrainedModel, split: Split, weights: dict[str, float], count: int
) -> list[Columns]:
    """Return truths and predictions (count, 2) for each SNR bin. All models get the same data."""
    generator = workspace.get_generator(split)
    rng = workspace.make_rng(f"paper {split} {sorted(weights)}")

    def draw(snr_bin: int, size: int) -> Columns:
        binaries = generator.draw_binaries(rng, size, weights)
        snrs = draw_paper_snrs(rng, np.full(size, snr_bin))
        strains, responses = draw_paper_strains(generator, rng, binaries, snrs)
        if model.config.uses_spectrograms:
            points = run_inference(model.network, {"spectrograms": compute_spectrograms(strains)})
        else:
            spectra = compute_band_spectrum(strains[..., HETERODYNE_SLICE])
            heterodyned = workspace.heterodyner(spectra, responses)
            logits = run_inference(model.network, heterodyned.inputs)
            posterior = Posterior.from_logits(logits, to_host(heterodyned.chirp_masses))
            points = np.c_[posterior.chirp_mass[:, 1], posterior.eccentricity[:, 1]]
        limits = compute_max_eccentricity(binaries.total_masses, binaries.parameters["chi_eff"])
        truths = np.c_[binaries.chirp_masses, binaries.eccentricities]
        return {"truth": truths, "point": points, "is_beyond": binaries.eccentricities > limits}

    return [collect_batches(partial(draw, index), count) for index in range(len(_SNR_BIN_NAMES))]


def _summarize_errors(bins: list[Columns]) -> dict[str, dict[str, float | None]]:
    summary: dict[str, dict[str, float | None]] = {name: {} for name in _SNR_BIN_NAMES}
    for row, results in zip(summary.values(), bins, strict=True):
        for target, errors in zip(_TARGETS, (results["point"] - results["truth"]).T, strict=True):
            row |= {f"{target}_bias": compute_mean(errors), f"{target}_rms": compute_rms(errors)}
        errors, is_beyond = (results["point"] - results["truth"])[:, 1], results["is_beyond"]
        row |= {
            "fraction_beyond_prior": compute_mean(is_beyond),
            "eccentricity_rms_within_prior": compute_rms(errors[~is_beyond]),
            "eccentricity_bias_beyond_prior": compute_mean(errors[is_beyond]),
        }
    return summary


def _compute_error_quantiles(bins: list[Columns]) -> dict[str, list]:
    """Return the `error_quantiles` of `Posterior.from_points`."""
    errors = [results["truth"] - results["point"] for results in bins]
    levels = np.array([np.quantile(rows, QUANTILE_LEVELS, axis=0) for rows in errors])
    by_target = dict(zip(_TARGETS, levels.transpose(2, 0, 1).round(4).tolist(), strict=True))
    return {"snr_edges": list(SNR_EDGES)} | by_target


def _plot_predictions(bins: list[Columns]) -> Figure:
    figure, panels = create_figure(2)
    for column, axes in enumerate(panels):
        for label, part in (("SNR 10-20", bins[:2]), ("SNR 20-60", bins[2:])):
            truths = np.concatenate([results["truth"][:, column] for results in part])
            points = np.concatenate([results["point"][:, column] for results in part])
            axes.scatter(truths, points, s=1, alpha=0.5, label=label)
        axes.axline((truths[0], truths[0]), slope=1, color="black", linewidth=0.5)
        axes.set(title=_TARGETS[column].replace("_", " "), xlabel="true", ylabel="predicted")
    panels[0].legend(markerscale=5)
    return figure


def _draw_contours(axes: Axes, bins: list[Columns]) -> None:
    for index, (name, results) in enumerate(zip(_SNR_BIN_NAMES, bins, strict=True)):
        points = results["point"].T.astype(float)
        density = gaussian_kde(points)
        center, half_width = points.mean(axis=1), 4 * points.std(axis=1)
        grid = np.array(np.meshgrid(*np.linspace(center - half_width, center + half_width, 50).T))
        levels = np.quantile(density(points), 1 - np.array(_CONTOUR_PROBABILITIES))
        densities = density(grid.reshape(2, -1)).reshape(grid.shape[1:])
        axes.contour(*grid, densities, levels, colors=f"C{index}", linewidths=[0.5, 1.2])
        axes.plot([], [], f"C{index}", label=f"SNR {name}")
    mass, eccentricity = bins[0]["truth"][0]
    axes.axvline(mass, color="black", linewidth=0.5)
    axes.axhline(eccentricity, color="black", linewidth=0.5)
    axes.set(xlabel="chirp mass", ylabel="eccentricity")


def evaluate_estimator(workspace: Workspace, model: TrainedModel) -> EvaluationResult:
    """Evaluate the point estimates of `model` on the test split and the recipe's injections."""
    recipe = get_test_recipe(workspace, model)
    count = workspace.recipe.test_examples // len(_SNR_BIN_NAMES)
    bins = _predict(workspace, model, "test", recipe.shares, count)
    metrics: dict[str, Any] = {"parameters": model.parameter_count}
    metrics["by_snr"] = _summarize_errors(bins)
    figures = {"predicted": _plot_predictions(bins)}
    if model.config.uses_spectrograms:
        validation_count = recipe.validation_examples // len(_SNR_BIN_NAMES)
        validation = _predict(workspace, model, "validation", recipe.shares, validation_count)
        metrics["error_quantiles"] = _compute_error_quantiles(validation)
    if injections := [name for name in workspace.recipe.injections if name not in recipe.shares]:
        column_count, row_count = min(len(injections), 3), -(-len(injections) // 3)
        figures["contours"], panels = create_figure(column_count, row_count)
        metrics["injections"] = {}
        for axes, name in zip(panels, injections, strict=False):
            results = _predict(workspace, model, "test", {name: 1}, count // 2)
            metrics["injections"][name] = _summarize_errors(results)
            _draw_contours(axes, results)
        panels[0].legend(fontsize="x-small")
    return EvaluationResult(metrics, figures)
