"""Preparation of the training arrays: the only step that needs pyseobnr or strain files."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import astropy.io.ascii
import numpy as np
import scipy.signal

from chirpwatch.kernels.storage import open_atomic
from chirpwatch.stream.conditioning.validation import find_invalid_reason
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import to_seconds
from chirpwatch.stream.core.strain import StrainBlock
from chirpwatch.stream.simulation.noise import MIN_PSD_FREQUENCY, compute_design_psd
from chirpwatch.stream.sources.archive.archive import Archive
from chirpwatch.training.data import psds
from chirpwatch.training.data.glitches import denoise_glitch
from chirpwatch.training.data.noise import (
    NOISE_SEGMENT_SECONDS,
    GpsInterval,
    NoiseSegments,
    iterate_whitened_segments,
)
from chirpwatch.training.data.waveforms import Population, generate_waveforms
from chirpwatch.training.workspace import Workspace

logger = logging.getLogger(__name__)

_PSD_SECONDS = 64
_SEGMENTS_PER_VALIDATION_SEGMENT = 8
_VETO_SECONDS_BEFORE, _VETO_SECONDS_AFTER = 8, 1
_FILTER_SECONDS = 3


def _write_shard(path: Path, population: Population, seed: list[int], count: int) -> None:
    generate_waveforms(population, seed, count).save(path)


def write_waveforms(workspace: Workspace, jobs: int) -> Iterator[None]:
    """Generate the missing shards in `jobs` processes, and yield once for every shard."""
    (workspace.directory / "waveforms").mkdir(parents=True, exist_ok=True)
    pool = ProcessPoolExecutor(jobs, get_context("spawn"))
    try:
        futures = []
        for name, population in workspace.populations.items():
            for index, (path, count) in enumerate(workspace.list_shards(name).items()):
                task = path, population, workspace.make_seed(name, index), count
                futures.append(None if path.exists() else pool.submit(_write_shard, *task))
        for future in futures:
            yield future.result() if future else None
    finally:
        pool.shutdown(cancel_futures=True)
    for name, population in workspace.populations.items():
        stored_count = sum(len(np.load(path)["binaries"]) for path in workspace.list_shards(name))
        if stored_count < population.count:
            logger.warning(
                "%s failed for %d of the %d draws of the population %s, which lacks them",
                *(population.model, population.count - stored_count, population.count, name),
            )


def write_noise(workspace: Workspace, data_directory: Path) -> None:
    """Write the PSDs for simulated noise, the real glitches and each split's real noise."""
    recipe = workspace.recipe.noise
    workspace.get_noise_path("spectra").parent.mkdir(parents=True, exist_ok=True)
    strain, test_strain, excluded_strain = (
        Archive([data_directory / path for path in paths]) if paths else None
        for paths in (recipe.strain, recipe.test_strain, recipe.excluded_strain)
    )
    psd_groups = [compute_design_psd(name, psds.FREQUENCIES)[None] for name in recipe.curves]
    if recipe.spectra:
        paths = sorted((data_directory / recipe.spectra).iterdir())
        psd_groups.append(np.array([psds.read_psd(path) for path in paths]))
    if strain and len(measured := _estimate_psds(strain, recipe.most_seconds)):
        psd_groups.append(measured)
    with open_atomic(workspace.get_noise_path("spectra")) as file:
        np.savez(file, *psd_groups)

    glitches = np.load(data_directory / recipe.glitches)["whitened"] if recipe.glitches else []
    denoised = np.array([denoise_glitch(glitch) for glitch in glitches], np.float32)
    with open_atomic(workspace.get_noise_path("glitches")) as file:
        np.savez_compressed(file, whitened=denoised)

    times = read_merger_times(data_directory / recipe.mergers) if recipe.mergers else []
    vetoes = [(time - _VETO_SECONDS_BEFORE, time + _VETO_SECONDS_AFTER) for time in times]
    test = _whiten_archive(test_strain, vetoes, recipe.most_seconds)
    for archive in filter(None, (test_strain, excluded_strain)):
        for start, end in archive.segments:
            vetoes.append((to_seconds(start), to_seconds(end) + _FILTER_SECONDS))
    noise = _whiten_archive(strain, vetoes, recipe.most_seconds)
    if recipe.split_shares:
        rng = workspace.make_rng("noise splits")
        training, validation, test = noise.split_randomly(recipe.split_shares, rng)
    else:
        validation = noise.select(slice(None, None, _SEGMENTS_PER_VALIDATION_SEGMENT))
        training = noise.drop_overlapping(validation)
    if strain and not len(training):
        raise InputError("noise.strain has too little valid strain outside noise.test_strain")
    validation.save(workspace.get_noise_path("validation"))
    training.save(workspace.get_noise_path("training"))
    test.save(workspace.get_noise_path("test"))


def read_merger_times(path: Path) -> list[float]:
    """Return the GPS times in the column gps of the CSV file `path`."""
    try:
        table = astropy.io.ascii.read(path.read_text(encoding="utf-8-sig").splitlines())
        (name,) = (name for name in table.colnames if name.lower() == "gps")
        times = np.ma.filled(table[name].astype(float), np.nan)
        if not (len(times) and np.isfinite(times).all()):
            raise ValueError("a time is missing")
    except (ValueError, IndexError) as error:
        raise InputError(
            f"{path} must be comma-separated UTF-8, with a time on every row of a column gps"
        ) from error
    return times.tolist()


def _estimate_psds(archive: Archive, max_seconds: int) -> np.ndarray:
    estimates = (
        estimate_psd(block)
        for block in archive.iterate_blocks(_PSD_SECONDS)
        if isinstance(block, StrainBlock)
        and len(block.strain) > block.rate * _PSD_SECONDS / 2
        and not find_invalid_reason(block.strain)
    )
    return np.array(list(islice(estimates, max_seconds // _PSD_SECONDS)))


def estimate_psd(block: StrainBlock) -> np.ndarray:
    """Return the median Welch PSD (bins,) of `block` in 1/Hz, at `psds.FREQUENCIES`."""
    frequencies, psd = scipy.signal.welch(
        block.strain.astype(float), block.rate, "blackmanharris", 2 * block.rate, average="median"
    )
    return np.interp(psds.FREQUENCIES.clip(MIN_PSD_FREQUENCY, 0.49 * block.rate), frequencies, psd)


def _whiten_archive(
    archive: Archive | None, vetoes: Sequence[GpsInterval], max_seconds: int
) -> NoiseSegments:
    segments: list[NoiseSegments] = []
    if archive is not None:
        for detector in archive.detectors:
            whitened = iterate_whitened_segments(detector, archive.iterate_blocks(), vetoes)
            segments += islice(whitened, max_seconds // NOISE_SEGMENT_SECONDS)
    return NoiseSegments.concatenate(segments)
