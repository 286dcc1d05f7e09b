"""The `report` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from chirpwatch.stream.cli import options
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.outputs.record_file import check_writable
from chirpwatch.stream.settings import DEFAULTS, Settings

logger = logging.getLogger(__name__)


def report(
    records: options.Records,
    # In a settings file it is `page`, since `output` there names the records.
    page: Annotated[
        Path | None,
        typer.Option("--page", "--output", help="The page to write.", show_default="FILE.html"),
    ] = None,
    overwrite: options.Overwrite = False,
    id: Annotated[
        list[str] | None,
        typer.Option(help="A trigger to draw.", show_default="the most significant"),
    ] = None,
    alert_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The events' samples.", show_default="alerts beside FILE"),
    ] = None,
    screen: options.Screen = DEFAULTS.screen,
    estimator: options.Estimator = DEFAULTS.estimator,
    bank: options.BankFile = DEFAULTS.bank,
    config: options.Config = None,
) -> None:
    """Write one HTML page: the time that was analyzed, and each trigger with its figures."""
    from chirpwatch.stream.report.html_report import write_report

    if page is None and EventDataStore.from_records_path(records).directory is None:
        raise InputError(f"{records} is not a regular file: specify the page with --page")
    page = page or records.with_suffix(".html")
    options.check_not_input(page, [records])
    check_writable(page, overwrite)
    if alert_dir and not alert_dir.is_dir():
        logger.warning("--alert-dir %s is not a directory, so it gives no samples", alert_dir)
    settings = Settings(screen=screen, estimator=estimator, bank=bank)
    write_report(page, records, settings, id or (), alert_dir or records.parent / "alerts")
