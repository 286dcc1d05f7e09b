"""The calibration of p_astro, beside PyCBC Live's on the same triggers. See docs/p-astro.md.

    python benchmarks/p_astro.py DATA CACHE_DIRECTORY [FIGURE]

Signals are injections from the signal model's population, with another seed than its fit. Noise
triggers are time slides, or one detector's own triggers, of separate noise. Each has a weight, its
rate in Hz, so the weighted fraction of signals among the triggers of some p_astro should equal it.
"""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from matplotlib.figure import Figure
from pycbc.population import live_pastro
from scipy.stats import gamma

from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.geometry import SINGLE_SLIDE_IDS, STEPS_PER_SECOND, TIME_SLIDE_COUNT
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.core.tables import Candidate, DetectorTrigger
from chirpwatch.stream.pipeline.analysis_result import AnalysisResult
from chirpwatch.stream.pipeline.pipeline import Pipeline
from chirpwatch.stream.significance.background import SIGNAL_REMOVAL_TICKS, BackgroundSet
from chirpwatch.stream.significance.far import FarEstimator, TrackedCandidate
from chirpwatch.stream.significance.p_astro import (
    REFERENCE_RANGE_MPC,
    compute_p_astro,
    compute_range_ratio,
)
from chirpwatch.stream.significance.selection import select_offline
from chirpwatch.training.campaign.recipe import Run
from chirpwatch.training.campaign.segments import SegmentGenerator
from chirpwatch.training.signal_model import (
    NOISE_RUN,
    YEAR_SECONDS,
    SegmentResult,
    search_blocks,
    simulate_segment,
)

SEED, NOISE_SEED = 20230524, 20240110
SIGNAL_SEGMENT_COUNT, NOISE_SEGMENT_COUNT = 16, 22
MIN_STATISTICS = {1: 12.5, 2: 16.0}
"""By the number of detectors. Quieter triggers have a p_astro under 0.01."""

BIN_EDGES = (0, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1)
SHORT_SEARCH_SECONDS = 32
PYCBC_SNR_THRESHOLD = 9.0
REAL_EVENTS = "GW150914", "GW151012", "GW151226", "GW170104", "GW170608", "GW170814", "GW170823"
REAL_RUN = Run(
    hours=3,
    stretch_seconds=2048,
    strain=tuple(Path("long", name) for name in REAL_EVENTS),
    mergers=Path("events.csv"),
)
GLITCH_RUN = NOISE_RUN.model_copy(update={"hours": 6, "glitches_per_minute": 10})
TAIL_P_ASTRO = 0.3
"""Only glitches can exceed this in one detector, so GLITCH_RUN tests it with more of them."""

PIPELINE = Pipeline(SEARCH_DETECTORS)


@dataclass(frozen=True)
class Sample:
    """A trigger that occurs at `rate` in Hz. Samples that share a `group` are correlated."""

    tracked: TrackedCandidate
    rate: float
    is_signal: bool
    group: int

    @property
    def snr(self) -> float:
        return float(np.linalg.norm([peak.snr for peak in self.tracked.candidate.peaks.values()]))

    @property
    def bns_ranges(self) -> dict[str, float]:
        return {name: peak.bns_range for name, peak in self.tracked.candidate.peaks.items()}


def build_estimator(results: Sequence[AnalysisResult]) -> FarEstimator:
    backgrounds = BackgroundSet(PIPELINE.engine.ranking_fingerprint)
    estimator = FarEstimator(backgrounds, PIPELINE.far_estimator.noise_model)
    for result in results:
        result.add_to(estimator)
    return estimator


def truncate_result(result: AnalysisResult, seconds: int) -> AnalysisResult:
    """Return the background of a search of the first `seconds`, of which 8 initialize the PSD."""
    end = result.livetime.steps[0] + (seconds - 8) * STEPS_PER_SECOND
    tables = (table.select(table.steps < end) for table in (result.livetime, result.background))
    return AnalysisResult(result.ranking_fingerprint, *tables)


def iterate_signals(segments: Sequence[SegmentResult]) -> Iterator[Sample]:
    for segment in segments:
        for tracked in segment.result.add_to(build_estimator([])):
            candidate = tracked.candidate
            row = segment.find_injection(candidate)
            is_loud = candidate.statistic >= MIN_STATISTICS[len(candidate.peaks)]
            if row is not None and is_loud and not candidate.is_other_analyzed:
                yield Sample(tracked, segment.rates[row] / len(segments), True, candidate.time)


def iterate_noise(
    results: Sequence[AnalysisResult], signals: Sequence[Sample], segment_ranges: np.ndarray
) -> Iterator[Sample]:
    """Yield the background events of `results`, for as many detectors as `signals` have.

    They get the ranges (n, detectors) of the signals' segments. A slide keeps no SNR, so for PyCBC
    it gets that of the signals with its statistic.
    """
    detector_count = len(signals[0].tracked.candidate.peaks)
    quiet = [sample for sample in signals if sample.tracked.candidate.statistic < 30]
    statistics = [sample.tracked.candidate.statistic for sample in quiet]
    snr_fit = np.polyfit(statistics, [sample.snr for sample in quiet], 1)
    seconds = (
        sum(
            (
                result.livetime.slide_counts if detector_count > 1 else result.livetime.has_window
            ).sum()
            for result in results
        )
        / STEPS_PER_SECOND
    )
    names = {slide_id: name for name, slide_id in SINGLE_SLIDE_IDS.items()}
    rng = np.random.default_rng(SEED)
    for result in results:
        events, livetime = result.background, result.livetime
        singles = events.select(events.slide_ids > TIME_SLIDE_COUNT)
        events = (
            events.select(events.slide_ids <= TIME_SLIDE_COUNT) if detector_count > 1 else singles
        )
        events = events.select(events.statistics >= MIN_STATISTICS[detector_count])
        for step, statistic, (tick, _) in zip(
            events.steps, events.statistics.tolist(), events.times.tolist(), strict=True
        ):
            primary = np.abs(singles.times[:, 0] - tick).argmin()
            name = names[singles.slide_ids[primary]]
            detectors = sorted(SEARCH_DETECTORS, key=name.__ne__)[:detector_count]
            snr = np.polyval(snr_fit, statistic) / detector_count**0.5
            candidate, louder_times = Candidate(statistic, 0, {}), np.empty(0, np.int64)
            if detector_count > 1:
                slide_count = int(np.interp(step, livetime.steps, livetime.slide_counts))
                candidate = replace(
                    candidate,
                    primary_statistic=singles.statistics[primary],
                    slide_count=slide_count,
                )
                is_own = np.abs(events.times[:, 0] - tick) < SIGNAL_REMOVAL_TICKS
                louder_times = events.times[is_own & (events.statistics > statistic), 1]
            # One detector has few noise triggers, so a random range for each would add scatter.
            rows = segment_ranges[::10] if detector_count == 1 else [rng.choice(segment_ranges)]
            for bns_ranges in rows:
                peaks = {
                    detector: DetectorTrigger(tick, snr, 1, 0, frozenset(), bns_range)
                    for detector, bns_range in zip(detectors, bns_ranges, strict=True)
                }
                tracked = TrackedCandidate(replace(candidate, peaks=peaks), step, louder_times)
                group = int(singles.times[primary, 0])
                yield Sample(tracked, 1 / (seconds * len(rows)), False, group)


def compute_pycbc_p_astro(sample: Sample, far: float, yearly_count: float) -> float:
    """Return PyCBC Live's value, with one bin of templates: a slide does not keep its template.

    `yearly_count` signals exceed PYCBC_SNR_THRESHOLD at the reference range.
    """
    detectors, bin_edges = list(sample.bns_ranges), [0, 1000]
    specification = {
        "param": "mchirp",
        "sig_per_yr_binned": [yearly_count],
        "netsnr_thresh": PYCBC_SNR_THRESHOLD,
        # Only the ratio of the horizons matters, so ranges serve as well.
        "ref_bns_horizon": REFERENCE_RANGE_MPC * len(detectors) ** 0.5,
    }
    bank = {"bin_edges": bin_edges, "tcounts": [1], "num_t": 1}
    trigger = {"mass1": 30, "mass2": 30, "spin1z": 0, "spin2z": 0, "far": far}
    # PyCBC's density is the same power law below its threshold.
    trigger |= {"network_snr": sample.snr, "triggered": detectors, "sensitive": detectors}
    data = SimpleNamespace(spec=specification, bank=bank)
    return float(live_pastro.template_param_bin_types_pa(data, trigger, sample.bns_ranges)[0])


def assign_p_astro(samples: Sequence[Sample], estimators: Sequence[FarEstimator]) -> np.ndarray:
    """Return our p_astro and PyCBC's (2, n). The samples take turns at `estimators`."""
    yearly_count = YEAR_SECONDS * sum(
        sample.rate / compute_range_ratio(list(sample.bns_ranges.values())) ** 3
        for sample in samples
        if sample.is_signal and sample.snr > PYCBC_SNR_THRESHOLD
    )
    rows = []
    for index, sample in enumerate(samples):
        estimator = estimators[index % len(estimators)]
        peer = compute_pycbc_p_astro(
            sample, estimator.compute_far(sample.tracked).far, yearly_count
        )
        rows.append((compute_p_astro(estimator, sample.tracked.candidate), peer))
    return np.transpose(rows)


def bin_samples(samples: Sequence[Sample], p_astros: np.ndarray) -> Iterator[tuple[float, ...]]:
    """Yield each bin's edges, mean p_astro, fraction of signals and its error, and two counts."""
    rates = np.array([sample.rate for sample in samples])
    is_signal = np.array([sample.is_signal for sample in samples])
    groups = np.unique([sample.group for sample in samples], return_inverse=True)[1]
    bin_indices = np.digitize(p_astros, BIN_EDGES[1:-1])
    for index, edges in enumerate(pairwise(BIN_EDGES)):
        if (is_in := bin_indices == index).any():
            weights = rates * is_in / rates[is_in].sum()
            fraction = weights @ is_signal
            error = np.linalg.norm(np.bincount(groups, weights * (is_signal - fraction)))
            counts = np.sum(is_in & is_signal), len(np.unique(groups[is_in & ~is_signal]))
            yield *edges, weights @ p_astros, fraction, error, *counts


def print_calibration(samples: Sequence[Sample], p_astros: np.ndarray) -> None:
    rates = YEAR_SECONDS * np.array([sample.rate for sample in samples])
    is_signal = np.array([sample.is_signal for sample in samples])
    print(
        "| p_astro | mean | fraction of signals | signals | noise primaries |\n" + "|---" * 5 + "|"
    )
    for row in bin_samples(samples, p_astros):
        print("| {}-{} | {:.3f} | {:.3f} ± {:.3f} | {} | {} |".format(*row))
    is_likely = p_astros > 0.5
    print(
        f"A year: {rates @ is_signal:.1f} signals, sum of p_astro {rates @ p_astros:.1f};"
        f" above 0.5, {rates @ (is_likely & is_signal):.1f} signals and"
        f" {rates @ (is_likely & ~is_signal):.1f} noise triggers;"
        f" sum of squared errors {rates @ (p_astros - is_signal) ** 2:.1f}\n"
    )


def search_run(name: str, run: Run, data: Path, cache_directory: Path) -> list[AnalysisResult]:
    """Return the search of each segment of `run`, from `cache_directory` if it is there."""
    generator = SegmentGenerator(name, run, SEED, data)
    indices = range(generator.count_segments(run.hours))
    paths = [cache_directory / f"{name}-{index}.npz" for index in indices]
    for index, path in enumerate(paths):
        if not path.exists():
            search_blocks(generator.generate_segment(index).blocks).save(path)
    return [AnalysisResult.load(path) for path in paths]


def print_glitch_limit(
    results: Sequence[AnalysisResult], segments: Sequence[SegmentResult], estimator: FarEstimator
) -> None:
    """Compare one detector's signals above TAIL_P_ASTRO with the glitches of GLITCH_RUN there."""
    signals = list(iterate_signals(segments))
    noise = list(iterate_noise(results, signals, list_segment_ranges(segments)))
    signal_values, noise_values = (
        np.array([compute_p_astro(estimator, sample.tracked.candidate) for sample in samples])
        for samples in (signals, noise)
    )
    rates = np.array([sample.rate for sample in signals]) * (signal_values > TAIL_P_ASTRO)
    # A trigger counts in full if it exceeds the threshold at any range.
    count = len({item.group for item in compress(noise, noise_values > TAIL_P_ASTRO)})
    seconds = sum(result.livetime.has_window.sum() for result in results) / STEPS_PER_SECOND
    seconds *= GLITCH_RUN.glitches_per_minute / NOISE_RUN.glitches_per_minute
    max_rate = gamma.ppf(0.9, count + 1) / seconds
    print(
        f"One detector above {TAIL_P_ASTRO}: {YEAR_SECONDS * rates.sum():.0f} signals a year, of"
        f" mean p_astro {np.average(signal_values, weights=rates):.2f}, and {count} noise triggers"
        f" in the glitches of {seconds / 86400:.1f} days. The loudest noise has a statistic of"
        f" {max(item.tracked.candidate.statistic for item in noise):.1f}. With 90% confidence, the"
        f" fraction of signals is at least {rates.sum() / (rates.sum() + max_rate):.2f}"
    )


def list_segment_ranges(segments: Sequence[SegmentResult]) -> np.ndarray:
    """Return the ranges (n, detectors) at 20 candidates of each segment."""
    rng, rows = np.random.default_rng(SEED), []
    for segment in segments:
        found = [
            item for item, _ in segment.result.summary.candidates if not item.is_other_analyzed
        ]
        ranges = [[peak.bns_range for peak in candidate.peaks.values()] for candidate in found]
        rows += list(rng.choice(ranges, 20))
    return np.array(rows)


def count_unconfirmed(
    segments: Sequence[SegmentResult], estimator: FarEstimator
) -> tuple[int, int]:
    """Return how many one-detector candidates in two detectors' time are selected, of how many."""
    selected_count = total_count = 0
    for segment in segments:
        tracked = segment.result.add_to(build_estimator([]))
        if len(segment.times):
            tracked = [
                item for item in tracked if segment.find_injection(item.candidate) is not None
            ]
        singles = [item.candidate for item in tracked if item.candidate.is_other_analyzed]
        total_count += len({candidate.time // TICKS_PER_SECOND for candidate in singles})
        selections = select_offline(estimator, tracked, max_far=1)
        selected_count += sum(selection.candidate.is_other_analyzed for selection in selections)
    return selected_count, total_count


def main(data: Path, cache_directory: Path, figure_path: Path | None = None) -> None:
    pairs = [
        simulate_segment(data, cache_directory, SEED, index, True)
        for index in range(SIGNAL_SEGMENT_COUNT)
    ]
    noise_segments = [
        simulate_segment(data, cache_directory, NOISE_SEED, index, False)[0]
        for index in range(NOISE_SEGMENT_COUNT)
    ]
    simulated, coincident = [item.result for item in noise_segments], [pair[0] for pair in pairs]
    real = search_run("real", REAL_RUN, data, cache_directory)
    short = [build_estimator([truncate_result(item, SHORT_SEARCH_SECONDS)]) for item in simulated]
    long, real_estimators = [build_estimator(simulated)], [build_estimator(real)]
    cases = [
        ("Two detectors, 6 h search", 0, simulated, long),
        ("Two detectors, 32 s search", 0, simulated, short),
        ("Two detectors, 2 h of real noise", 0, real, real_estimators),
        ("One detector, 6 h search", 1, simulated, long),
        ("One detector, 32 s search", 1, simulated, short),
        ("One detector, 2 h of real noise", 1, real, real_estimators),
    ]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for index, (title, column, noise, estimators) in enumerate(cases):
        segments = [pair[column] for pair in pairs]
        samples = list(iterate_signals(segments))
        samples += list(iterate_noise(noise, samples, list_segment_ranges(segments)))
        for name, p_astros in zip(
            ("Chirpwatch", "PyCBC Live"), assign_p_astro(samples, estimators), strict=True
        ):
            print(f"{title}: {name}")
            print_calibration(samples, p_astros)
            if index < len(panels):
                means, fractions, errors = np.transpose(list(bin_samples(samples, p_astros)))[2:5]
                panels[index].errorbar(means, fractions, errors, fmt="o-", markersize=4, label=name)
        if index < len(panels):
            panels[index].plot([0, 1], [0, 1], ":", color="gray")
            panels[index].set(title=title, xlabel="Mean p_astro")
    panels[0].set_ylabel("Fraction of signals")
    panels[0].legend(frameon=False)
    if figure_path:
        figure.savefig(figure_path, dpi=100)
    glitchy = search_run("glitches", GLITCH_RUN, data, cache_directory)
    print_glitch_limit(glitchy, [pair[1] for pair in pairs], long[0])
    for name, segments in (("Signals", coincident), ("Noise triggers", noise_segments)):
        counts = count_unconfirmed(segments, long[0])
        print(name, "selected in one of two analyzed detectors: {} of {}".format(*counts))
    candidates = [sample.tracked.candidate for sample in iterate_signals(coincident)]
    start = time.process_time()
    for candidate in candidates:
        compute_p_astro(long[0], candidate)
    print(f"{1e3 * (time.process_time() - start) / len(candidates):.2f} ms of CPU time a trigger")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
