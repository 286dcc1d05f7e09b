"""A campaign's TOML file: which data to generate, and which pipelines to run on it."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, model_validator

from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.settings import DEFAULTS, Settings
from chirpwatch.stream.simulation.noise import O3_DESIGN_PSD
from chirpwatch.training.recipe import read_recipe

CAMPAIGN_DIRECTORY = Path(__file__).parents[1] / "campaigns"

INJECTION_SPACING_SECONDS = 16
"""Injections that are much closer would bias the PSD estimate."""

PipelineName = Literal["chirpwatch", "unscreened", "pycbc"]
SignalKind = Literal["challenge", "eccentric", "circular"]


class Run(BaseModel, extra="forbid", frozen=True):
    """One data set of a campaign. The field names are the keys of a table `[runs.NAME]`.

    hours: the duration of the data.
    stretch_seconds: the duration of each segment. The search restarts for each segment.
    rivals: the hours of the data that each slower pipeline also analyzes. "pycbc" is the baseline,
        and "unscreened" is Chirpwatch with every window matched-filtered.
    is_live: start each segment with no background, and assign each FAR from the background so far.
    curve: the LALSimulation design PSD of the Gaussian noise.
    spectra: a directory of PSD files. Each segment draws from these in place of `curve`.
    drift: the largest relative change of the Gaussian noise's amplitude.
    strain: files or directories of real noise, which replace the Gaussian noise.
    excluded_strain: files or directories whose GPS times are removed from `strain`, such as those
        of the training noise.
    mergers: a table of the real events, in a column `gps`, that are removed from `strain`.
    shifts: L1's time shifts in seconds. `strain` is analyzed once for each.
    repeats: the number of times that `strain` is analyzed, each with new injections at new times.
    low_pass_frequency: injections and glitches get no power above this frequency in Hz. Set it if
        `strain` was low-passed, because whitening would amplify them in its stopband.
    glitches: a file of whitened glitches, which are added at `glitches_per_minute` in each
        detector. Only the half that is held out from training is used, or the other half with
        `uses_training_glitches`.
    signals: the population to inject.
    injections: a PyCBC HDF5 or LIGO_LW file to inject instead, at its own times and distances.
    mass_power: binaries are drawn in proportion to this power of the chirp mass, and reweighted.
    background: the noise run whose background gives the injections' FARs.
    reference: a run to compare with, which must inject the same binaries.
    """

    hours: PositiveFloat
    stretch_seconds: int = Field(default=1024, ge=128, le=8192)
    detectors: tuple[Literal["H1", "L1"], ...] = Field(default=("H1", "L1"), min_length=1)
    rivals: dict[Literal["unscreened", "pycbc"], PositiveFloat] = {}
    is_live: bool = False
    curve: str = O3_DESIGN_PSD
    spectra: Path | Literal[False] = False
    drift: float = Field(default=0, ge=0, lt=1)
    strain: tuple[Path, ...] = ()
    excluded_strain: tuple[Path, ...] = Field(default=(), exclude_if=lambda value: not value)
    mergers: Path | Literal[False] = False
    shifts: tuple[int, ...] = Field(default=(0,), min_length=1)
    repeats: int = Field(
        default=1, ge=1, le=INJECTION_SPACING_SECONDS, exclude_if=lambda value: value == 1
    )
    low_pass_frequency: float | None = Field(
        default=None, ge=100, exclude_if=lambda value: not value
    )
    glitches: Path | Literal[False] = False
    glitches_per_minute: NonNegativeFloat = 0
    uses_training_glitches: bool = Field(default=False, exclude_if=lambda value: not value)
    signals: SignalKind | None = None
    injections: Path | Literal[False] = Field(default=False, exclude_if=lambda value: not value)
    mass_power: float = 1.5
    background: str | None = None
    reference: str | None = None

    @property
    def pipeline_hours(self) -> dict[PipelineName, float]:
        """The hours of data that each pipeline analyzes."""
        baselines = [(name, min(hours, self.hours)) for name, hours in self.rivals.items()]
        return dict([("chirpwatch", self.hours), *baselines])

    @property
    def has_injections(self) -> bool:
        """Whether signals are added to the noise, from a population or from a file."""
        return bool(self.signals or self.injections)

    @property
    def detector_combination(self) -> str:
        """The key of this run's background in a BackgroundSet, such as "H1L1"."""
        return "".join(sorted(self.detectors))

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.glitches_per_minute and not self.glitches:
            raise ValueError("glitches_per_minute needs the file glitches")
        if self.has_injections and (self.is_live or not self.background):
            raise ValueError("signals and injections need a background, and cannot be live")
        if self.injections and (self.signals or self.reference or self.shifts != (0,)):
            raise ValueError("injections cannot be combined with signals, reference or shifts")
        if self.repeats > 1 and not (self.signals and self.strain):
            raise ValueError(f"repeats = {self.repeats} needs signals and strain")
        if self.excluded_strain and not self.strain:
            raise ValueError("excluded_strain needs strain")
        if self.rivals and (self.is_live or self.detectors != SEARCH_DETECTORS):
            raise ValueError("rivals need both detectors, and cannot be live")
        return self


class Campaign(BaseModel, extra="forbid"):
    """Named runs that share a random `seed` and the search's `settings`."""

    seed: int = Field(ge=0)
    settings: Settings = DEFAULTS
    runs: dict[str, Run]

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for name, run in self.runs.items():
            if run.background:
                noise_run = self.runs.get(run.background)
                if noise_run is None or noise_run.has_injections or noise_run.is_live:
                    raise ValueError(f"runs.{name}.background must name a run of plain noise")
                if noise_run.detector_combination != run.detector_combination:
                    raise ValueError(f"runs.{name}.background must have the same detectors")
                if missing := run.rivals.keys() - noise_run.rivals.keys():
                    raise ValueError(f"runs.{run.background}.rivals lacks {min(missing)}")
            if run.reference:
                other = self.runs.get(run.reference)
                if not other or not other.signals or _get_draw_key(other) != _get_draw_key(run):
                    raise ValueError(f"runs.{name}.reference must inject the same binaries")
        return self

    @classmethod
    def load(cls, name: str) -> "Campaign":
        """Return a shipped campaign by its name, or any other by its path.

        The table `run` holds the defaults of every run.
        """
        values = read_recipe(name, CAMPAIGN_DIRECTORY)
        defaults, runs = values.pop("run", {}), values.pop("runs", {})
        return cls(**values, runs={run_name: defaults | run for run_name, run in runs.items()})


def _get_draw_key(run: Run) -> tuple[object, ...]:
    """Return the values that determine which binaries are drawn, and their merger times."""
    noise = run.stretch_seconds, run.curve, run.spectra, run.strain, run.mergers, run.shifts
    selection = run.excluded_strain, run.low_pass_frequency
    return run.signals == "challenge", run.mass_power, run.detectors, *noise, *selection
