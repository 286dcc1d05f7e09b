"""The probability that a candidate is astrophysical. See docs/p-astro.md.

It is the rate density of signals at the candidate's statistic, over that of signals and noise
(Farr et al. 2015, arXiv:1302.5341), at a fixed merger rate.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat
from scipy.special import expit

from chirpwatch.stream.core.geometry import TIME_SLIDE_COUNT
from chirpwatch.stream.core.tables import LOUD_STATISTIC, Candidate
from chirpwatch.stream.significance.background import SIGNAL_REMOVAL_TICKS, Background
from chirpwatch.stream.significance.far import FarEstimator
from chirpwatch.stream.significance.noise_model import TAIL_EXPONENT, RateCurve

SIGNAL_MODEL_PATH = Path(__file__).parents[1] / "data" / "signal-model.json"

REFERENCE_RANGE_MPC = 120.0
"""A typical BNS range in O3. It also stands for a range that is unknown."""

SIGNAL_EXPONENT = 2.5
"""The density of signals falls as SNR^-4, and the statistic is SNR^2 / 2 less an offset."""

UNCONFIRMED_LIKELIHOOD_RATIO = 0.01
"""While both detectors are analyzed, 1 signal in 340 is selected in one alone, and 1 noise trigger
in 4. The others are selected as coincidences."""

_SECONDARY_OFFSET, _SECONDARY_SLOPE = 3.0, 0.65
"""The secondary detector's log likelihood ratio, as a line in what it adds to the statistic. It
was chosen on the signal model's injections against time slides."""

_REFERENCE_FRACTION = 0.5
"""The noise model's rates are twice those measured. A probability needs no such margin."""

_PRIOR_LIVETIME_SECONDS = 600
"""The reference weighs as so much of the run, since a short run's slides share a few triggers."""

_MIN_ANCHOR_COUNT = 5
"""Beyond the background event of this rank, noise follows the shape of the reference."""

_SLOPE_HALF_WIDTH = 2.0
_TAIL_POINT_COUNT = 5


def compute_range_ratio(bns_ranges: Sequence[float]) -> float:
    """Return the root mean square of `bns_ranges` over REFERENCE_RANGE_MPC. 0 means unknown."""
    ratios = [bns_range / REFERENCE_RANGE_MPC or 1.0 for bns_range in bns_ranges]
    return math.hypot(*ratios) / math.sqrt(len(ratios))


class SignalDensity(BaseModel):
    """Signals per second and unit statistic: amplitude (statistic + offset)^-SIGNAL_EXPONENT."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    amplitude: PositiveFloat
    offset: float


class SignalModel(BaseModel):
    """The densities of signals in one detector and in two, each at REFERENCE_RANGE_MPC.

    They scale as `compute_range_ratio` to the power `range_exponent`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    range_exponent: PositiveFloat
    single: SignalDensity
    coincident: SignalDensity

    def compute_density(self, statistic: float, bns_ranges: Sequence[float]) -> float:
        """Return signals per second and unit statistic, for one or two `bns_ranges` in Mpc."""
        density = self.coincident if len(bns_ranges) > 1 else self.single
        volume = compute_range_ratio(bns_ranges) ** self.range_exponent
        shape = (max(statistic, LOUD_STATISTIC) + density.offset) ** -SIGNAL_EXPONENT
        return density.amplitude * volume * shape


@cache
def load_signal_model() -> SignalModel:
    """Return the shipped model, which `python -m chirpwatch.training.signal_model` writes."""
    return SignalModel.model_validate_json(SIGNAL_MODEL_PATH.read_bytes())


def compute_p_astro(estimator: FarEstimator, candidate: Candidate) -> float:
    """Return the probability that `candidate` is a merger, from the backgrounds as they are."""
    log_odds = _compute_log_odds(estimator, candidate, candidate.peaks, candidate.statistic)
    if len(candidate.peaks) > 1:
        # Time slides cannot show a kind of glitch that has not occurred before. So the odds are at
        # most the primary detector's alone, times the likelihood ratio that the other one adds.
        # A candidate does not name its primary, which is usually the louder detector.
        primary = max(candidate.peaks, key=lambda detector: abs(candidate.peaks[detector].snr))
        alone = _compute_log_odds(estimator, candidate, [primary], candidate.primary_statistic)
        increase = candidate.statistic - candidate.primary_statistic
        log_odds = min(log_odds, alone + _SECONDARY_OFFSET + _SECONDARY_SLOPE * increase)
    elif candidate.is_other_analyzed:
        log_odds += math.log(UNCONFIRMED_LIKELIHOOD_RATIO)
    return float(expit(log_odds))


def _compute_log_odds(
    estimator: FarEstimator, candidate: Candidate, detectors: Iterable[str], statistic: float
) -> float:
    """Return the log of the signal density over the noise density, in `detectors` alone."""
    names = sorted(detectors)
    background, reference = estimator.backgrounds["".join(names)], None
    if model := estimator.noise_model:
        reference = model.coincident if len(names) > 1 else model.single
    elif not background.seconds:
        return -math.inf
    scale = _REFERENCE_FRACTION * max(map(estimator.compute_scale, names))
    noise = _NoiseRates(background, candidate.time, reference, scale, len(names) > 1)
    bns_ranges = [candidate.peaks[name].bns_range for name in names]
    signal_density = load_signal_model().compute_density(statistic, bns_ranges)
    return math.log(signal_density / noise.compute_density(statistic))


class _NoiseRates:
    """The rates of a `background` without the events of the candidate at the tick `time`.

    `scale` times `reference` is the prior mean of a rate. Without a `reference` there is no prior.
    """

    def __init__(
        self,
        background: Background,
        time: int,
        reference: RateCurve | None,
        scale: float,
        is_coincident: bool,
    ) -> None:
        self._background, self._reference, self._scale = background, reference, scale
        self._time = time
        self._prior_seconds = _PRIOR_LIVETIME_SECONDS * (TIME_SLIDE_COUNT if is_coincident else 1)
        self._tail_exponent: float = TAIL_EXPONENT
        if reference and is_coincident and len(reference.rates) >= _TAIL_POINT_COUNT:
            ends = np.log([reference.statistics, reference.rates])[:, [-_TAIL_POINT_COUNT, -1]]
            run, rise = np.diff(ends).ravel()
            self._tail_exponent = max(-rise / run, TAIL_EXPONENT)

    def compute_density(self, statistic: float) -> float:
        """Return noise events per second and unit statistic."""
        statistic = max(statistic, 1 + _SLOPE_HALF_WIDTH)
        points = statistic - _SLOPE_HALF_WIDTH, statistic, statistic + _SLOPE_HALF_WIDTH
        anchor = self._find_anchor(points[-1])
        below, rate, above = (self._compute_rate(point, min(point, anchor)) for point in points)
        # A gap between a few loud events does not mean that noise avoids that statistic.
        slope = max(math.log(below / above) / (2 * _SLOPE_HALF_WIDTH), TAIL_EXPONENT / statistic)
        return slope * rate

    def _find_anchor(self, statistic: float) -> float:
        """Return the highest statistic, up to `statistic`, at which events can be counted."""
        background = self._background
        if background.count_louder(statistic, self._time) >= _MIN_ANCHOR_COUNT:
            return statistic
        is_other = np.abs(background.times[:, 0] - self._time) >= SIGNAL_REMOVAL_TICKS
        others = background.statistics[is_other]
        if not (rank := min(len(others), _MIN_ANCHOR_COUNT)):
            return statistic
        return max(float(np.partition(others, -rank)[-rank]), 1)

    def _compute_rate(self, statistic: float, anchor: float) -> float:
        """Return the rate in Hz above `statistic`, from the posterior mean at `anchor`."""
        count = self._background.count_louder(anchor, self._time) + 1.0
        seconds = self._background.seconds
        if self._reference:
            prior_rate = self._scale * self._compute_shape(anchor)
            count += prior_rate * self._prior_seconds
            seconds += 1 / prior_rate + self._prior_seconds
        return count / seconds * self._compute_shape(statistic) / self._compute_shape(anchor)

    def _compute_shape(self, statistic: float) -> float:
        """Return the reference's rate above `statistic`, or else an unnormalized power law."""
        if not self._reference:
            return statistic**-self._tail_exponent
        measured = min(statistic, self._reference.statistics[-1])
        tail_factor = (measured / statistic) ** self._tail_exponent
        return self._reference.compute_rate(measured) * tail_factor
