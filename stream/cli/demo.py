"""The `demo` command."""

import itertools
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.stream.alerts.alert import build_alert
from chirpwatch.stream.alerts.alert_directory import AlertDirectory
from chirpwatch.stream.cli import options
from chirpwatch.stream.cli.console import make_progress_bar
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.strain import Block
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.outputs.formatting import print_records
from chirpwatch.stream.outputs.interrupts import defer_interrupts
from chirpwatch.stream.outputs.record_file import check_writable, write_records
from chirpwatch.stream.pipeline.pipeline import Pipeline
from chirpwatch.stream.posterior.event_sampling import sample_stored_input
from chirpwatch.stream.records import Record, Trigger
from chirpwatch.stream.settings import DEFAULTS
from chirpwatch.stream.simulation.eccentric import ECCENTRICITY, MASSES, EccentricInjection
from chirpwatch.stream.simulation.injections import Injection, simulate_strain, split_into_blocks

logger = logging.getLogger(__name__)

START_GPS, DURATION_SECONDS, SAMPLE_RATE = 1_400_000_000, 128, 4096
_ECCENTRIC_GPS = START_GPS + 58.6
INJECTIONS = (
    Injection(START_GPS + 40.3, mass1=38, mass2=33, snr=24),
    EccentricInjection(_ECCENTRIC_GPS, *MASSES, snr=24),
    Injection(START_GPS + 75.7, mass1=24, mass2=15, snr=16, spin1=(0, 0, 0.4)),
    Injection(START_GPS + 110.1, mass1=11, mass2=8, snr=15),
)


def _simulate_frames() -> Iterator[Block]:
    from chirpwatch.stream.sources.frame_codec import decode_frame, encode_frame

    strains = simulate_strain(START_GPS, DURATION_SECONDS, INJECTIONS, SAMPLE_RATE)
    for block in split_into_blocks(strains, START_GPS, SAMPLE_RATE):
        yield from decode_frame(encode_frame([block], SAMPLE_RATE), block.detector)


def _search_frames(records_path: Path, alerts: AlertDirectory, overwrite: bool) -> None:
    store, pipeline = EventDataStore.from_records_path(records_path), Pipeline(SEARCH_DETECTORS)
    records: list[Record] = []
    with ExitStack() as commit, alerts.defer_writes() as add, store.stage_replacement() as staged:
        with make_progress_bar() as bar:
            frame_count = DURATION_SECONDS * len(SEARCH_DETECTORS)
            blocks = bar.track(_simulate_frames(), frame_count, description="Searching")
            for result in pipeline.process_events(blocks):
                if isinstance(result, Trigger):
                    records.append(result)
                elif result.estimate:
                    records.append(result.estimate)
                    staged.save_event_strain(result.event_strain)
                    alert = build_alert(result, is_test=True)
                    is_eccentric = abs(result.trigger.gpstime - _ECCENTRIC_GPS) < 1
                    add(alert if is_eccentric else replace(alert, sampler_input=None))
        staged.add_segments(pipeline.segment_tracker.drain())
        commit.enter_context(defer_interrupts())
        print_records(records)
        write_records(records, records_path, overwrite)


def _find_unused_directory() -> Path:
    parent = Path() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
    names = itertools.chain(["demo-output"], (f"demo-output-{n}" for n in itertools.count(2)))
    return next(parent / name for name in names if not os.path.lexists(parent / name))


def demo(
    output: Annotated[
        Path | None,
        typer.Option(help="A directory for the records and the report.", show_default="a new one"),
    ] = None,
    alert_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The alert directory.", show_default="OUTPUT/alerts"),
    ] = None,
    overwrite: options.Overwrite = False,
    config: options.Config = None,
) -> None:
    """Find four mergers in simulated frames, and write alerts and a report. It needs no network."""
    directory = output or _find_unused_directory()
    directory.mkdir(parents=True, exist_ok=True)
    records_path, report_path = directory / "records.jsonl", directory / "report.html"
    for output_path in (records_path, report_path):
        check_writable(output_path, overwrite)
    alerts = AlertDirectory(alert_dir := alert_dir or directory / "alerts", overwrite)
    logger.info("Simulating %d s of H1 and L1 frames, with these mergers:", DURATION_SECONDS)
    for injection in INJECTIONS:
        chirp_mass = compute_chirp_mass(injection.mass1, injection.mass2)
        is_eccentric = isinstance(injection, EccentricInjection)
        orbit = f"eccentricity {ECCENTRICITY}" if is_eccentric else "circular"
        message = "  GPS %.1f, chirp mass %.1f, SNR %g, %s"
        logger.info(message, injection.gps, chirp_mass, injection.snr, orbit)
    _search_frames(records_path, alerts, overwrite)
    logger.info("Wrote the alerts and sky maps to %s. Sampling the eccentric merger", alerts.name)
    for path in alerts.find_sampler_inputs():
        alerts.write_samples(path, data := path.read_bytes(), sample_stored_input(data))
    from chirpwatch.stream.report.html_report import write_report

    write_report(report_path, records_path, DEFAULTS, (), alert_dir, may_sample=False)
