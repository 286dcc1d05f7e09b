"""Recipes: TOML files that fix every choice and seed of a training run."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from chirpwatch.kernels.energy_mask import ALPHA
from chirpwatch.models.features.inputs import ModelConfig, Network
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.settings import read_toml
from chirpwatch.training.data.sample_generator import SignalRecipe
from chirpwatch.training.data.waveforms import Population

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"


class _Section(BaseModel, extra="forbid"):
    """A table of a recipe. An unknown key is an error."""


class EccentricRecipe(_Section):
    """Templates from the waveforms of `population`.

    At most `orbits` waveforms are stored, and each is proposed at `trials` masses. `match` is the
    minimal match. Within its chirp mass range, the population, weighted by eccentricity, has the
    fraction `share` of the ranking's prior.
    """

    population: Population
    match: float
    share: float = Field(gt=0, lt=1)
    orbits: PositiveInt
    trials: int = Field(ge=2)


class BankRecipe(_Section):
    """Stochastic placement of `proposals`, in order. `prior` is the ranking's population.

    `match` is the bank's minimal match and `scout_match` that of the coarse bank, for the design
    PSD `curve`. `lightest_mass` is the minimum component mass. Masses are in solar masses.
    """

    lightest_mass: float
    heaviest_total_mass: float
    match: float
    scout_match: float
    curve: str
    proposals: list[Population]
    prior: list[Population]
    eccentric: EccentricRecipe | None = None


class NoiseRecipe(_Section):
    """The noise sources. Paths are relative to `--data`, and all are optional.

    Noise is simulated for `simulated_spectra` PSDs, randomly perturbed if `is_varied`. `curves`
    name LALSimulation's design PSDs, and `spectra` is a directory of PyCBC PSD files. `strain` and
    `test_strain` are files or directories of real noise, of which at most `most_seconds` per
    detector are used. `mergers` is a table whose `gps` column lists the events to remove from them.
    `glitches` is an .npz file with one glitch in each row of `whitened`.

    The times of `excluded_strain` are removed from `strain`. With `split_shares`, the segments of
    `strain` are divided at random into the training, validation and test splits, in these ratios.
    """

    simulated_spectra: PositiveInt
    curves: list[str] = Field(min_length=1)
    is_varied: bool = True
    spectra: Path | Literal[False] = False
    strain: list[Path] = []
    test_strain: list[Path] = []
    mergers: Path | Literal[False] = False
    glitches: Path | Literal[False] = False
    most_seconds: PositiveInt = 40_000
    excluded_strain: list[Path] = Field([], exclude_if=lambda paths: not paths)
    split_shares: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | Literal[False] = Field(
        False, exclude_if=lambda shares: not shares
    )

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        if self.split_shares and self.test_strain:
            raise ValueError("split_shares and test_strain both define the test split: specify one")
        return self


class FitRecipe(_Section):
    """One model's training. An epoch has `examples` samples: new ones, or the same if `is_fixed`.

    `shares` are the populations' weights. With `patience`, training stops after that many epochs
    without a lower validation loss, and the best weights are restored.

    `start` gives the initial weights: a shipped model's name or a trained model's path. The
    fraction `restless_share` of a screen's windows gets non-stationary noise, and the target is the
    score that `start` gives the window without it. `unmasked_twin` names the control model for the
    comparison of attention maps. The `optimizer` "soap" has no weight decay. A list as
    `schedule` has factors of `learning_rate` at equal intervals of the run, which are interpolated.
    """

    network: Network
    options: dict[str, Any] = {}
    alpha: float = Field(default=ALPHA, ge=0, le=1)
    is_masked: bool = True
    shares: dict[str, PositiveFloat]
    real_noise_share: float = Field(default=0, ge=0, le=1)
    start: str | None = None
    restless_share: float = Field(default=0, ge=0, le=1)
    epochs: PositiveInt
    examples: PositiveInt
    validation_examples: int = Field(ge=2)
    is_fixed: bool = False
    batch: int = Field(ge=2)
    learning_rate: PositiveFloat
    schedule: (
        Literal["cosine", "constant", "plateau"]
        | Annotated[list[NonNegativeFloat], Field(min_length=2)]
    ) = "cosine"
    # Checkpoints are keyed by the dump, so a key that is newer than they are omits its default.
    optimizer: Literal["adamw", "soap"] = Field("adamw", exclude_if=lambda name: name == "adamw")
    weight_decay: float = 0.0
    patience: PositiveInt | None = None
    repeats: PositiveInt = 1
    domain: dict[Literal["chirp_mass", "eccentricity", "snr"], tuple[float, float]] = {}
    unmasked_twin: str | None = None
    paper_budget: str | None = None

    @property
    def config(self) -> ModelConfig:
        """The network's architecture and inputs."""
        return ModelConfig(self.network, self.options, self.alpha, self.is_masked)

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.batch > self.examples:
            raise ValueError(f"batch ({self.batch}) is larger than examples ({self.examples})")
        if self.restless_share and not (self.start and self.config.is_glitch_trained_screen):
            raise ValueError("restless_share needs the network edat, and a start")
        if self.optimizer == "soap" and self.weight_decay:
            raise ValueError(f"the optimizer soap needs weight_decay = 0, not {self.weight_decay}")
        if self.config.role == "estimator" and len(self.domain) < 3:
            raise ValueError("an estimator's domain needs chirp_mass, eccentricity and snr")
        return self


class TuneRecipe(_Section):
    """A search of `trials` hyperparameter sets. The first `random_trials` are drawn at random."""

    trials: PositiveInt
    random_trials: PositiveInt
    epochs: PositiveInt
    patience: PositiveInt
    paper_budget: str | None = None


class Recipe(_Section):
    """`test` names the protocol of `evaluate`, and only `evaluate` uses `injections`."""

    seed: int = Field(ge=0)
    test: Literal["stream", "paper"] = "stream"
    test_examples: int = Field(ge=2)
    screen_pass_rate: float = Field(default=0.02, gt=0, lt=1)
    populations: dict[str, Population]
    injections: dict[str, Population] = {}
    signals: SignalRecipe = SignalRecipe()
    noise: NoiseRecipe
    models: dict[str, FitRecipe]
    tune: TuneRecipe | None = None
    bank: BankRecipe | None = None

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for name, model in self.models.items():
            if unknown := model.shares.keys() - self.populations.keys():
                raise ValueError(f"models.{name}.shares: there is no population {min(unknown)!r}")
            if model.real_noise_share and not self.noise.strain:
                raise ValueError(f"models.{name}.real_noise_share needs noise.strain")
        return self

    @property
    def data_settings(self) -> dict[str, Any]:
        """The keys that determine the training samples."""
        return self.model_dump(mode="json", include={"seed", "populations", "signals", "noise"})

    @classmethod
    def load(cls, name: str) -> "Recipe":
        """Return the shipped recipe `name`, or else the recipe at the path `name`.

        Every model starts from the values in the table `fit`.
        """
        values = read_recipe(name)
        defaults, models = values.pop("fit", {}), values.pop("models", {})
        models = {key: _merge_tables(defaults, table) for key, table in models.items()}
        return cls(**values, models=models)


def read_recipe(
    name: str,
    shipped_directory: Path = RECIPE_DIRECTORY,
    directory: Path = Path(),
    descendants: tuple[Path, ...] = (),
) -> dict[str, Any]:
    """Return the values of the recipe `name`, merged over those of the recipe that it `extends`."""
    shipped_names = list_shipped_recipes(shipped_directory)
    path = shipped_directory / f"{name}.toml" if name in shipped_names else directory / name
    path = path.resolve()
    if not path.is_file():
        raise InputError(f"no recipe {name}: specify a file or one of {', '.join(shipped_names)}")
    if path in descendants:
        raise InputError(f"{path} extends itself")
    values = read_toml(path)
    if parent := values.pop("extends", None):
        inherited = read_recipe(parent, shipped_directory, path.parent, (*descendants, path))
        return _merge_tables(inherited, values)
    return values


def list_shipped_recipes(shipped_directory: Path = RECIPE_DIRECTORY) -> list[str]:
    """Return the names of the recipes in `shipped_directory`, sorted."""
    return sorted(path.stem for path in shipped_directory.glob("*.toml"))


def _merge_tables(base: Any, overrides: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {key: _merge_tables(base.get(key), value) for key, value in overrides.items()}
