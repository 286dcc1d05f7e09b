"""The baseline's ranking statistics, which are PyCBC's, and the files that they read."""

import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pycbc
from pycbc.conversions import mchirp_from_mass1_mass2
from pycbc.events import stat
from pycbc.events.ranking import get_sngls_ranking_from_trigs
from pycbc.events.trigger_fits import fit_above_thresh

from chirpwatch.kernels.storage import get_cache_directory, open_atomic
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.errors import InputError
from chirpwatch.training.campaign.pycbc_baseline.matched_filter import build_template
from chirpwatch.training.campaign.pycbc_baseline.singles import SegmentTriggers

FITTED_RANKINGS = {"exp-fit": "newsnr_sgveto", "exp-fit-psdvar": "newsnr_sgveto_psdvar_threshold"}
"""The rankings that need NoiseFits, each with PyCBC's name of its single-detector statistic."""

RANKINGS = ("newsnr", "phasetd", *FITTED_RANKINGS)
TIMING_ERROR_SECONDS = 0.003
"""The coincidence window is the light travel time plus this."""

_DTPHASE_OPTIONS = {
    "sample-size": 500_000,
    "batch-size": 100_000,
    "snr-ratio": 4,
    "smoothing-sigma": 3,
}
_FIT_THRESHOLD, _SLOPE_BELOW_THRESHOLD, _TRIGGERS_PER_FIT = 5.5, 5, 200
_MAX_PRIOR_CHIRP_MASS = 40


@dataclass(frozen=True)
class NoiseFits:
    """Each detector's columns (templates,) of a PyCBC fit file, from `livetime` seconds.

    `single_ranking` is the single-detector statistic whose distribution was fitted.
    """

    columns: dict[str, dict[str, np.ndarray]]
    livetime: int
    single_ranking: str


def fit_noise(segments: Sequence[SegmentTriggers], ranking: str = "exp-fit") -> NoiseFits:
    """Fit exponentials to the loud triggers of `segments`, which have no injections.

    Templates of similar duration are pooled until they have enough triggers for a fit. `ranking`
    is one of FITTED_RANKINGS.
    """
    if not segments or not all(segment.is_complete for segment in segments):
        raise InputError("noise fits need segments that were filtered in full")
    durations = [build_template(*row).duration for row in segments[0].templates.tolist()]
    ranks = np.argsort(np.argsort(durations))
    single_ranking, columns = FITTED_RANKINGS[ranking], {}
    for detector in SEARCH_DETECTORS:
        tables = [segment.triggers[detector] for segment in segments]
        columns[detector] = _fit_detector(tables, ranks, single_ranking)
    livetime = sum(segment.end - segment.start for segment in segments)
    return NoiseFits(columns, livetime, single_ranking)


def _fit_detector(
    tables: Sequence[np.ndarray], ranks: np.ndarray, single_ranking: str
) -> dict[str, np.ndarray]:
    """`tables` are each segment's triggers, and `ranks` order the templates by duration."""
    compute_newsnrs = partial(get_sngls_ranking_from_trigs, statname=single_ranking)
    loud = np.concatenate([table[compute_newsnrs(table) >= _FIT_THRESHOLD] for table in tables])
    if not len(loud):
        raise InputError(f"too little noise to fit: no trigger has a newsnr of {_FIT_THRESHOLD}")
    loud_ranks, step = np.sort(ranks[loud["template_id"]]), _TRIGGERS_PER_FIT
    edges = np.unique(loud_ranks[step : max(len(loud) - step, 0) : step])
    bin_ids = np.searchsorted(edges[edges > loud_ranks[0]], ranks, side="right")
    slopes, counts = np.empty((2, len(ranks)))
    for bin_id in np.unique(bin_ids):
        is_in_bin = bin_ids == bin_id
        newsnrs = compute_newsnrs(loud[is_in_bin[loud["template_id"]]])
        slopes[is_in_bin] = fit_above_thresh("exponential", newsnrs, _FIT_THRESHOLD)[0]
        counts[is_in_bin] = len(newsnrs) / is_in_bin.sum()
    sigmas = np.full((len(tables), len(ranks)), np.nan)
    for segment_sigmas, table in zip(sigmas, tables, strict=True):
        segment_sigmas[table["template_id"]] = np.sqrt(table["sigmasq"])
    if empty_count := np.isnan(sigmas).all(axis=0).sum():
        raise InputError(f"too little noise to fit: {empty_count} templates have no trigger")
    return {
        "template_id": np.arange(len(ranks)),
        "fit_coeff": slopes,
        "count_above_thresh": counts,
        "count_in_template": counts,
        "median_sigma": np.nanmedian(sigmas, axis=0),
    }


class CoincidenceRanker:
    """Computes one of RANKINGS for coincidences in `templates` (n, 4).

    ranking: "newsnr" is the quadrature sum of the reweighted SNRs. "phasetd" adds the consistency
        of time, phase and amplitude, and the template's prior. "exp-fit" replaces Gaussian noise
        rates with fitted ones (arXiv:1705.01513), and adds the detectors' current sensitivity.
        "exp-fit-psdvar" also corrects each SNR for the PSD's variation (arXiv:2002.09407).
    log_priors: (n,), or None for PyCBC's weighting by chirp mass.
    noise_fits: for FITTED_RANKINGS, from `fit_noise`. Noise and injections must use the same fits.
    """

    def __init__(
        self,
        ranking: str,
        templates: np.ndarray,
        log_priors: np.ndarray | None,
        noise_fits: NoiseFits | None,
    ) -> None:
        if ranking not in RANKINGS:
            raise InputError(f"the baseline has no ranking {ranking}, only {', '.join(RANKINGS)}")
        if log_priors is None:
            chirp_masses = mchirp_from_mass1_mass2(templates[:, 0], templates[:, 1])
            log_priors = 11 / 3 * np.log(np.minimum(chirp_masses, _MAX_PRIOR_CHIRP_MASS) / 20)
        self._ranking, self._log_priors = ranking, log_priors
        if ranking == "newsnr":
            self._statistic = stat.QuadratureSumStatistic("newsnr_sgveto", ifos=SEARCH_DETECTORS)
        elif ranking == "phasetd":
            self._statistic = stat.PhaseTDStatistic(
                "newsnr_sgveto", [_ensure_dtphase_file()], SEARCH_DETECTORS, phasetd=True
            )
        elif noise_fits is None or noise_fits.single_ranking != FITTED_RANKINGS[ranking]:
            raise InputError(f"the {ranking} ranking needs its own noise_fits, from `fit_noise`")
        else:
            self._statistic = _build_exp_fit_statistic(noise_fits)

    def compute_statistics(
        self, triggers: Mapping[str, np.ndarray], slide_ids: np.ndarray, step: float
    ) -> np.ndarray:
        """Rank paired `triggers` (n,), of which H1's are `slide_ids` * `step` seconds later."""
        singles = []
        for detector, table in triggers.items():
            columns = {name: table[name] for name, *_ in table.dtype.descr}
            singles.append((detector, self._statistic.single({"ifo": detector, **columns})))
        statistics = self._statistic.rank_stat_coinc(
            singles, slide_ids, step, [-1, 0], time_addition=TIMING_ERROR_SECONDS
        )
        if self._ranking == "phasetd":
            statistics = statistics**2 / 2
        if self._ranking != "newsnr":
            statistics = statistics + self._log_priors[triggers["H1"]["template_id"]]
        return statistics.astype(np.float32)


def _build_exp_fit_statistic(noise_fits: NoiseFits) -> stat.ExpFitStatistic:
    features = ["phasetd", "sensitive_volume", "normalize_fit_rate"]
    keywords = [f"alpha_below_thresh:{_SLOPE_BELOW_THRESHOLD}"]
    options = stat.parse_statistic_feature_options(features, keywords)
    attributes = {"stat_threshold": _FIT_THRESHOLD, "analysis_time": noise_fits.livetime}
    with TemporaryDirectory() as directory:
        paths = [_ensure_dtphase_file()]
        for detector, columns in noise_fits.columns.items():
            paths.append(Path(directory, detector))
            with h5py.File(paths[-1], "w") as file:
                file.update(columns)
                file.attrs.update(attributes, stat=f"{detector}-fit_coeffs")
        return stat.ExpFitStatistic(noise_fits.single_ranking, paths, SEARCH_DETECTORS, **options)


def _ensure_dtphase_file() -> Path:
    """Return the path of the cached histogram of time, phase and amplitude differences."""
    version = "-".join(map(str, [pycbc.__version__, *_DTPHASE_OPTIONS.values()]))
    path = get_cache_directory() / f"dtphase-{version}.hdf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, f"{sysconfig.get_path('scripts')}/pycbc_dtphase"]
        command += ["--ifos", *SEARCH_DETECTORS, "--relative-sensitivities", "1", "1"]
        command += [f"--{name}={value}" for name, value in _DTPHASE_OPTIONS.items()]
        with open_atomic(path) as file:
            subprocess.run([*command, f"--output-file={file.name}"], check=True)
    return path
