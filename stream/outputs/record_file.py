"""Reading and writing files of records, as one JSON object per line."""

import codecs
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from chirpwatch.kernels.storage import open_atomic
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.records import Estimate, Record, Trigger, parse_record

logger = logging.getLogger(__name__)

_MAX_LINE_BYTES = 2**20
_RECORD_PREFIX = b'{"schema":'


@dataclass(frozen=True)
class Event:
    """The records of one id. `record` is the trigger, or the estimate if there is no trigger."""

    record: Record
    estimate: Estimate | None

    @property
    def trigger(self) -> Trigger | None:
        """The trigger, if the event has one."""
        return self.record if isinstance(self.record, Trigger) else None


def group_events(records: Iterable[Record]) -> list[Event]:
    """Return the events in time order. The first of duplicate records is used."""
    triggers: dict[str, Record] = {}
    estimates: dict[str, Estimate] = {}
    for record in records:
        if isinstance(record, Trigger):
            triggers.setdefault(record.id, record)
        else:
            estimates.setdefault(record.id, record)
    events = (Event(record, estimates.get(id_)) for id_, record in (estimates | triggers).items())
    return sorted(events, key=lambda event: event.record.gpstime)


def read_events(path: Path) -> list[Event]:
    """Return the events of a records file in time order. A partial last line is skipped."""
    return group_events(record for record, _ in read_lines(path))


def read_lines(path: Path) -> Iterator[tuple[Record, int]]:
    """Yield each record, with the byte offset at which its JSON text ends."""
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(partial(file.readline, _MAX_LINE_BYTES), b""), 1):
            # After a power failure, bytes that had not reached the disk read as zeros.
            text = line.rstrip(b"\0").rstrip()
            end_offset, offset = offset + len(text), offset + len(line)
            if not (text := text.removeprefix(codecs.BOM_UTF8)):
                continue
            try:
                yield parse_record(text), end_offset
            except ValidationError as error:
                details = error.errors()[0]
                is_last = not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES
                is_partial = (
                    details["type"] == "json_invalid"
                    and "trailing characters" not in details["msg"]
                    and _RECORD_PREFIX.startswith(text[: len(_RECORD_PREFIX)])
                )
                if not (is_last and is_partial):
                    cause = ": ".join([*map(str, details["loc"][1:]), details["msg"]])
                    raise InputError(
                        f"{path}, line {number} is not a record in UTF-8 JSON ({cause})"
                    ) from error
                logger.warning("%s, line %d is incomplete and is skipped", path, number)


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device, including /dev/stdout redirected to a file."""
    parent = path.absolute().parent
    is_device = parent in (Path("/dev"), Path("/dev/fd")) or parent.is_relative_to("/proc")
    return is_device or (path.exists() and not path.is_file())


def check_writable(path: Path | None, overwrite: bool) -> None:
    """Raise InputError if the output `path` cannot be written. The file is not modified."""
    if path is None:
        return
    if path.is_dir():
        raise InputError(f"{path} is a directory; specify a file")
    if path.is_file() and not overwrite:
        raise InputError(f"{path} exists; specify another file or pass --overwrite")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its directory is missing, or it is read-only")


def encode_line(record: Record) -> bytes:
    """Return `record` as a line of a records file."""
    return f"{record.to_json()}\n".encode()


def write_records(records: Iterable[Record], path: Path | None, overwrite: bool) -> None:
    """Write all `records` to `path`, unless it is None. A regular file is replaced atomically."""
    if path is None:
        return
    check_writable(path, overwrite)
    try:
        with path.open("wb") if is_stream(path) else open_atomic(path.resolve()) as file:
            file.writelines(map(encode_line, records))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
