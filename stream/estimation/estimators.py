"""Masses, spin and eccentricity for mergers at known times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from chirpwatch.kernels.backend import get_device_module, iterate_tiles, to_host
from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.kernels.matched_filter import compute_band_spectrum
from chirpwatch.kernels.whitening import NOISE_VARIANCE
from chirpwatch.models.features.heterodyne import (
    COARSE_LAG_RATE,
    HETERODYNE_DURATION,
    MERGER_TIME,
    HeterodynedStrain,
    Heterodyner,
)
from chirpwatch.models.features.inputs import (
    HETERODYNE_SLICE,
    SECONDS_AFTER_MERGER,
    compute_psd_shapes,
    compute_spectrograms,
)
from chirpwatch.models.inference.model import Model
from chirpwatch.models.posterior import (
    ECCENTRIC_ODDS,
    MAX_NOISE_PROBABILITY,
    Histogram,
    Posterior,
    compute_histograms,
    remove_excess_variance,
)
from chirpwatch.models.prior import (
    MAX_ECCENTRICITY,
    MIN_MEDIAN_MASS_RATIO,
    compute_chirp_mass_fraction,
    compute_max_eccentricity,
)
from chirpwatch.stream.conditioning.strain_buffer import WhitenedStrainBuffer
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.geometry import STEPS_PER_SECOND
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND, to_ticks
from chirpwatch.stream.estimation.event_strain import (
    UNGATED_SAMPLES,
    EventStrain,
    extract_event_strains,
)

_MAX_GLITCH_SNR = 50
"""The SNR of the loudest glitch that the estimator was trained with, beside a merger."""

_UNCONSTRAINED_FRACTION = 0.8
"""An upper limit above this fraction of the prior's end is uninformative: the prior's is 0.9."""

_BATCH_SIZES = 8, 256
"""Events at a time on a CPU and on a GPU."""


@dataclass(frozen=True)
class ParameterEstimate:
    """The intervals are (3,): lower end, median and upper end. An unknown one is None."""

    snr: float
    flags: list[str]
    chirp_mass: np.ndarray | None = None
    eccentricity: np.ndarray | None = None
    log_odds_eccentric: float = math.nan
    log_odds_by_detector: dict[str, float] = field(default_factory=dict)
    mass_ratio: np.ndarray | None = None
    chi_eff: np.ndarray | None = None
    max_eccentricity: float | None = None


def _has_loud_glitch(event: EventStrain, snr: float) -> bool:
    """Whether the strain has far more power than noise and a merger of this SNR would give it."""
    strains = event.strains[:, UNGATED_SAMPLES]
    # The best circular waveform may miss half the power of a very eccentric one.
    expected_power = NOISE_VARIANCE * strains.size + 2 * snr**2
    return bool(np.sum(strains**2) - expected_power > _MAX_GLITCH_SNR**2)


def _get_domain_flag(domain: dict[str, Any], name: str, value: float) -> str:
    """The flag for a value that lies outside the domain, or an empty string."""
    minimum, maximum = domain[name]
    if minimum <= value <= maximum:
        return ""
    return f"{name}_{'below' if value < minimum else 'above'}_domain"


def _select_estimate(
    posterior: Posterior, row: int, snr: float, domain: dict[str, Any]
) -> ParameterEstimate:
    """One `row` of `posterior`, with a flag for each value that the prior's ends limit."""
    chirp_mass, eccentricity = posterior.chirp_mass[row], posterior.eccentricity[row]
    log_odds, prior_fraction = float(posterior.log_odds_eccentric[row]), 1.0
    estimate = ParameterEstimate(snr, [], chirp_mass, eccentricity, log_odds)
    flags = [
        _get_domain_flag(domain, "snr", snr),
        _get_domain_flag(domain, "chirp_mass", chirp_mass[1]),
    ]
    if posterior.mass_ratio is not None and posterior.chi_eff is not None:
        ratio, chi_eff = posterior.mass_ratio[row], posterior.chi_eff[row]
        total_mass = chirp_mass[1] / compute_chirp_mass_fraction(ratio[1])
        maximum = float(compute_max_eccentricity(total_mass, chi_eff[1]))
        estimate = replace(estimate, mass_ratio=ratio, chi_eff=chi_eff, max_eccentricity=maximum)
        prior_fraction = maximum / MAX_ECCENTRICITY
        if ratio[1] < MIN_MEDIAN_MASS_RATIO:
            flags.append("mass_ratio_below_domain")
        if (
            log_odds < math.log(ECCENTRIC_ODDS)
            and eccentricity[2] > _UNCONSTRAINED_FRACTION * maximum
        ):
            flags.append("eccentricity_unconstrained")
    elif flags[1]:
        # A model of the base prior was trained on no eccentric orbit beyond its chirp masses.
        estimate = ParameterEstimate(snr, [], chirp_mass)
    if estimate.eccentricity is not None:
        flags.append(_get_domain_flag(domain, "eccentricity", eccentricity[1] / prior_fraction))
    return replace(estimate, flags=[flag for flag in flags if flag])


def _add_detector_odds(
    estimate: ParameterEstimate, event: EventStrain, log_odds: dict[str, float]
) -> ParameterEstimate:
    """Add each detector's `log_odds`, and flag an eccentricity that a glitch could explain."""
    flags = list(estimate.flags)
    if estimate.log_odds_eccentric >= math.log(ECCENTRIC_ODDS):
        if sum(value > 0 for value in log_odds.values()) < len(SEARCH_DETECTORS):
            flags.append("eccentricity_in_one_detector")
        if event.flags:
            flags.append("eccentricity_in_flagged_data")
    return replace(estimate, flags=flags, log_odds_by_detector=log_odds)


def _get_heterodyne_input(event: EventStrain) -> np.ndarray:
    """The strain from a fixed grid of times, so that the result does not depend on `event.time`."""
    offset = event.start * SAMPLE_RATE // TICKS_PER_SECOND % (SAMPLE_RATE // COARSE_LAG_RATE)
    return event.strains[:, HETERODYNE_SLICE.start - offset : HETERODYNE_SLICE.stop - offset]


class Estimator:
    """An estimate needs `post_merger_steps` of data after its trigger's final step."""

    def __init__(self, model: Model) -> None:
        self.model, self._xp = model, get_device_module(model.device)
        self._uses_spectrograms = model.config.uses_spectrograms
        seconds = (
            SECONDS_AFTER_MERGER if self._uses_spectrograms else HETERODYNE_DURATION - MERGER_TIME
        )
        self.post_merger_steps = math.ceil(seconds * STEPS_PER_SECOND)

    @cached_property
    def _heterodyner(self) -> Heterodyner:
        return Heterodyner(self._xp)

    def estimate_parameters(self, events: Sequence[EventStrain]) -> list[ParameterEstimate]:
        """Return an estimate for each of `events`, which have H1, L1 or both."""
        events = [event.select_detectors(SEARCH_DETECTORS) for event in events]
        estimates = self._estimate_events(events)
        # Each detector alone shows whether a glitch in one could explain the odds.
        keys = [
            (index, detector)
            for index, event in enumerate(events)
            for detector in event.detectors
            if len(event.detectors) > 1 and not math.isnan(estimates[index].log_odds_eccentric)
        ]
        singles = [events[index].select_detectors([detector]) for index, detector in keys]
        single_estimates = dict(zip(keys, self._estimate_events(singles), strict=True))
        return [
            _add_detector_odds(
                estimate,
                event,
                {
                    name: single_estimates.get((index, name), estimate).log_odds_eccentric
                    for name in event.detectors
                },
            )
            for index, (event, estimate) in enumerate(zip(events, estimates, strict=True))
        ]

    def _estimate_events(self, events: list[EventStrain]) -> list[ParameterEstimate]:
        estimates: dict[int, ParameterEstimate] = {}
        for detector_count in {len(event.detectors) for event in events}:
            indices = [
                i for i, event in enumerate(events) if len(event.detectors) == detector_count
            ]
            for tile in iterate_tiles(self._xp, len(indices), *_BATCH_SIZES):
                batch = self._estimate_batch([events[index] for index in indices[tile]])
                estimates.update(zip(indices[tile], batch, strict=True))
        return [estimates[index] for index in range(len(events))]

    def locate_merger(self, buffer: WhitenedStrainBuffer, time: int) -> int:
        """Return the tick of the loudest merger within 0.2 s of `time`: catalogs round to 0.1 s."""
        # On this grid the heterodyner's lags count from the times themselves.
        period = TICKS_PER_SECOND // COARSE_LAG_RATE
        times = [
            (time + to_ticks(offset)) // period * period for offset in np.linspace(-0.16, 0.16, 5)
        ]
        events = extract_event_strains(buffer, times, self.post_merger_steps)
        trials = [(self._heterodyne([event]), event.time) for event in events if event.detectors]
        best, time = max(trials, key=lambda trial: trial[0].snrs[0])
        return time + round(float(best.lags[0]) * TICKS_PER_SECOND)

    def compute_histograms(self, event: EventStrain) -> dict[str, Histogram]:
        """Return the posteriors behind an estimate's intervals, by field. A regression has none."""
        if self._uses_spectrograms:
            return {}
        heterodyned = self._compute_inputs([event.select_detectors(SEARCH_DETECTORS)])
        return compute_histograms(self._compute_logits(heterodyned)[0], heterodyned.chirp_masses[0])

    def _estimate_batch(self, events: list[EventStrain]) -> list[ParameterEstimate]:
        heterodyned = self._compute_inputs(events)
        posterior, estimates = self._compute_posterior(events, heterodyned), []
        for row, event in enumerate(events):
            snr = float(heterodyned.snrs[row])
            rejection_flag = self._find_rejection_flag(event, heterodyned, posterior, row)
            if posterior is None or rejection_flag:
                estimate = ParameterEstimate(snr, [rejection_flag])
            elif self._uses_spectrograms:
                estimate = ParameterEstimate(
                    snr, [], posterior.chirp_mass[row], posterior.eccentricity[row]
                )
            else:
                estimate = _select_estimate(posterior, row, snr, self.model.card["domain"])
            is_raised = {
                "incomplete_data": event.is_incomplete,
                "assumes_no_spin": self._uses_spectrograms,
            }
            flags = estimate.flags + [flag for flag in is_raised if is_raised[flag]] + event.flags
            estimates.append(replace(estimate, flags=flags))
        return estimates

    def _compute_inputs(self, events: list[EventStrain]) -> HeterodynedStrain:
        """A signal above the domain's SNR is scaled down to it, which only widens its posterior."""
        heterodyned, max_snr = self._heterodyne(events), self.model.card["domain"]["snr"][1]
        if not (heterodyned.snrs > max_snr).any():
            return heterodyned
        scales = max_snr / np.fmax(heterodyned.snrs, max_snr)
        pairs = zip(events, scales, strict=True)
        scaled = [replace(event, strains=event.strains * scale) for event, scale in pairs]
        return replace(self._heterodyne(scaled), snrs=heterodyned.snrs)

    def _heterodyne(self, events: list[EventStrain]) -> HeterodynedStrain:
        """The network's inputs stay on the device, and the rest comes to the host."""
        xp = self._xp
        strains = xp.asarray(np.array([_get_heterodyne_input(event) for event in events]))
        responses = xp.asarray(np.array([event.responses for event in events]))
        heterodyned = self._heterodyner(compute_band_spectrum(strains), responses)
        best = to_host(xp.stack([heterodyned.chirp_masses, heterodyned.snrs, heterodyned.lags]))
        return HeterodynedStrain(heterodyned.series, heterodyned.context, *best)

    def _compute_logits(self, heterodyned: HeterodynedStrain) -> np.ndarray:
        excess_deviation = self.model.card["metrics"]["eccentricity_blur"]
        return remove_excess_variance(self.model(**heterodyned.inputs), excess_deviation)

    def _compute_posterior(
        self, events: list[EventStrain], heterodyned: HeterodynedStrain
    ) -> Posterior | None:
        if not self._uses_spectrograms:
            return Posterior.from_logits(
                self._compute_logits(heterodyned), heterodyned.chirp_masses
            )
        if len(events[0].detectors) < len(SEARCH_DETECTORS):
            return None
        strains = self._xp.asarray(np.array([event.strains for event in events]))
        points = self.model(spectrograms=compute_spectrograms(strains))
        errors = self.model.card["metrics"]["error_quantiles"]
        return Posterior.from_points(points, heterodyned.snrs, errors)

    def _find_rejection_flag(
        self,
        event: EventStrain,
        heterodyned: HeterodynedStrain,
        posterior: Posterior | None,
        row: int,
    ) -> str:
        """Why the network's values for one `row` cannot be trusted, or an empty string."""
        if posterior is None:
            return "needs_two_detectors"
        domain, snr = self.model.card["domain"], heterodyned.snrs[row]
        if "spectrum" in domain:
            shapes = compute_psd_shapes(event.responses)
            if (shapes != shapes.clip(*domain["spectrum"])).any():
                return "spectrum_outside_domain"
        flag = _get_domain_flag(domain, "snr", snr)
        if flag and (self._uses_spectrograms or not snr >= domain["snr"][0]):
            return flag
        # The masses of something that is not a merger mean nothing, in the domain or out of it.
        if posterior.noise_probability[row] > MAX_NOISE_PROBABILITY or _has_loud_glitch(event, snr):
            return "poor_fit"
        if not self._uses_spectrograms:
            return ""
        # A regression never leaves its training range, so it cannot tell when the source does.
        flag = _get_domain_flag(domain, "chirp_mass", heterodyned.chirp_masses[row])
        return flag or _get_domain_flag(domain, "eccentricity", posterior.eccentricity[row, 1])
