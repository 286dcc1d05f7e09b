"""The `chirpwatch-train` command. Heavy libraries are imported by the step that needs them."""

import json
import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from chirpwatch.kernels.storage import open_atomic
from chirpwatch.models.inference.devices import Device
from chirpwatch.stream.cli.console import create_app, make_progress_bar, run_app
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.offline.executor import TaskExecutor, open_executor
from chirpwatch.stream.outputs.record_file import check_writable

if TYPE_CHECKING:
    from chirpwatch.training.workspace import Workspace

logger = logging.getLogger(__name__)
app = create_app("Train the models.")


RecipeOption = Annotated[str, typer.Option(help="A shipped recipe's name, or a TOML file.")]
DirectoryOption = Annotated[
    Path | None,
    typer.Option(
        "--folder", help="For the prepared arrays and the results.", show_default="runs/RECIPE"
    ),
]
ModelsArgument = Annotated[list[str] | None, typer.Argument(show_default="all of the recipe's")]


def _open_workspace(
    recipe: str, directory: Path | None, device: Device | None = None
) -> "Workspace":
    from chirpwatch.training.recipe import Recipe
    from chirpwatch.training.workspace import Workspace

    directory = directory or Path("runs", Path(recipe).stem)
    return Workspace(directory, Recipe.load(recipe), _resolve_device(device) if device else "cpu")


def _resolve_device(device: Device) -> str:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: torch finds no CUDA GPU")
    # Tensor cores are precise enough to pick the reference waveform, and several times faster.
    os.environ.setdefault("CUPY_TF32", "1")
    return "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"


def _select_models(workspace: "Workspace", names: list[str] | None) -> list[str]:
    model_names = list(workspace.recipe.models)
    if unknown := set(names or []).difference(model_names):
        raise InputError(f"the recipe has no model {min(unknown)}; it has {', '.join(model_names)}")
    return names or model_names


def _show_progress(description: str, progress: Iterable[float]) -> None:
    with make_progress_bar() as bar:
        task = bar.add_task(description, total=1)
        for fraction in progress:
            bar.update(task, completed=fraction)


@app.command()
def simulate(
    recipe: RecipeOption = "default",
    directory: DirectoryOption = None,
    data: Annotated[Path, typer.Option(help="The base of the recipe's paths.")] = Path(),
    jobs: Annotated[int, typer.Option(min=1, help="Processes that generate waveforms.")] = 1,
) -> None:
    """Prepare waveforms, PSDs, real noise and glitches. It resumes after an interruption."""
    from chirpwatch.training import preparation

    workspace = _open_workspace(recipe, directory)
    shard_count = sum(len(workspace.list_shards(name)) for name in workspace.populations)
    with make_progress_bar() as bar:
        noise = bar.add_task("Noise", total=None)
        preparation.write_noise(workspace, data)
        bar.remove_task(noise)
        shards = preparation.write_waveforms(workspace, jobs)
        list(bar.track(shards, shard_count, description="Waveforms"))
    logger.info("Prepared %s", workspace.directory)


@app.command()
def fit(
    models: ModelsArgument = None,
    recipe: RecipeOption = "default",
    directory: DirectoryOption = None,
    device: Device = "auto",
) -> None:
    """Train models on the prepared arrays. It resumes if interrupted, and supports torchrun."""
    from chirpwatch.training.optimization.distributed import join_process_group
    from chirpwatch.training.optimization.trainer import Trainer

    workspace = _open_workspace(recipe, directory, device)
    with join_process_group(workspace.device) as process_group:
        for name in _select_models(workspace, models):
            model = workspace.recipe.models[name]
            for repeat in range(model.repeats):
                trainer = Trainer(workspace, name, model, repeat, process_group)
                _show_progress(f"Training {name}", trainer.run())
                losses = trainer.validation_losses
                message = "%s: %d epochs, lowest validation loss %.4g"
                logger.info(message, name, len(losses), min(losses))


@app.command()
def tune(
    model: Annotated[str, typer.Argument()] = "edat-paper",
    recipe: RecipeOption = "edat-paper",
    directory: DirectoryOption = None,
    device: Device = "auto",
) -> None:
    """Search the EDAT paper's hyperparameters, and print the trials. It resumes if interrupted."""
    from chirpwatch.training.optimization.hyperparameter_search import HyperparameterSearch
    from chirpwatch.training.workspace import write_json

    workspace = _open_workspace(recipe, directory, device)
    if workspace.recipe.tune is None:
        raise InputError(f"the recipe {recipe} has no table [tune]")
    _select_models(workspace, [model])
    search = HyperparameterSearch(workspace, model, workspace.recipe.tune)
    _show_progress(f"Tuning {model}", search.run())
    summary = search.summarize()
    write_json(workspace.directory / f"{model}.tune.json", summary)
    print(json.dumps(summary, indent=1))


def _run_campaign(
    name: str, runs: list[str], directory: Path, data: Path, executor: TaskExecutor
) -> None:
    from chirpwatch.training.campaign.evaluate import evaluate_campaign, list_required_runs
    from chirpwatch.training.campaign.recipe import Campaign
    from chirpwatch.training.campaign.result_cache import ResultCache

    result_cache = ResultCache(Campaign.load(name), directory, data.absolute())
    runs = list_required_runs(result_cache.campaign, runs)
    for run in runs:
        # Detect missing files before the analysis starts.
        result_cache.get_segment_generator(run)
    for run in runs:
        _show_progress(f"Analyzing {run}", result_cache.compute_missing_results(run, executor))
    print(json.dumps(evaluate_campaign(result_cache, runs), indent=1))


@app.command()
def evaluate(
    models: ModelsArgument = None,
    recipe: RecipeOption = "default",
    directory: DirectoryOption = None,
    device: Device = "auto",
    campaign: Annotated[
        str | None,
        typer.Option(help="Run this injection campaign, by name or path. Arguments name its runs."),
    ] = None,
    data: Annotated[Path, typer.Option(help="The base of the campaign's paths.")] = Path(),
    jobs: Annotated[int, typer.Option(min=1, help="Local processes for the campaign.")] = 1,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask cluster for the campaign.")
    ] = None,
) -> None:
    """Test the recipe's models, or exported ones by name or path. Plots go into --folder."""
    if campaign:
        directory = directory or Path("runs", f"campaign-{Path(campaign).stem}")
        with open_executor(jobs, scheduler) as executor:
            _run_campaign(campaign, models or [], directory, data, executor)
        return
    from chirpwatch.training.evaluation.runner import evaluate_model

    workspace = _open_workspace(recipe, directory, device)
    with make_progress_bar() as bar:
        names = bar.track(models or list(workspace.recipe.models), description="Evaluating")
        print(json.dumps({name: evaluate_model(workspace, name) for name in names}, indent=1))


@app.command()
def export(
    model: str,
    output: Annotated[Path, typer.Option(help="A directory for the model's files.")],
    recipe: RecipeOption = "default",
    directory: DirectoryOption = None,
) -> None:
    """Write an evaluated model as ONNX, with its weights and its card."""
    from chirpwatch.training.export import export_model

    workspace = _open_workspace(recipe, directory)
    path = export_model(workspace, _select_models(workspace, [model])[0], output)
    logger.info("Use it with --%s %s", role := workspace.recipe.models[model].config.role, path)
    if role == "screen":
        logger.info("First fit its reference noise: chirpwatch-train noise-model %s", path)


@app.command("noise-model")
def write_noise_model(
    screen: Annotated[str, typer.Argument(help="A shipped screen's name, or an exported one.")],
    campaign: Annotated[
        str, typer.Option(help="A campaign, by name or path, whose runs of plain noise are used.")
    ] = "noise-model",
    directory: Annotated[
        Path, typer.Option("--folder", help="For the results of the searches.")
    ] = Path("runs/noise-model"),
    data: Annotated[Path, typer.Option(help="The base of the campaign's paths.")] = Path(),
    jobs: Annotated[int, typer.Option(min=1, help="Local processes.")] = 1,
) -> None:
    """Fit a screen's reference noise model, and write it beside its weights."""
    from chirpwatch.models.inference.model import get_model_path
    from chirpwatch.stream.significance.noise_model import get_noise_model_path
    from chirpwatch.training.campaign.noise_model import fit_noise_model
    from chirpwatch.training.campaign.recipe import Campaign
    from chirpwatch.training.campaign.result_cache import ResultCache

    if (path := get_noise_model_path(get_model_path(screen))).exists():
        raise InputError(f"{path} exists: remove it first")
    check_writable(path, overwrite=False)
    recipe = Campaign.load(campaign)
    recipe.settings = recipe.settings.model_copy(update={"screen": screen})
    result_cache = ResultCache(recipe, directory, data.absolute())
    names = [name for name, run in recipe.runs.items() if not (run.has_injections or run.is_live)]
    with open_executor(jobs, None) as executor:
        for name in names:
            progress = result_cache.compute_missing_results(name, executor)
            _show_progress(f"Analyzing {name}", progress)
    noise_model = fit_noise_model(result_cache, names)
    with open_atomic(path) as file:
        file.write(noise_model.model_dump_json(indent=1).encode() + b"\n")
    logger.info("Wrote %s", path)


@app.command()
def bank(
    output: Annotated[Path, typer.Option(help="A file for `chirpwatch search --bank`.")],
    recipe: RecipeOption = "default",
) -> None:
    """Generate a template bank by stochastic placement."""
    from chirpwatch.training.bank.builder import build_bank
    from chirpwatch.training.recipe import Recipe

    recipe_values = Recipe.load(recipe)
    if recipe_values.bank is None:
        raise InputError(f"the recipe {recipe} has no table [bank]")
    if output.suffix != ".npz" or output.exists():
        raise InputError(f"--output {output}: specify a new file that ends in .npz")
    check_writable(output, overwrite=False)
    build_bank(recipe_values.bank, recipe_values.seed, logger.info).save(output)


def main() -> None:
    """Run the `chirpwatch-train` command."""
    try:
        run_app(app)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error.name} is missing; docs/training.md lists the extras to install")
