"""From selected candidates and parameter estimates to records."""

import cmath
import math
from collections.abc import Sequence

import numpy as np

from chirpwatch.kernels.chisq import compute_newsnr
from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.models.prior import evolve_eccentricity
from chirpwatch.stream.alerts.cosmology import compute_source_chirp_mass
from chirpwatch.stream.alerts.sky_map import SkyMap
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.geometry import TICKS_PER_STEP
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND, format_utc, to_seconds
from chirpwatch.stream.core.tables import Candidate, DetectorTrigger
from chirpwatch.stream.estimation.estimators import Estimator, ParameterEstimate
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.records import Detection, Estimate, Interval, Template, Trigger
from chirpwatch.stream.search.template_bank import TemplateBank
from chirpwatch.stream.settings import Settings
from chirpwatch.stream.significance.far import SIGNIFICANT_FAR
from chirpwatch.stream.significance.selection import Selection


def make_event_id(ticks: int) -> str:
    """Return the id of a merger at `ticks`."""
    return f"CW{ticks // TICKS_PER_SECOND}"


def _round_gps_seconds(ticks: int) -> float:
    return round(to_seconds(ticks), 6)


def _compute_reweighted_network_snr(candidate: Candidate) -> float:
    peaks = [(abs(peak.snr), peak.chi_square) for peak in candidate.peaks.values()]
    return float(np.linalg.norm(compute_newsnr(*np.transpose(peaks))))


def _build_detection(peak: DetectorTrigger) -> Detection:
    return Detection(
        snr=round(abs(peak.snr), 3),
        gpstime=_round_gps_seconds(peak.time),
        phase=round(cmath.phase(peak.snr), 3),
        chi_square=round(peak.chi_square, 3),
        edat_score=round(peak.score, 2),
        flags=sorted(peak.flags),
    )


def _make_interval(quantiles: np.ndarray | None, digits: int) -> Interval | None:
    if quantiles is None:
        return None
    lower, median, upper = np.round(quantiles, digits).tolist()
    return Interval(median=median, lower=lower, upper=upper)


def _round_log_odds(log_odds: float) -> float | None:
    return None if math.isnan(log_odds) else round(log_odds, 2)


def _build_estimate_record(
    estimator: Estimator, event: EventStrain, estimate: ParameterEstimate
) -> Estimate:
    frequency, eccentricity = estimator.model.card["reference_frequency"], estimate.eccentricity
    evolved = None if eccentricity is None else evolve_eccentricity(eccentricity, 10 / frequency)
    return Estimate(
        id=event.id,
        gpstime=_round_gps_seconds(event.time),
        ifos=[detector for detector in SEARCH_DETECTORS if detector in event.detectors],
        snr=round(estimate.snr, 3),
        reference_frequency=frequency,
        flags=estimate.flags,
        model_hash=estimator.model.digest,
        chirp_mass=_make_interval(estimate.chirp_mass, 3),
        eccentricity=_make_interval(eccentricity, 3),
        eccentricity_10hz=_make_interval(evolved, 3),
        max_eccentricity=estimate.max_eccentricity and round(estimate.max_eccentricity, 3),
        mass_ratio=_make_interval(estimate.mass_ratio, 3),
        chi_eff=_make_interval(estimate.chi_eff, 3),
        log_odds_eccentric=_round_log_odds(estimate.log_odds_eccentric),
        log_odds_eccentric_by_detector={
            detector: _round_log_odds(log_odds)
            for detector, log_odds in sorted(estimate.log_odds_by_detector.items())
        },
    )


def build_estimate_records(estimator: Estimator, events: Sequence[EventStrain]) -> list[Estimate]:
    """Estimate the parameters of `events`, in batches, and return their records."""
    pairs = zip(events, estimator.estimate_parameters(events), strict=True)
    return [_build_estimate_record(estimator, *pair) for pair in pairs]


def add_localization(estimate: Estimate, sky_map: SkyMap | None) -> Estimate:
    """Return `estimate` with the distance, the area and the source-frame mass of `sky_map`."""
    if sky_map is None:
        return estimate
    values = {
        "luminosity_distance": _make_interval(
            np.array(sky_map.compute_distance_quantiles([0.05, 0.5, 0.95])), 1
        ),
        "sky_area_90": round(sky_map.compute_area(0.9), 1),
    }
    if estimate.chirp_mass:
        distance = sky_map.distance_mean, sky_map.distance_std
        source_chirp_mass = compute_source_chirp_mass(estimate.chirp_mass, *distance)
        values["chirp_mass_source"] = source_chirp_mass.interval
    return estimate.model_copy(update=values)


def build_superseded_estimate(estimator: Estimator, event: EventStrain, snr: float) -> Estimate:
    """Return the record without values that follows a superseded trigger of this `snr`."""
    estimate = ParameterEstimate(snr, ["superseded", *event.flags])
    return _build_estimate_record(estimator, event, estimate)


class TriggerBuilder:
    """Builds trigger records, and gives each a unique id."""

    def __init__(self, bank: TemplateBank, settings: Settings, model_hash: str) -> None:
        self._bank = bank
        self._model_hash = model_hash
        self._settings_hash = settings.compute_digest()
        self._last_name, self._repeat_count, self._last_id = "", 0, ""

    def build_trigger(
        self, selection: Selection, followups: dict[str, DetectorTrigger], p_astro: float
    ) -> Trigger:
        """Call this in time order, which sets the ids. `followups` are of SNR-only detectors."""
        candidate, far = selection.candidate, selection.far
        peaks, time = dict(sorted(candidate.peaks.items())), candidate.time
        name = make_event_id(time)
        supersedes = None if selection.superseded_time is None else self._last_id
        self._repeat_count = self._repeat_count + 1 if name == self._last_name else 1
        self._last_name = name
        self._last_id = name if self._repeat_count == 1 else f"{name}-{self._repeat_count}"
        mass1, mass2, spin1, spin2 = self._bank.parameters[candidate.template].tolist()
        return Trigger(
            id=self._last_id,
            gpstime=_round_gps_seconds(time),
            end_time=time // TICKS_PER_SECOND,
            end_time_ns=time % TICKS_PER_SECOND * 10**9 // TICKS_PER_SECOND,
            utc=f"{format_utc(to_seconds(time))}Z",
            ifos=list(peaks),
            snr=round(math.hypot(*(abs(peak.snr) for peak in peaks.values())), 3),
            reweighted_snr=round(_compute_reweighted_network_snr(candidate), 3),
            detection_statistic=round(candidate.statistic, 3),
            # With more digits, the value would change on its way through coinc.xml.
            far=float(f"{far.far:.15g}"),
            far_method=far.method,
            far_is_upper_limit=far.is_upper_limit,
            significant=far.far <= SIGNIFICANT_FAR,
            p_astro=round(p_astro, 6),
            supersedes=supersedes,
            background_seconds=round(far.background_seconds, 3),
            template=Template(
                index=candidate.template,
                mass1=round(mass1, 3),
                mass2=round(mass2, 3),
                spin1z=round(spin1, 3),
                spin2z=round(spin2, 3),
                chirp_mass=round(compute_chirp_mass(mass1, mass2), 3),
                eccentricity=round(self._bank.get_eccentricity(candidate.template), 3),
            ),
            detectors={name: _build_detection(peak) for name, peak in (peaks | followups).items()},
            flags=sorted(frozenset().union(*(peak.flags for peak in peaks.values()))),
            model_hash=self._model_hash,
            settings_hash=self._settings_hash,
            latency=round(to_seconds(selection.step * TICKS_PER_STEP - time), 4),
        )
