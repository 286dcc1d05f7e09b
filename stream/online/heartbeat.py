"""The status that a run reports on the status topic and at /health."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Literal

from kafka.errors import KafkaError
from pydantic import BaseModel, ConfigDict, Field

from chirpwatch.stream.messaging.kafka_clients import KafkaClientFactory, force_close_producer

logger = logging.getLogger(__name__)

HEARTBEAT_INTERVAL_SECONDS = 5.0

Role = Literal["starting", "standby", "active", "stopped"]


class DetectorStatus(BaseModel):
    """`state` is "quiet" while a detector is analyzed, and "blind" while it is not.

    `cause` is the reason for "blind". `gpstime` is the end of the processed data.
    """

    state: Literal["quiet", "blind"]
    cause: str | None
    gpstime: float | None
    range_mpc: float | None


class Heartbeat(BaseModel):
    """`lag` is the age in seconds of the current frame. A healthy run has no `problems`."""

    model_config = ConfigDict(serialize_by_alias=True)

    version: Literal[1] = Field(default=1, alias="schema")
    kind: Literal["heartbeat"] = "heartbeat"
    instance: str
    time: datetime
    role: Role
    problems: list[str]
    lag: float
    undelivered_records: int
    background_seconds: dict[str, float]
    detectors: dict[str, DetectorStatus]


@contextmanager
def send_heartbeats(
    client_factory: KafkaClientFactory, topic: str, build_heartbeat: Callable[[], Heartbeat]
) -> Iterator[None]:
    """Send heartbeats to `topic` during the block, and a final one after it.

    A thread sends them, so that they continue if the search is blocked.
    """
    producer, closed = client_factory.create_producer([topic]), threading.Event()

    def send_heartbeat() -> None:
        heartbeat = build_heartbeat()
        key, value = heartbeat.instance.encode(), heartbeat.model_dump_json().encode()
        try:
            producer.send(topic, value, key=key).get()
        except KafkaError as error:
            reason = type(error).__name__
            logger.warning("A heartbeat was not delivered to topic %s (%s)", topic, reason)

    def run_send_loop() -> None:
        send_heartbeat()
        while not closed.wait(HEARTBEAT_INTERVAL_SECONDS):
            send_heartbeat()
        send_heartbeat()

    thread = threading.Thread(target=run_send_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        closed.set()
        thread.join(2)
        force_close_producer(producer)
