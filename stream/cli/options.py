"""Options that several commands take, and the settings file that can supply any of them."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from chirpwatch.models.inference.devices import Device, Runtime
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.settings import DEFAULTS, Settings, read_toml


def _load_config(context: typer.Context, path: Path | None) -> None:
    """Make the file's values the defaults. One file may serve all the commands."""
    if path is None:
        return
    values = read_toml(path)
    commands = context.find_root().command.commands.values()  # type: ignore[attr-defined]
    parameters = {parameter.name: parameter for command in commands for parameter in command.params}
    parameters |= {parameter.name: parameter for parameter in context.command.params}
    context.default_map = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in parameters:
            raise InputError(f"{path}: there is no setting named {key!r}")
        if name in context.default_map:
            raise InputError(f"{path}: {key} is set twice")
        # Python would take true for the number 1.
        if isinstance(value, bool) and not getattr(parameters[name], "is_flag", False):
            raise InputError(f"{path}: {key} needs a value, not true or false")
        if isinstance(value, dict):
            value = [f"{detector}={item}" for detector, item in value.items()]
        elif isinstance(value, str) and parameters[name].multiple:
            value = [value]
        context.default_map[name] = value


def parse_detector_assignments(option: str, assignments: list[str] | None) -> dict[str, str]:
    """Return the names by detector from the values of `option`, each of the form H1=NAME."""
    names: dict[str, str] = {}
    for assignment in assignments or []:
        detector, _, name = assignment.partition("=")
        detector = detector.strip().upper()
        if not name:
            raise InputError(f"{option} {assignment}: write it as {option} H1=NAME")
        if names.setdefault(detector, name) != name:
            raise InputError(f"{option} is given twice for {detector}")
    return names


def resolve_input_files(
    files: list[Path] | None, event: str | None
) -> tuple[float | None, list[Path]]:
    """Return the event's GPS time, if one was specified, and the strain files."""
    if files and not event:
        return None, files
    if files or not event:
        raise typer.BadParameter("specify either strain files or --event NAME")
    from chirpwatch.stream.sources.archive.gwosc_download import fetch_event

    return fetch_event(event)


def check_not_input(output: Path | None, inputs: Iterable[Path], option: str = "--output") -> None:
    """Raise InputError if `output`, the value of `option`, is the same file as one of `inputs`."""
    if output and output.exists() and any(map(output.samefile, inputs)):
        raise InputError(f"{output} is one of the inputs; specify another {option}")


Config = Annotated[
    Path | None,
    typer.Option(callback=_load_config, is_eager=True, help="A TOML file of default options."),
]
_FILES = typer.Argument(
    help="Strain files (GWF, HDF5, text, CSV, NumPy), directories or LAL cache files."
)
Files = Annotated[list[Path], _FILES]
FilesUnlessEvent = Annotated[list[Path] | None, _FILES]
Event = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Instead of files, fetch this event's strain from GWOSC."),
]
Channels = Annotated[
    list[str] | None,
    typer.Option(metavar="H1=NAME", help="A detector's strain channel, where there is a choice."),
]
Servers = Annotated[str, typer.Option(metavar="HOST:PORT", help="The Kafka brokers.")]
Topics = Annotated[list[str], typer.Option(metavar="H1=NAME", help="A detector's frame topic.")]
Output = Annotated[
    Path | None, typer.Option(help="A file for the records, one JSON object a line.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
AlertPath = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A directory for IGWN alerts, sky maps and samples."),
]
MAX_FAR_HELP = "Publish at this false-alarm rate (Hz) or less."
MaxFar = Annotated[float, typer.Option(help=MAX_FAR_HELP, show_default="1/hour")]
ScreenThreshold = Annotated[
    float | None,
    typer.Option(help="Filter windows that score above this.", show_default="the model card's"),
]
Screen = Annotated[str, typer.Option(help="edat, edat-paper, or an exported .onnx file.")]
Estimator = Annotated[str, typer.Option(help="eanet, eanet-paper, or an exported .onnx file.")]
DeviceName = Annotated[Device, typer.Option(help="auto selects a GPU if one is usable.")]
RuntimeName = Annotated[Runtime, typer.Option(help="auto selects the device's fastest.")]
BankFile = Annotated[Path, typer.Option(help="A template bank.", show_default="shipped")]
Records = Annotated[Path, typer.Argument(help="The output of `search`, `run` or `demo`.")]


def build_settings(
    max_far: MaxFar = DEFAULTS.max_far,
    screen_threshold: ScreenThreshold = None,
    screen: Screen = DEFAULTS.screen,
    estimator: Estimator = DEFAULTS.estimator,
    bank: BankFile = DEFAULTS.bank,
    device: DeviceName = DEFAULTS.device,
    runtime: RuntimeName = DEFAULTS.runtime,
) -> Settings:
    """Return the settings of a search. The parameters are an option group for `expand_options`."""
    return Settings(**locals())


type Command = Callable[..., None]


def expand_options(name: str, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """Replace a command's keyword-only parameter `name` by the options that `build` declares.

    The command receives `build(**options)` as `name`. An option that the command declares itself
    is not passed to `build`.
    """

    def decorate(command: Command) -> Command:
        parameters = inspect.signature(command).parameters
        group = {
            key: option.replace(kind=option.KEYWORD_ONLY)
            for key, option in inspect.signature(build).parameters.items()
            if key not in parameters
        }

        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            value = build(**{key: arguments.pop(key) for key in group})
            command(**arguments, **{name: value})

        expanded = list(parameters.values())
        index = expanded.index(parameters[name])
        expanded[index : index + 1] = group.values()
        wrapper.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {option.name: option.annotation for option in expanded}
        return wrapper

    return decorate
