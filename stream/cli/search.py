"""The `search` command."""

import logging
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from chirpwatch.stream.alerts.alert import build_alert
from chirpwatch.stream.alerts.alert_directory import AlertDirectory
from chirpwatch.stream.cli import options
from chirpwatch.stream.cli.console import make_progress_bar
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.segment_tracker import StateSegment
from chirpwatch.stream.offline.archive_search import OfflineConfig, search_archive
from chirpwatch.stream.offline.chunk_scheduler import ANALYSIS_CHUNK_TICKS
from chirpwatch.stream.offline.executor import open_executor
from chirpwatch.stream.offline.search_interval import SearchInterval
from chirpwatch.stream.outputs import mlgwsc
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.outputs.formatting import format_unsearched_time, print_records
from chirpwatch.stream.outputs.interrupts import defer_interrupts
from chirpwatch.stream.outputs.record_file import check_writable, is_stream, write_records
from chirpwatch.stream.posterior.sampler_pool import SamplerPool
from chirpwatch.stream.settings import DEFAULTS, Settings
from chirpwatch.stream.sources.archive.archive import Archive
from chirpwatch.stream.sources.archive.file_discovery import READER_MODULES, get_file_format

logger = logging.getLogger(__name__)

EVENT_HALF_WIDTH_SECONDS = 16
"""The time searched on each side of an --event. Recent events come in files of over an hour."""


@contextmanager
def _sample_alerts(alerts: AlertDirectory, jobs: int) -> Iterator[None]:
    """After the block, wait for the posterior samples of `alerts`."""
    with SamplerPool(alerts, jobs) as pool:
        yield
        with make_progress_bar() as bar:
            task = bar.add_task("Sampling", total=(total := pool.pending_count))
            while not pool.drain(timeout=0.2):
                bar.update(task, completed=total - pool.pending_count)


@options.expand_options("settings", options.build_settings)
def search(
    files: options.FilesUnlessEvent = None,
    event: options.Event = None,
    start: Annotated[
        str | None, typer.Option(metavar="TIME", help="Find mergers from this GPS or UTC time.")
    ] = None,
    end: Annotated[
        str | None, typer.Option(metavar="TIME", help="Find mergers before this GPS or UTC time.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            help="A file for the records as JSON lines, or FILE.hdf for MLGWSC-1's format."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    alert_dir: options.AlertPath = None,
    channel: options.Channels = None,
    max_far: Annotated[
        float | None,
        typer.Option(help=options.MAX_FAR_HELP, show_default="1/hour, or 1/minute into FILE.hdf"),
    ] = None,
    *,
    settings: Settings,
    background: Annotated[
        Path | None, typer.Option(help="A file of background to start from, and to add to.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes on this machine.")] = 1,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask cluster that sees the files.")
    ] = None,
    config: options.Config = None,
) -> None:
    """Search archived strain for mergers."""
    is_challenge = output is not None and get_file_format(output) == READER_MODULES[".hdf5"]
    if max_far is None:
        max_far = mlgwsc.MAX_FAR if is_challenge else DEFAULTS.max_far
    settings = Settings.model_validate(dict(settings) | {"max_far": max_far})
    interval = SearchInterval.parse(start, end)
    channels = options.parse_detector_assignments("--channel", channel)
    check_writable(output, overwrite)
    check_writable(background, overwrite=True)
    if output and background and output.resolve() == background.resolve():
        raise InputError("--output and --background name the same file")
    if alert_dir and is_challenge:
        raise InputError(f"--alert-dir needs estimates, which --output {output} leaves out")
    alerts = AlertDirectory(alert_dir, overwrite) if alert_dir else None
    event_time, files = options.resolve_input_files(files, event)
    if event_time and interval == SearchInterval():
        interval = SearchInterval(
            event_time - EVENT_HALF_WIDTH_SECONDS, event_time + EVENT_HALF_WIDTH_SECONDS
        )
    archive = Archive(files, channels, include_snr_only=True, gps_range=interval.padded)
    options.check_not_input(output, [*files, *archive.paths])
    archive = interval.crop_archive(archive)
    if is_challenge:
        mlgwsc.check_detectors(archive.detectors)
    checkpoint_root = None
    if output and not is_stream(output) and archive.end - archive.start > ANALYSIS_CHUNK_TICKS:
        checkpoint_root = output.with_name(f".{output.name}.chirpwatch-parts")
    channels_checksum = zlib.crc32(repr(sorted(channels.items())).encode())
    input_key = f"{archive.compute_fingerprint()}-{channels_checksum:08x}"
    segments: list[StateSegment] = []
    store = EventDataStore.from_records_path(None if is_challenge else output)
    with (
        _sample_alerts(alerts, jobs) if alerts else nullcontext(),
        ExitStack() as commit,
        alerts.defer_writes() if alerts else nullcontext() as add,
        store.stage_replacement() as staged_store,
    ):
        with open_executor(jobs, scheduler) as executor, make_progress_bar() as bar:
            offline_config = OfflineConfig(
                interval,
                executor,
                checkpoint_directory=checkpoint_root / input_key if checkpoint_root else None,
                background=background,
                event_data_store=staged_store,
                on_segments=segments.extend,
                on_update=lambda item: add(build_alert(item, is_test=False)) if add else None,
                has_estimates=not is_challenge,
            )
            advance_bar = partial(bar.advance, bar.add_task("Searching", total=1))
            records = search_archive(archive, settings, advance_bar, offline_config)
        # The records, the evidence and the alerts are replaced together.
        commit.enter_context(defer_interrupts())
        if output and is_challenge:
            count = mlgwsc.write_challenge_file(records, output, overwrite)
            logger.info("Wrote %d two-detector triggers to %s", count, output)
        else:
            print_records(records)
            for line in format_unsearched_time(segments, *interval.get_bounds(archive)):
                print(line)
            write_records(records, output, overwrite)
    if checkpoint_root:
        shutil.rmtree(checkpoint_root)
