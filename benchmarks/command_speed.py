"""Each command's wall-clock time as a separate process, from start to exit."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from strain_files import MERGER_OFFSET, START, SimulatedArchive
from timing import BenchmarkConfig, Row, summarize_durations

from chirpwatch.stream.sources.archive.archive import Archive

AVAILABLE_CORES = sorted(os.sched_getaffinity(0))
"""Read at import, before the benchmarks restrict their affinity to the first core."""

# A process inherits ru_maxrss from its parent, so its own peak is read from /proc.
_PRINT_PEAK_RSS_CODE = """
import atexit, re, resource
@atexit.register
def print_peak_rss():
    peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    print(max(peak_kib, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
"""
_CHIRPWATCH_CODE = "from chirpwatch.stream.cli import main; main()"
_RECORDS_NAME = "records.jsonl"


def _time_process(
    code: str,
    *arguments: object,
    run_count: int = 1,
    core_count: int = 1,
    cache_directory: Path | None = None,
    checkout: Path | None = None,
) -> Row:
    """Run Python `code` in an empty directory. `cache_directory` replaces all caches.

    A relative one is inside the empty directory, and so makes each run cold.
    With a `checkout`, its packages are imported instead of the installed ones.
    """
    durations, row = [], {}
    for _ in range(run_count):
        with tempfile.TemporaryDirectory() as directory:
            environment = dict(os.environ)
            if checkout:
                # Numba's cache is keyed by the import path, which must be the same in every run.
                build = checkout.resolve() / "build"
                (link := build / "import" / "chirpwatch").parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(build.parent)
                environment.update(XDG_CACHE_HOME=str(build), PYTHONPATH=str(link.parent))
            if cache_directory:
                cache = str(directory / cache_directory / ("baseline" if checkout else "ours"))
                environment.update(NUMBA_CACHE_DIR=cache, XDG_CACHE_HOME=cache)
            start_time = time.perf_counter()
            result = subprocess.run(
                [sys.executable, "-c", _PRINT_PEAK_RSS_CODE + code, *map(str, arguments)],
                capture_output=True,
                text=True,
                cwd=directory,
                env=environment,
                preexec_fn=partial(os.sched_setaffinity, 0, AVAILABLE_CORES[:core_count]),
            )
            durations.append(time.perf_counter() - start_time)
            if result.returncode:
                sys.exit(f"{arguments} failed:\n{result.stderr}")
            row = {"largest process (MB)": int(result.stdout.split()[-1]) * 1024 // 10**6}
            if (path := Path(directory, _RECORDS_NAME)).exists():
                kinds = [json.loads(line)["kind"] for line in path.read_text().splitlines()]
                row["triggers"] = kinds.count("trigger")
    return summarize_durations(durations) | row


def _time_with_baseline(
    config: BenchmarkConfig, *arguments: object, run_count: int, **options: Any
) -> Row:
    """Time a command. Any baseline's runs alternate with its own, because a host's speed drifts."""
    measure = partial(_time_process, _CHIRPWATCH_CODE, *arguments, **options)
    if not config.baseline_checkout:
        return measure(run_count=run_count)
    # The baseline runs first, so any output that remains is not its own.
    pairs = [(measure(checkout=config.baseline_checkout), measure()) for _ in range(run_count)]
    baseline, durations = np.array([[row["median (ms)"] / 1e3 for row in pair] for pair in pairs]).T
    speedup = float(np.median(baseline / durations))
    return pairs[-1][1] | summarize_durations(durations) | {"baseline's time / ours": speedup}


def _time_search(
    strain: SimulatedArchive | Path, config: BenchmarkConfig, run_count: int = 1, job_count: int = 1
) -> Row:
    directory = (
        strain.resolve() if isinstance(strain, Path) else strain.write_files(config.directory)
    )
    options = ("--jobs", str(job_count)) if job_count > 1 else ()
    arguments = "search", directory, "--output", _RECORDS_NAME, *options
    row = _time_with_baseline(config, *arguments, run_count=run_count, core_count=job_count)
    seconds = Archive([directory]).duration
    name = f"{seconds:.0f} s, real" if isinstance(strain, Path) else str(strain)
    speed = {"s per s": 1e3 * seconds / row["median (ms)"]}
    return {"command": " ".join(["search", *options]), "input": name} | row | speed


def time_short_commands(config: BenchmarkConfig) -> Iterator[Row]:
    """Time the short commands, and the import of gwpy for comparison."""
    run_count = 1 if config.is_small else 2
    strain, cache = SimulatedArchive(32).write_files(config.directory), config.directory / "cache"
    search = "search", strain, "--output", _RECORDS_NAME
    compare = partial(_time_with_baseline, config, run_count=run_count, cache_directory=cache)
    gwpy_code = "import gwpy.timeseries"
    rows = {gwpy_code: _time_process(gwpy_code, run_count=run_count)}
    for core_count in {1, min(len(AVAILABLE_CORES), 2)}:
        rows[f"search 32 s, cold, cores: {core_count}"] = compare(
            *search, cache_directory=Path("cache"), core_count=core_count
        )
    # This run fills the caches for all later ones.
    rows["demo, cold"] = compare("demo", run_count=1)
    records = config.directory / "demo" / _RECORDS_NAME
    rows["demo"] = compare("demo", "--output", records.parent, "--overwrite")
    for name, arguments in {
        "search 32 s": search,
        "estimate": ("estimate", strain, "--gps", START + MERGER_OFFSET),
        "report, of the demo": ("report", records, "--page", "page.html"),
        "gracedb, of the demo": ("gracedb", records),
        "--help": ("--help",),
    }.items():
        rows[name] = _time_process(_CHIRPWATCH_CODE, *arguments, cache_directory=cache)
    for name, row in rows.items():
        ratio = row["median (ms)"] / rows[gwpy_code]["median (ms)"]
        yield {"command": name} | row | {"times gwpy's import": ratio}


def time_input_formats(config: BenchmarkConfig) -> Iterator[Row]:
    """Time the search command on each kind of input."""
    run_count, seconds = (1, 64) if config.is_small else (3, 1200)
    yield _time_search(SimulatedArchive(32), config, run_count + 2)
    for sample_rate in (4096, 16384):
        for file_format in ("HDF5", "GWF"):
            yield _time_search(
                SimulatedArchive(seconds, sample_rate, file_format), config, run_count
            )
    yield _time_search(SimulatedArchive(seconds, is_glitchy=True), config, run_count)
    if config.real_strain:
        yield _time_search(config.real_strain, config, run_count)


def time_long_search(config: BenchmarkConfig) -> Iterator[Row]:
    """Time a tenth of a long search, and all of it on one and two cores."""
    seconds = 700 if config.is_small else 36_000
    _time_search(SimulatedArchive(32), config)
    yield _time_search(SimulatedArchive(seconds // 10), config)
    for job_count in (1, 2)[: len(AVAILABLE_CORES)]:
        yield _time_search(SimulatedArchive(seconds), config, job_count=job_count)
