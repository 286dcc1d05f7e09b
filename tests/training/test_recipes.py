"""The small variant of each recipe, run through every command."""

import hashlib
import json
import subprocess
import sys
from itertools import islice

import numpy as np
import onnx
import pytest
import torch

from chirpwatch.models.inference.model import Model, get_model_path
from chirpwatch.models.networks.registry import TrainedModel
from chirpwatch.stream.records import parse_record
from chirpwatch.stream.simulation.injections import Injection, simulate_strain
from chirpwatch.training import preparation
from chirpwatch.training.optimization.trainer import Trainer, compute_learning_rate
from chirpwatch.training.recipe import FitRecipe, Recipe, list_shipped_recipes
from chirpwatch.training.tasks.screen import NonstationaryScreenTask, ScreenTask
from chirpwatch.training.workspace import Workspace
from support.strain_files import GPS, write_gwosc


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("run"), Recipe.load("default-small"))
    preparation.write_noise(workspace, workspace.directory)
    list(preparation.write_waveforms(workspace, jobs=1))
    return workspace


@pytest.fixture
def train(chirpwatch_train, tmp_path):
    def train(recipe, *arguments):
        result = chirpwatch_train(*arguments, "--recipe", recipe, "--folder", tmp_path / "run")
        assert result.status == 0, result.err
        return result.out

    return train


@pytest.fixture
def search(chirpwatch, tmp_path):
    """Return a function from options to the records of a search for one loud injection."""
    strains = simulate_strain(
        GPS, 20, [Injection(GPS + 15.2, 36, 29, 30)], 2048, curve="aLIGO175MpcT1800545"
    )
    for detector, strain in strains.items():
        write_gwosc(tmp_path, detector, GPS, strain, 2048)

    def search(*options):
        output = tmp_path / "out.jsonl"
        result = chirpwatch("search", *tmp_path.glob("*.hdf5"), "--output", output, *options)
        assert result.status == 0, result.err
        return [parse_record(line) for line in output.read_text().splitlines()]

    return search


@pytest.mark.parametrize("name", list_shipped_recipes())
def test_shipped_recipes_load(name):
    assert Recipe.load(name).models


@pytest.mark.parametrize(
    ("model_name", "recipe_name"),
    [
        ("edat", "default-finish"),
        ("eanet", "eanet-finish"),
        ("edat-paper", "edat-paper-pool"),
        ("eanet-paper", "eanet-paper-finish"),
    ],
)
def test_shipped_cards_match_shipped_recipes(model_name, recipe_name):
    card = json.loads(get_model_path(model_name).with_suffix(".json").read_text())
    recipe, fit_settings = Recipe.load(recipe_name), card["recipe"].pop("fit")
    assert card["recipe"] == recipe.data_settings
    assert (
        FitRecipe(**fit_settings, domain=recipe.models[model_name].domain)
        == recipe.models[model_name]
    )


def test_default_recipe_exports_models_and_bank_for_search(
    train, search, chirpwatch_train, tmp_path
):
    for step in ("simulate", "fit"):
        train("default-small", step)
    metrics = json.loads(train("default-small", "evaluate"))
    assert metrics["edat"]["noise_passed"]["gaussian"] < 0.3
    assert (tmp_path / "run/eanet.pp.png").exists()
    for model in ("edat", "eanet"):
        train("default-small", "export", model, "--output", tmp_path)
    result = chirpwatch_train("bank", "--recipe", "default-small", "--output", tmp_path / "b.npz")
    assert result.status == 0, result.err
    (campaign := tmp_path / "noise.toml").write_text(
        "seed = 1\nsettings.screen_threshold = -100\n"
        "runs.noise = { hours = 0.03, stretch_seconds = 128 }"
    )
    options = "--campaign", campaign, "--folder", tmp_path / "noise"
    result = chirpwatch_train("noise-model", tmp_path / "edat.onnx", *options)
    assert result.status == 0, result.err
    trigger, estimate = search(
        *("--screen", tmp_path / "edat.onnx", "--estimator", tmp_path / "eanet.onnx"),
        *("--bank", tmp_path / "b.npz", "--screen-threshold", -100),
    )
    assert trigger.snr == pytest.approx(30, rel=0.15)
    assert trigger.far_method == "extrapolated"
    for record, name in ((trigger, "edat"), (estimate, "eanet")):
        graph = (tmp_path / f"{name}.onnx").read_bytes()
        assert record.model_hash == hashlib.sha256(graph).hexdigest()[:16]
    assert (tmp_path / "edat.winograd.onnx").exists()
    # The report draws each block's attention from these.
    assert [node.op_type for node in onnx.load(tmp_path / "edat.onnx").graph.node].count(
        "Softmax"
    ) == 2


def test_edat_paper_recipe_runs_every_command(train, search, tmp_path):
    recipe, models = "edat-paper-small", ["edat-paper", "no-mask", "strain-cnn", "efficientnet"]
    train(recipe, "simulate")
    train(recipe, "fit", *models)
    metrics = json.loads(train(recipe, "evaluate", *models, "edat"))
    assert metrics["edat"]["roc_auc"] > 0.95
    assert metrics["edat-paper"]["attention"].keys() == {"correlation", "iou", "entropy"}
    assert metrics["edat-paper"]["budget"]["paper"].startswith("100 epochs")
    assert "std" in metrics["edat-paper"]["over_repeats"]["accuracy"]
    tuned = json.loads(train(recipe, "tune"))
    assert tuned["best"]["validation_loss"] == min(
        trial["validation_loss"] for trial in tuned["trials"]
    )
    assert json.loads(train(recipe, "tune")) == tuned
    train(recipe, "export", "edat-paper", "--output", tmp_path)
    # Without a noise model, 20 s of data cannot reach the default FAR threshold.
    options = "--screen-threshold", -100, "--max-far", 1e-3
    assert len(search("--screen", tmp_path / "edat-paper.onnx", *options)) == 2


def test_eanet_paper_recipe_runs_every_command(train, search, tmp_path):
    for step in ("simulate", "fit"):
        train("eanet-paper-small", step)
    metrics = json.loads(train("eanet-paper-small", "evaluate", "eanet-paper", "eanet"))
    assert metrics["eanet"]["by_snr"]["50-60"]["eccentricity_rms"] < 0.06
    assert len(metrics["eanet-paper"]["injections"]) == 6
    train("eanet-paper-small", "export", "eanet-paper", "--output", tmp_path)
    _, estimate = search("--estimator", tmp_path / "eanet-paper.onnx")
    assert estimate.flags == ["assumes_no_spin"]


def load_weights(workspace, name):
    return TrainedModel.load(workspace.directory / f"{name}.safetensors").network.state_dict()


@pytest.mark.parametrize(
    "overrides", [{}, {"network": "edat-paper", "is_fixed": True, "patience": 9}]
)
def test_interrupted_training_resumes_to_identical_weights(workspace, overrides):
    overrides |= {"epochs": 3, "examples": 8, "batch": 4, "validation_examples": 4}
    recipe = workspace.recipe.models["edat"].model_copy(update=overrides)
    uninterrupted, interrupted = f"uninterrupted-{recipe.network}", f"interrupted-{recipe.network}"
    assert len(list(Trainer(workspace, uninterrupted, recipe).run())) == 6
    list(islice(Trainer(workspace, interrupted, recipe).run(), 3))
    assert len(list(Trainer(workspace, interrupted, recipe).run())) == 4
    torch.testing.assert_close(
        load_weights(workspace, interrupted), load_weights(workspace, uninterrupted), rtol=0, atol=0
    )


def test_fine_tuning_starts_from_initial_weights_and_freezes_batch_statistics(workspace):
    overrides = {"start": "edat", "restless_share": 0.5, "learning_rate": 1e-5}
    overrides |= {"epochs": 1, "examples": 32, "batch": 16, "validation_examples": 16}
    recipe = workspace.recipe.models["edat"].model_copy(update=overrides)
    trainer = Trainer(workspace, "fine-tuned", recipe)
    list(trainer.run())
    initial_path = get_model_path("edat").with_suffix(".safetensors")
    before = TrainedModel.load(initial_path).network.state_dict()
    after = load_weights(workspace, "fine-tuned")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert "head.1.bias" in changed
    assert not any("running" in name for name in changed)
    # Two Adam steps move a weight by at most about twice the learning rate, before rounding.
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)
    assert trainer.history[0]["validation"]["drift"] < 1e-3


def test_distillation_targets_are_teacher_scores_of_unmodified_windows(workspace):
    overrides = {"start": "edat", "restless_share": 0.5}
    recipe = workspace.recipe.models["edat"].model_copy(update=overrides)
    task = NonstationaryScreenTask(workspace, recipe, "validation")
    batch = task.draw_batch(np.random.default_rng(0), 32)
    windows = ScreenTask(workspace, recipe, "validation").draw_windows(np.random.default_rng(0), 32)
    expected = Model(get_model_path("edat"))(**recipe.config.compute_screen_inputs(windows))
    np.testing.assert_allclose(batch["scores"], expected, atol=1e-3)
    is_unmodified = (batch["windows"] == windows).all(axis=1)
    np.testing.assert_array_equal(batch["is_stationary"], is_unmodified)
    assert 0 < is_unmodified.sum() < 32

    targets = {name: torch.from_numpy(batch[name]) for name in ("scores", "is_stationary")}
    scores, is_stationary = targets.values()
    assert task.compute_losses(scores + 1 - is_stationary, targets)["drift"] < 1e-9
    assert task.compute_losses(scores + is_stationary, targets)["drift"] > 1e-3


def test_torchrun_with_two_processes_reduces_loss(workspace):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    command = "-m chirpwatch.training fit edat --recipe default-small --device cpu --folder"
    subprocess.run(
        [sys.executable, *launcher.split(), *command.split(), workspace.directory], check=True
    )
    epochs = TrainedModel.load(workspace.directory / "edat.safetensors").training_log["epochs"]
    assert len(epochs) == 4
    assert epochs[-1]["training"] < 0.9 * epochs[0]["training"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["bank", "--recipe=default-small", "--output=absent/bank.npz"],
        ["noise-model", "absent/screen.onnx"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_unwritable_output_is_rejected_before_computing(
    chirpwatch_train, tmp_path, monkeypatch, arguments
):
    monkeypatch.chdir(tmp_path)
    result = chirpwatch_train(*arguments)
    (line,) = result.err.splitlines()
    assert result.status == 1
    assert "cannot write absent/" in line


def test_list_schedule_is_interpolated():
    recipe = Recipe.load("default").models["eanet"].model_copy(update={"schedule": [0, 1, 0.5]})
    rates = [compute_learning_rate(recipe, progress, []) for progress in (0.25, 0.5, 1)]
    assert rates == pytest.approx([1e-3, 2e-3, 1e-3])


def test_plateau_schedule_halves_rate_every_ten_epochs():
    recipe = Recipe.load("eanet-paper").models["eanet-paper"]
    rates = [
        compute_learning_rate(recipe, 0.5, [3, 2, 1] + [1.5] * count) for count in (0, 9, 10, 20)
    ]
    assert rates == [1e-3, 1e-3, 5e-4, 2.5e-4]


@pytest.mark.parametrize(
    ("text", "arguments", "expected_error"),
    [
        ("fit.epoch = 3", ["fit"], "epoch"),
        ("models.edat.shares.round = 1", ["fit"], "no population 'round'"),
        ("models.edat.options.depth = 1", ["fit"], "depth"),
        ("fit.start = 'nothing'", ["fit"], "nothing is neither"),
        ("fit.start = 'eanet'", ["fit"], "network='eanet'"),
        ("fit.restless_share = 0.5", ["fit"], "a start"),
        ("fit.real_noise_share = 0.5", ["fit"], "needs noise.strain"),
        ("noise = { split_shares = [7, 1, 2], test_strain = ['a'] }", ["simulate"], "specify one"),
        ("noise.curves = ['aLIGO']", ["simulate"], "aLIGO"),
        ("seed = 2", ["fit"], "chirpwatch-train simulate"),
        ("", ["fit", "edta"], "no model edta"),
        ("", ["evaluate", "eanet"], "chirpwatch-train fit eanet"),
        ("seed = ", ["fit"], "not TOML"),
    ],
)
def test_invalid_recipe_prints_one_line_error(
    chirpwatch_train, workspace, tmp_path, text, arguments, expected_error
):
    (tmp_path / "recipe.toml").write_text(f"extends = 'default-small'\n{text}")
    (workspace.directory / "edat.checkpoint").unlink(missing_ok=True)
    result = chirpwatch_train(
        *arguments, "--recipe", tmp_path / "recipe.toml", "--folder", workspace.directory
    )
    (line,) = result.err.splitlines()
    assert result.status == 1
    assert expected_error in line
