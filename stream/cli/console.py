"""Terminal output for all commands: logging, progress bars and one-line errors."""

import json
import logging
import sys
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum

import typer
from pydantic import ValidationError
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from chirpwatch.stream.core.errors import InputError

messages = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

_STYLES = {logging.WARNING: "yellow", logging.ERROR: "red"}


class LogFormat(StrEnum):
    """The values of --log-format."""

    TEXT = "text"
    JSON = "json"


class _JsonFormatter(logging.Formatter):
    """A logging call adds its keys with `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": super().format(record),
        }
        return json.dumps(line | getattr(record, "fields", {}))


class _ConsoleHandler(logging.Handler):
    """Logs through the console, so that lines appear above a progress bar and not across it."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A log on a full disk must not end a live run.
            messages.print(self.format(record), style=_STYLES.get(record.levelno, ""))


def set_log_format(log_format: LogFormat) -> LogFormat:
    """Format all later log lines as text or as JSON objects. This is an option's callback."""
    for handler in logging.getLogger("chirpwatch").handlers:
        handler.setFormatter(_JsonFormatter() if log_format == LogFormat.JSON else None)
    return log_format


def make_progress_bar() -> Progress:
    """Return a transient progress bar, which is shown only on a terminal."""
    return Progress(
        *Progress.get_default_columns(),
        TimeElapsedColumn(),
        console=messages,
        transient=True,
        redirect_stdout=False,
        disable=not messages.is_terminal,
    )


def _format_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(
            f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()
        )
    return str(error)


def create_app(description: str) -> typer.Typer:
    """Return an application that shows its help if it gets no arguments."""
    return typer.Typer(
        help=description, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )


def run_app(app: typer.Typer) -> None:
    """Run `app` with logging. An input error is logged as one line, with exit status 1."""
    logger = logging.getLogger("chirpwatch")
    logger.addHandler(_ConsoleHandler())
    logger.setLevel(logging.INFO)
    # The Kafka client logs every retry. Final failures are raised as InputError.
    logging.getLogger("kafka").setLevel(logging.CRITICAL)
    try:
        app()
    except (InputError, OSError, ValidationError) as error:
        logger.error("error: %s", _format_error(error))
        sys.exit(1)
