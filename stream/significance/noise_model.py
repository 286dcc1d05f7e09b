"""The reference noise model: how often noise reaches a statistic, beyond what a run can count.

It is a JSON file beside the screen's weights. `chirpwatch-train noise-model` writes it.
"""

import logging
import math
from itertools import pairwise
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from chirpwatch.stream.core.errors import InputError

logger = logging.getLogger(__name__)

TAIL_EXPONENT = 4
"""Beyond the measured statistics the rate falls as this power. `edat`'s noise falls far faster."""

MIN_SINGLE_RATE = 1 / (100 * 86400)
MIN_COINCIDENT_RATE = 1 / (100 * 365.25 * 86400)
"""Hz. No extrapolation goes lower."""


class RateCurve(BaseModel):
    """The `rates` (Hz) at which noise reaches each of the ascending `statistics`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    statistics: tuple[PositiveFloat, ...] = Field(min_length=1)
    rates: tuple[PositiveFloat, ...]

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        points = zip(self.statistics, self.rates, strict=True)
        if any(low[0] >= high[0] or low[1] < high[1] for low, high in pairwise(points)):
            raise ValueError("statistics must ascend, and rates must not")
        return self

    def compute_rate(self, statistic: float) -> float:
        """Return the rate in Hz at which noise reaches `statistic`."""
        if statistic > self.statistics[-1]:
            return self.rates[-1] * (self.statistics[-1] / statistic) ** TAIL_EXPONENT
        return math.exp(np.interp(statistic, self.statistics, np.log(self.rates)))


class NoiseModel(BaseModel):
    """The rates of one detector's triggers and of coincidences, for the engine of `ranking`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    ranking: str
    detector_seconds: float
    """The noise that it was fitted to, summed over the detectors."""
    single: RateCurve
    coincident: RateCurve


def get_noise_model_path(screen_path: Path) -> Path:
    """Return the path of the noise model that belongs to the screen at `screen_path`."""
    return screen_path.with_suffix(".noise.json")


def load_noise_model(screen_path: Path, ranking_fingerprint: str) -> NoiseModel | None:
    """Return the model beside the screen at `screen_path`, or None if it has no valid one."""
    path, model = get_noise_model_path(screen_path), None
    if path.exists():
        try:
            model = NoiseModel.model_validate_json(path.read_bytes())
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise InputError(f"{path} is not a valid noise model: {reason}") from error
    if model:
        differences = set(model.ranking.split(", ")) - set(ranking_fingerprint.split(", "))
        names = sorted(difference.rpartition(" ")[0] for difference in differences)
        # The statistic is a normalized likelihood ratio, which these two change little.
        if set(names) <= {"bank", "screen threshold"}:
            if names:
                logger.info(
                    "The reference noise model was fitted with another %s, so extrapolated"
                    " false-alarm rates are approximate",
                    " and ".join(names),
                )
            return model
    logger.warning(
        "%s is missing or fitted to another ranking, so false-alarm rates are only counted, and a"
        " short or one-detector search may publish nothing; run `chirpwatch-train noise-model`",
        path,
    )
    return None
