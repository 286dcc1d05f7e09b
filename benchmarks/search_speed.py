"""The speed of the whole pipeline in this process, excluding imports."""

import time
from collections.abc import Iterator

import numpy as np
from peers import time_peers
from strain_files import START, SimulatedArchive
from timing import BenchmarkConfig, Row, measure_durations, summarize_durations

from chirpwatch.kernels.storage import get_cache_directory
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.offline.archive_search import search_archive
from chirpwatch.stream.pipeline.pipeline import Pipeline
from chirpwatch.stream.search.template_bank import TemplateBank
from chirpwatch.stream.settings import DEFAULTS
from chirpwatch.stream.simulation.injections import Injection, simulate_strain, split_into_blocks
from chirpwatch.stream.sources.archive.archive import Archive


def time_searches(config: BenchmarkConfig) -> Iterator[Row]:
    """Time the two-detector search from files to records, and a part of each peer's search."""
    # PyCBC filters only the circular templates.
    bank, strain = TemplateBank.load(), SimulatedArchive(32 if config.is_small else 3600)
    template_ids = np.arange(0, bank.circular_template_count, 100 if config.is_small else 1)
    spectra = np.vstack([bank.compute_spectra(ids, 16) for ids in np.array_split(template_ids, 32)])
    parameters, cache_directory = bank.parameters[template_ids], str(get_cache_directory())
    results = time_peers(
        "searches",
        config,
        templates=spectra,
        parameters=parameters,
        cache_directory=cache_directory,
    )
    directory = strain.write_files(config.directory)
    durations = measure_durations(
        lambda: search_archive(Archive([directory]), DEFAULTS), config.min_seconds
    )
    results.insert(0, {"peer": "Chirpwatch", "seconds": strain.seconds, "times": durations})
    for result in results:
        result["speed"] = result["seconds"] / np.median(result["times"])
    for name in dict.fromkeys(result["peer"] for result in results):
        fastest = max((row for row in results if row["peer"] == name), key=lambda row: row["speed"])
        yield (
            {"code": name, "data (s)": fastest["seconds"]}
            | summarize_durations(fastest["times"])
            | {"s per s": fastest["speed"], "ours is": results[0]["speed"] / fastest["speed"]}
        )


def time_live_records(config: BenchmarkConfig) -> Iterator[Row]:
    """Time the pipeline from receiving a 16 kHz frame to returning each record."""
    first_offset, duration = (20, 40) if config.is_small else (140, 560)
    offsets = range(first_offset, duration - 12, 8)
    injections = [Injection(START + offset + offset / 77, 36, 29, 15) for offset in offsets]
    blocks = split_into_blocks(simulate_strain(START, duration, injections, 16384), START, 16384)
    pipeline, input_times = Pipeline(SEARCH_DETECTORS), []
    pipeline.warm_up()
    latencies: dict[str, list[float]] = {"trigger": [], "estimate": []}
    timed_blocks = (input_times.append(time.perf_counter()) or block for block in blocks)
    for record in pipeline.process(timed_blocks):
        latencies[record.kind].append(time.perf_counter() - input_times[-1])
    for kind, values in latencies.items():
        yield {"record": kind} | summarize_durations(values)
