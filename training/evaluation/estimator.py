"""The estimator's protocol: its errors, its intervals' coverage and its false eccentricity rate."""

from itertools import pairwise, product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from chirpwatch.kernels.backend import Array, to_host
from chirpwatch.models.networks.registry import TrainedModel
from chirpwatch.models.posterior import (
    ECCENTRIC_ODDS,
    MAX_NOISE_PROBABILITY,
    Posterior,
    compute_credible_levels,
    fit_excess_deviation,
    get_layout,
    remove_excess_variance,
)
from chirpwatch.stream.core.errors import InputError
from chirpwatch.training.data.distributions import draw_log_uniform
from chirpwatch.training.data.sample_generator import Binaries
from chirpwatch.training.evaluation.base import (
    Columns,
    EvaluationResult,
    collect_batches,
    compute_mean,
    compute_rms,
    concatenate_columns,
    run_inference,
)
from chirpwatch.training.evaluation.precessing import draw_precessing_spectra
from chirpwatch.training.plotting import create_figure
from chirpwatch.training.tasks.estimator import (
    draw_nearby_glitches,
    draw_signal_spectra,
    inject_into_noise,
)
from chirpwatch.training.workspace import Workspace

_SNR_EDGES = (7, 10, 15, 20, 30, 60, 100)
_CHIRP_MASS_EDGES = (5, 10, 20, 40, 80, 150)
_LOUD_SNRS = (30, 100)
_HEAVY_CHIRP_MASS = 60
_ODDS = (3, ECCENTRIC_ODDS, 100)
_SAMPLE_FRACTION_PER_BIN = 0.1
"""The fraction of the recipe's `test_examples` that is drawn for each SNR bin and signal kind."""


def _fit_excess_deviation(workspace: Workspace, model: TrainedModel, count: int) -> float:
    """Return the parameter of `remove_excess_variance`, from loud validation signals."""
    generator, rng = workspace.get_generator("validation"), workspace.make_rng("blur")

    def draw(size: int) -> Columns:
        snrs = draw_log_uniform(rng, *_LOUD_SNRS, size)
        binaries = generator.draw_binaries(rng, size, {"eccentric": 1})
        signals = draw_signal_spectra(generator, rng, binaries)
        heterodyned = workspace.heterodyner(*inject_into_noise(generator, rng, signals, snrs, 0))
        logits = run_inference(model.network, heterodyned.inputs)
        return {"logits": logits, "eccentricities": binaries.eccentricities}

    return fit_excess_deviation(**collect_batches(draw, count))


class _EstimatorEvaluation:
    def __init__(self, workspace: Workspace, model: TrainedModel) -> None:
        self._workspace, self._model = workspace, model
        self._generator = workspace.get_generator("test")
        self._rng = workspace.make_rng("estimator")
        self._count = max(round(workspace.recipe.test_examples * _SAMPLE_FRACTION_PER_BIN), 2)
        self.excess_deviation = _fit_excess_deviation(workspace, model, self._count)

    def evaluate(
        self, orbits: list[str], snr_range: tuple[int, int], real_fraction: float, kind: str = ""
    ) -> Columns:
        """Return the posteriors and true values for equal numbers of each of `orbits`.

        A population named test-ORBIT replaces the one named ORBIT.
        """
        generator, rng, populations = self._generator, self._rng, self._workspace.populations
        names = [f"test-{name}" if f"test-{name}" in populations else name for name in orbits]

        def draw(size: int) -> Columns:
            binaries = generator.draw_binaries(rng, size, dict.fromkeys(names, 1))
            if kind == "precessing":
                signals = generator.to_device(draw_precessing_spectra(rng, binaries))
            else:
                signals = draw_signal_spectra(generator, rng, binaries)
            snrs = draw_log_uniform(rng, *snr_range, size)
            spectra, responses = inject_into_noise(generator, rng, signals, snrs, real_fraction)
            if kind == "beside_a_glitch":
                spectra[:, 0] += draw_nearby_glitches(generator, rng, responses[:, 0])
            return self._estimate(spectra, responses, binaries)

        return collect_batches(draw, self._count)

    def _estimate(self, spectra: Array, responses: Array, binaries: Binaries) -> Columns:
        heterodyned = self._workspace.heterodyner(spectra, responses)
        logits = run_inference(self._model.network, heterodyned.inputs)
        logits = remove_excess_variance(logits, self.excess_deviation)
        references = to_host(heterodyned.chirp_masses)
        posterior = vars(Posterior.from_logits(logits, references))
        columns = {name: values for name, values in posterior.items() if values is not None}
        for name in get_layout(logits.shape[1]).edges:
            columns[f"true_{name}"] = truths = binaries.parameters[name]
            values = np.log(truths / references) if name == "chirp_mass" else truths
            columns[f"{name}_level"] = compute_credible_levels(logits, name, values)
        return columns


def _select_rows(results: Columns, mask: np.ndarray) -> Columns:
    return {name: values[mask] for name, values in results.items()}


def _select_parameter_rows(results: Columns, name: str) -> Columns:
    """Return the rows that test `name`: eccentricity is conditional on an eccentric orbit."""
    return _select_rows(results, (results["true_eccentricity"] > 0) | (name != "eccentricity"))


def _list_parameters(results: Columns) -> list[str]:
    return [name for name in results if f"true_{name}" in results]


def _split_by_chirp_mass(results: Columns, masses: np.ndarray) -> dict[str, Columns]:
    return {
        f"{low}-{high}": _select_rows(results, (low <= masses) & (masses < high))
        for low, high in pairwise(_CHIRP_MASS_EDGES)
    }


def _compute_coverage(results: Columns, name: str) -> float | None:
    intervals, truths = results[name], results[f"true_{name}"]
    return compute_mean((intervals[:, 0] <= truths) & (truths <= intervals[:, 2]))


def _compute_eccentric_fraction(results: Columns, odds: float) -> float | None:
    return compute_mean(results["log_odds_eccentric"] >= np.log(odds))


def _summarize_errors(results: Columns) -> dict[str, float | None]:
    summary: dict[str, float | None] = {"count": len(results["chirp_mass"])}
    for name in _list_parameters(results):
        rows = _select_parameter_rows(results, name)
        errors = rows[name][:, 1] - rows[f"true_{name}"]
        if name == "chirp_mass":
            summary["chirp_mass_relative_rms"] = compute_rms(errors / rows["true_chirp_mass"])
        else:
            summary[f"{name}_rms"] = compute_rms(errors)
        summary[f"{name}_coverage"] = _compute_coverage(rows, name)
    eccentric = _select_parameter_rows(results, "eccentricity")
    return summary | {
        "called_eccentric": _compute_eccentric_fraction(eccentric, ECCENTRIC_ODDS),
        "called_misfit": compute_mean(results["noise_probability"] > MAX_NOISE_PROBABILITY),
    }


def _summarize_false_positives(results: Columns) -> dict[str, float | None]:
    rates = {f"odds_{odds}": _compute_eccentric_fraction(results, odds) for odds in _ODDS}
    coverage = _compute_coverage(results, "chirp_mass")
    return {"count": len(results["chirp_mass"]), **rates, "chirp_mass_coverage": coverage}


def _plot_pp(results_by_noise: dict[str, dict[str, Columns]]) -> Figure:
    names = _list_parameters(next(iter(results_by_noise["gaussian"].values())))
    figure, panels = create_figure(len(names), len(results_by_noise))
    for axes, (kind, name) in zip(panels, product(results_by_noise, names), strict=True):
        for snrs, results in results_by_noise[kind].items():
            levels = np.sort(_select_parameter_rows(results, name)[f"{name}_level"])
            axes.plot(levels, np.linspace(0, 1, len(levels)), label=f"SNR {snrs}", linewidth=1)
        axes.axline((0, 0), slope=1, color="black", linewidth=0.5)
        title = f"{name}, {kind} noise"
        axes.set(title=title, xlabel="credible level", ylabel="fraction of injections")
    panels[0].legend(fontsize="small")
    return figure


def evaluate_estimator(workspace: Workspace, model: TrainedModel) -> EvaluationResult:
    """Evaluate `model` on eccentric and on circular injections, by SNR and chirp mass."""
    if model.config.uses_spectrograms:
        raise InputError(f'{model.config.network} gives no posterior: set test = "paper"')
    if not {"eccentric", "circular"} <= workspace.populations.keys():
        raise InputError("this test needs populations named eccentric and circular")
    evaluation = _EstimatorEvaluation(workspace, model)
    metrics: dict[str, Any] = {"eccentricity_blur": evaluation.excess_deviation}
    results_by_noise = {}
    for kind, real_fraction in workspace.get_generator("test").noise_kinds.items():
        results_by_noise[kind] = by_snr = {
            f"{low}-{high}": evaluation.evaluate(
                ["eccentric", "circular"], (low, high), real_fraction
            )
            for low, high in pairwise(_SNR_EDGES)
        }
        results = concatenate_columns(list(by_snr.values()))
        # A calibrated posterior has its coverage in any bin of the data, but not of the true value.
        groups = {
            "by_snr": by_snr,
            "by_chirp_mass": _split_by_chirp_mass(results, results["chirp_mass"][:, 1]),
            "by_true_chirp_mass": _split_by_chirp_mass(results, results["true_chirp_mass"]),
        }
        metrics[f"in_{kind}_noise"] = {
            key: {name: _summarize_errors(rows) for name, rows in bins.items()}
            for key, bins in groups.items()
        }
    metrics["circular_called_eccentric"] = false_positives = {}
    for kind in ("spinning", "precessing", "beside_a_glitch"):
        bins = {
            f"{low}-{high}": evaluation.evaluate(["circular"], (low, high), 0.5, kind)
            for low, high in ((7, 30), _LOUD_SNRS)
        }
        results = concatenate_columns(list(bins.values()))
        bins["heavy"] = _select_rows(results, results["true_chirp_mass"] > _HEAVY_CHIRP_MASS)
        false_positives[kind] = {name: _summarize_false_positives(bins[name]) for name in bins}
    return EvaluationResult(metrics, {"pp": _plot_pp(results_by_noise)})
