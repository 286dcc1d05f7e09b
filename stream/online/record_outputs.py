"""Idempotent outputs: files and topics that get each record or notice once."""

import json
import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from kafka import KafkaProducer
from pydantic import ValidationError

from chirpwatch.stream.alerts.alert import NO_REVISION, Alert, Revision, get_revision
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.messaging.kafka_clients import (
    KafkaClientFactory,
    force_close_producer,
    wrap_kafka_errors,
)
from chirpwatch.stream.outputs.record_file import encode_line, read_lines
from chirpwatch.stream.records import Record, parse_record

MAX_RECENT_RECORDS = 40


def _get_keys(record: Record) -> set[tuple[str, str | float]]:
    return {(record.kind, record.id), (record.kind, record.gpstime)}


class RecordIndex:
    """The keys of the records in an output. `recent_records` are the last records added."""

    def __init__(self) -> None:
        self.recent_records: deque[Record] = deque(maxlen=MAX_RECENT_RECORDS)
        self._keys: set[tuple[str, str | float]] = set()

    def __contains__(self, record: Record) -> bool:
        # An event that is analyzed twice in a row gets a new id, but has the same GPS time.
        return not self._keys.isdisjoint(_get_keys(record))

    def contains_id(self, record: Record) -> bool:
        """Return whether the id of `record` is present, with any GPS time."""
        return (record.kind, record.id) in self._keys

    def contains_exactly(self, record: Record) -> bool:
        """Return whether both the id and the GPS time of `record` are present."""
        return self._keys >= _get_keys(record)

    def add(self, record: Record) -> None:
        """Add `record`, unless it is a duplicate."""
        if record not in self:
            self._keys |= _get_keys(record)
            self.recent_records.append(record)

    def add_json(self, text: bytes) -> None:
        """Add the record in `text`. Another program's message is ignored."""
        with suppress(ValidationError):
            self.add(parse_record(text))


class AlertIndex:
    """Each event's latest revision in an output. It contains the alerts up to that revision."""

    def __init__(self) -> None:
        self._revisions: dict[str, Revision] = {}

    def __contains__(self, alert: Alert) -> bool:
        revision = self._revisions.get(alert.notice["superevent_id"], NO_REVISION)
        return revision >= get_revision(alert.notice)

    def add_json(self, text: bytes) -> None:
        """Add the notice in `text`. Another program's message is ignored."""
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            notice = json.loads(text)
            self._revisions[notice["superevent_id"]] = get_revision(notice)


class RecordFile:
    """Appends records to the file or stream at `path`. Each is on the disk when `write` returns.

    Unless `overwrite` is set, the records that the file already has are added to `index`, and a
    partial last line is truncated. A file with other text raises InputError and is not modified.
    """

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.name, self.index = str(path), RecordIndex()
        end_offset = 0
        if path.is_file() and not overwrite:
            try:
                for record, end_offset in read_lines(path):  # noqa: B007
                    self.index.add(record)
            except InputError as error:
                raise InputError(f"{error}; specify another file or pass --overwrite") from error
        # Unbuffered, so that a full disk fails `write` and not `close`.
        self._file = path.open("a+b" if end_offset else "ab", buffering=0)
        self._is_regular_file = path.is_file()
        self._pending_bytes = b""
        if end_offset:
            has_newline = os.pread(self._file.fileno(), 1, end_offset) == b"\n"
            end_offset += has_newline
            self._pending_bytes = b"" if has_newline else b"\n"
        if self._is_regular_file:
            self._file.truncate(end_offset)

    def write(self, record: Record) -> None:
        """Append `record` unless the file has it. After an OSError, call this again to continue."""
        if record not in self.index:
            self.index.add(record)
            self._pending_bytes += encode_line(record)
        while self._pending_bytes:
            self._pending_bytes = self._pending_bytes[self._file.write(self._pending_bytes) :]
        if self._is_regular_file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        """Close the file, and discard the rest of a failed write."""
        self._file.close()


class OutputTopic[Index: RecordIndex | AlertIndex]:
    """Publishes each message once, across restarts and outages, by reading `topic` into `index`.

    The messages are records or alerts, as `index` determines. The Kafka key is the trigger's id.
    """

    def __init__(self, client_factory: KafkaClientFactory, topic: str, index: Index) -> None:
        self.name, self.index = f"topic {topic}", index
        self._client_factory, self._topic = client_factory, topic
        self._next_offsets: dict[int, int] = {}
        self._producer: KafkaProducer | None = self._connect()

    def _connect(self) -> KafkaProducer:
        """Read what is new in the topic, and return a new producer for it."""
        producer = self._client_factory.create_producer([self._topic])
        try:
            for value in self._client_factory.read_topic(self._topic, self._next_offsets):
                self.index.add_json(value)
        except InputError:
            force_close_producer(producer)
            raise
        return producer

    def write(self, message: Any) -> None:
        """Publish `message` unless the topic has it. Return once the broker acknowledges it."""
        producer = self._producer = self._producer or self._connect()
        if message in self.index:
            return
        key = message.event_id if isinstance(message, Alert) else message.id
        value = message.to_json().encode()
        try:
            with wrap_kafka_errors(f"record {key} was not delivered"):
                metadata = producer.send(self._topic, value, key=key.encode()).get()
        except InputError:
            # The message may have arrived nonetheless, so the next write reads the topic.
            self.close()
            raise
        self.index.add_json(value)
        self._next_offsets[metadata.partition] = metadata.offset + 1

    def close(self) -> None:
        """Disconnect. A later `write` reconnects."""
        producer, self._producer = self._producer, None
        if producer:
            force_close_producer(producer)
