"""The EDAT paper's test: its table 2 and its ROC curve."""

from dataclasses import asdict
from typing import Any

import numpy as np
from sklearn import metrics

from chirpwatch.models.networks.registry import TrainedModel
from chirpwatch.training.evaluation.base import (
    Columns,
    EvaluationResult,
    collect_batches,
    compute_screen_scores,
    get_test_recipe,
)
from chirpwatch.training.evaluation.ranking_calibration import fit_calibration, fit_threshold
from chirpwatch.training.plotting import create_figure
from chirpwatch.training.tasks.screen import PaperScreenTask
from chirpwatch.training.workspace import Split, Workspace


def _score_paper_windows(
    workspace: Workspace, model: TrainedModel, split: Split, count: int
) -> Columns:
    """Return scores and labels (count,). All models get the same windows."""
    task = PaperScreenTask(workspace, get_test_recipe(workspace, model), split)
    rng = workspace.make_rng(f"paper {split}")

    def draw(size: int) -> Columns:
        scores = compute_screen_scores(model, task.draw_windows(rng, size))
        return {"scores": scores, "labels": np.arange(size) < size // 2}

    return collect_batches(draw, count)


def find_most_accurate_threshold(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the midpoint between two `scores` with the highest accuracy, the median of ties."""
    order = np.argsort(scores)
    gains = np.cumsum(np.where(labels[order], -1, 1))[:-1]
    best = np.flatnonzero(gains == gains.max())
    return float(scores[order][best[len(best) // 2] :][:2].mean())


def evaluate_screen(workspace: Workspace, model: TrainedModel) -> EvaluationResult:
    """Evaluate `model` as a classifier, and fit the threshold and calibration for its card."""
    count = get_test_recipe(workspace, model).validation_examples
    validation = _score_paper_windows(workspace, model, "validation", count)
    test = _score_paper_windows(workspace, model, "test", workspace.recipe.test_examples)
    labels, scores = test["labels"], test["scores"]
    predictions = scores > find_most_accurate_threshold(**validation)
    values = {
        "accuracy": metrics.accuracy_score(labels, predictions),
        "precision": metrics.precision_score(labels, predictions, zero_division=0),
        "recall": metrics.recall_score(labels, predictions),
        "f1": metrics.f1_score(labels, predictions),
        "roc_auc": metrics.roc_auc_score(labels, scores),
        "pr_auc": metrics.average_precision_score(labels, scores),
    }
    figure, (axes,) = create_figure(1)
    axes.semilogx(*metrics.roc_curve(labels, scores)[:2], drawstyle="steps-post")
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    summary: dict[str, Any] = {name: round(float(value), 5) for name, value in values.items()}
    summary["parameters"] = model.parameter_count
    summary["threshold"] = fit_threshold(workspace, model)
    summary["calibration"] = asdict(fit_calibration(workspace, model, summary["threshold"]))
    summary["real_test_seconds"] = workspace.get_generator("test").real_noise_seconds
    return EvaluationResult(summary, {"roc": figure})
