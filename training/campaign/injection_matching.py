"""Matching injections with each pipeline's events, which gives each injection a FAR."""

from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.models.inference.model import get_model_path
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import to_seconds
from chirpwatch.stream.pipeline.analysis_result import AnalysisResult
from chirpwatch.stream.search.template_bank import TemplateBank
from chirpwatch.stream.significance.background import BackgroundSet
from chirpwatch.stream.significance.far import COINCIDENT_WEIGHT, FarEstimator, TrackedCandidate
from chirpwatch.stream.significance.noise_model import load_noise_model
from chirpwatch.training.campaign.pipelines import load_circular_templates
from chirpwatch.training.campaign.recipe import PipelineName
from chirpwatch.training.campaign.result_cache import ResultCache
from chirpwatch.training.campaign.sensitivity import MatchedInjections

if TYPE_CHECKING:
    from chirpwatch.training.campaign.pycbc_baseline.coincidence import Coincidences

INJECTION_WINDOW_SECONDS = 0.15
"""An event recovers an injection if their times differ by no more than this."""

_LOG_CHIRP_MASS_BIN_WIDTH = 0.15


def _match_fars(injections: np.ndarray, times: np.ndarray, fars: np.ndarray) -> np.ndarray:
    """Return each injection's lowest FAR among the events within INJECTION_WINDOW_SECONDS of it.

    `times` (n,) are the events' GPS times, and `fars` (n,) are in Hz.
    """
    masks = (np.abs(times - gps) <= INJECTION_WINDOW_SECONDS for gps in injections["gps"])
    return np.array([fars[mask].min(initial=np.inf) for mask in masks])


def merge_results(
    result_cache: ResultCache, run_name: str, pipeline: PipelineName
) -> tuple[FarEstimator, list[TrackedCandidate]]:
    """Return a run's backgrounds and candidates, as one search of all its segments has them."""
    fingerprint = result_cache.engine.ranking_fingerprint
    screen_path = get_model_path(result_cache.campaign.settings.screen)
    estimator = FarEstimator(BackgroundSet(fingerprint), load_noise_model(screen_path, fingerprint))
    candidates = []
    for arrays in result_cache.read_results(run_name, pipeline):
        estimator.reset()
        candidates += AnalysisResult.from_arrays(arrays).add_to(estimator)
    return estimator, candidates


class InjectionMatcher:
    """Assigns FARs to the injections of a campaign's runs, and computes each background once."""

    def __init__(self, result_cache: ResultCache) -> None:
        self._result_cache = result_cache
        self._merge_noise_run = cache(partial(merge_results, result_cache))
        self._find_baseline_events = cache(partial(_find_baseline_events, result_cache))

    def match_run(self, run_name: str) -> dict[str, MatchedInjections]:
        """Return a run's injections for each pipeline, and for each of the baseline's rankings.

        Events are matched within their segment, because the repeats of a run have equal GPS times.
        """
        run, matches = self._result_cache.campaign.runs[run_name], {}
        assert run.background
        for pipeline in run.pipeline_hours:
            results = self._result_cache.read_results(run_name, pipeline)
            tables = [arrays["injected"] for arrays in results]
            if not any(map(len, tables)):
                raise InputError(f"runs.{run_name}: no injection is in the data of all detectors")
            if pipeline == "pycbc":
                from chirpwatch.training.campaign.pycbc_baseline.ranking import RANKINGS

                for ranking in RANKINGS:
                    matched = self._match_baseline(tables, run_name, ranking)
                    matches[f"pycbc {ranking}"] = matched
            else:
                matches[pipeline] = self._match_engine(tables, run_name, pipeline)
        return matches

    def _match_engine(
        self, tables: list[np.ndarray], run_name: str, pipeline: PipelineName
    ) -> MatchedInjections:
        run = self._result_cache.campaign.runs[run_name]
        estimator, _ = self._merge_noise_run(run.background, pipeline)
        injection_fars = []
        for arrays in self._result_cache.read_results(run_name, pipeline):
            candidates = AnalysisResult.from_arrays(arrays).summary.candidates
            times = np.array([to_seconds(candidate.time) for candidate, _ in candidates])
            # As for the baseline, only the noise run's events count against an injection.
            tracked = (TrackedCandidate(*item, np.empty(0, np.int64)) for item in candidates)
            fars = np.array([estimator.compute_far(item).far for item in tracked])
            injection_fars.append(_match_fars(arrays["injected"], times, fars))
        seconds = estimator.backgrounds[run.detector_combination].seconds
        trials_factor = 1 / COINCIDENT_WEIGHT if len(run.detectors) > 1 else 1
        injections = np.concatenate(tables)
        return MatchedInjections(injections, np.concatenate(injection_fars), seconds, trials_factor)

    def _match_baseline(
        self, tables: list[np.ndarray], run_name: str, ranking: str
    ) -> MatchedInjections:
        noise_run = self._result_cache.campaign.runs[run_name].background
        events = self._find_baseline_events(run_name, noise_run, ranking)
        noise = self._find_baseline_events(noise_run, noise_run, ranking)
        quieter_counts = np.sort(noise.background).searchsorted(events.statistics)
        fars = (len(noise.background) - quieter_counts + 1) / noise.background_seconds
        injection_fars = []
        for index, table in enumerate(tables):
            rows = np.flatnonzero(events.segment_indices == index)
            injection_fars.append(_match_fars(table, events.times[rows], fars[rows]))
        injections, seconds = np.concatenate(tables), noise.background_seconds
        return MatchedInjections(injections, np.concatenate(injection_fars), seconds)


def _compute_circular_log_priors(bank: TemplateBank) -> np.ndarray:
    """Move the eccentric templates' prior to the circular templates of the same chirp mass."""
    log_chirp_masses = np.log(compute_chirp_mass(*bank.parameters.T[:2]))
    bins = ((log_chirp_masses - log_chirp_masses.min()) / _LOG_CHIRP_MASS_BIN_WIDTH).astype(int)
    priors, circular = np.exp(bank.log_priors), slice(bank.circular_template_count)
    total_priors = np.bincount(bins, priors)[bins[circular]]
    circular_priors = np.bincount(bins[circular], priors[circular])[bins[circular]]
    return bank.log_priors[circular] + np.log(total_priors / circular_priors)


def _find_baseline_events(
    result_cache: ResultCache, run_name: str, noise_run: str, ranking: str
) -> "Coincidences":
    from chirpwatch.training.campaign.pycbc_baseline.coincidence import find_coincidences
    from chirpwatch.training.campaign.pycbc_baseline.ranking import FITTED_RANKINGS, fit_noise
    from chirpwatch.training.campaign.pycbc_baseline.singles import SegmentTriggers

    templates = load_circular_templates(result_cache.campaign.settings)

    def load_triggers(name: str) -> list[SegmentTriggers]:
        is_complete, segments = not result_cache.campaign.runs[name].has_injections, []
        for arrays in result_cache.read_results(name, "pycbc"):
            start, end = arrays["span"].tolist()
            triggers = {detector: arrays[detector] for detector in SEARCH_DETECTORS}
            segments.append(SegmentTriggers(start, end, templates, triggers, is_complete))
        return segments

    segments, use_time_slides = load_triggers(run_name), run_name == noise_run
    log_priors = _compute_circular_log_priors(result_cache.engine.bank)
    fits = fit_noise(load_triggers(noise_run), ranking) if ranking in FITTED_RANKINGS else None
    return find_coincidences(segments, ranking, use_time_slides, log_priors, fits)
