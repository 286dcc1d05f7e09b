"""Kafka clients with this project's settings, which raise InputError on failure."""

import logging
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaError, KafkaTimeoutError

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.messaging.kafka_security import KafkaSecurityConfig

CONNECT_TIMEOUT_MS = 5000
DELIVERY_TIMEOUT_MS = 120_000
READ_TIMEOUT_SECONDS = 30

_DISCONNECT_REASON = "it disconnects, as when it requires TLS, or refuses a certificate or password"


@dataclass(frozen=True)
class KafkaClientFactory:
    """Creates clients of the brokers at `address`: HOST:PORT, or a comma-separated list."""

    address: str
    security: KafkaSecurityConfig = field(default_factory=KafkaSecurityConfig)

    def __str__(self) -> str:
        return self.address

    def create_consumer(self, **settings: Any) -> KafkaConsumer:
        """Return a connected consumer, with further kafka-python `settings`."""
        return self._create_client(
            KafkaConsumer,
            enable_auto_commit=False,
            allow_auto_create_topics=False,
            # The default skips to the end, silently, when the position falls out of retention.
            auto_offset_reset="earliest",
            # Other requests, and a resumed topic, queue behind a fetch that waits for data.
            fetch_max_wait_ms=100,
            metrics_enabled=False,
            **settings,
        )

    def create_admin_client(self) -> KafkaAdminClient:
        """Return a connected admin client."""
        return self._create_client(KafkaAdminClient)

    def create_producer(self, topics: Iterable[str]) -> KafkaProducer:
        """Return a producer that has the metadata of `topics`, so that its first send is fast."""
        producer = self._create_client(
            KafkaProducer,
            acks="all",
            linger_ms=0,
            max_block_ms=2 * CONNECT_TIMEOUT_MS,
            delivery_timeout_ms=DELIVERY_TIMEOUT_MS,
            metrics_enabled=False,
        )
        try:
            for topic in topics:
                check_topic_name(topic)
                with wrap_kafka_errors(f"topic {topic} is missing or not writable at {self}"):
                    producer.partitions_for(topic)
        except InputError:
            force_close_producer(producer)
            raise
        return producer

    def read_topic(self, topic: str, next_offsets: dict[int, int]) -> Iterator[bytes]:
        """Yield the values of an existing `topic` up to its end, and advance `next_offsets`.

        `next_offsets` are by partition. A partition without one is read from its start.
        """
        with (
            self.create_consumer() as consumer,
            wrap_kafka_errors(f"cannot read topic {topic} at {self}"),
        ):
            partitions = [TopicPartition(topic, n) for n in consumer.partitions_for_topic(topic)]
            if not partitions:
                raise KafkaTimeoutError
            consumer.assign(partitions)
            ends, last_received_time = consumer.end_offsets(partitions), time.monotonic()
            for part, end in ends.items():
                # An offset past the end is that of a topic which was deleted and created again.
                if 0 < (offset := next_offsets.get(part.partition, 0)) <= end:
                    consumer.seek(part, offset)
            while any((consumer.position(part, 1000) or 0) < end for part, end in ends.items()):
                for part, records in consumer.poll(timeout_ms=100).items():
                    for record in records:
                        yield record.value or b""
                        next_offsets[part.partition] = record.offset + 1
                    last_received_time = time.monotonic()
                if time.monotonic() - last_received_time > READ_TIMEOUT_SECONDS:
                    raise KafkaTimeoutError

    def _create_client(self, client_class: type, **settings: Any) -> Any:
        servers = [server.strip() for server in self.address.split(",")]
        if "@" in self.address:
            raise InputError("--bootstrap-servers takes no user or password: see --sasl-user")
        if not all(re.fullmatch(r"[^/\s]+:\d{1,5}|[^/\s:]+", server) for server in servers):
            raise InputError(f"--bootstrap-servers takes HOST:PORT, not {self.address!r}")
        with _capture_connection_errors() as reasons:
            try:
                return client_class(
                    bootstrap_servers=servers,
                    bootstrap_timeout_ms=CONNECT_TIMEOUT_MS,
                    reconnect_backoff_max_ms=1000,
                    **self.security.build_client_settings(),
                    **settings,
                )
            except KafkaError as error:
                raise InputError(
                    f"no Kafka broker answers at {self}; check --bootstrap-servers, and the TLS and"
                    f" SASL options ({reasons[0] if reasons else type(error).__name__})"
                ) from error


@contextmanager
def _capture_connection_errors() -> Iterator[list[str]]:
    """Collect the reasons for failed connections: kafka-python logs them, and raises a timeout."""
    reasons: list[str] = []

    def capture_reason(record: logging.LogRecord) -> bool:
        if reason := re.search(r"connection to \S+ failed: (.*) \(backoff", record.getMessage()):
            # The client discards the broker's last reply if it arrives with the disconnection.
            reasons.append(_DISCONNECT_REASON if "socket disconnected" in reason[1] else reason[1])
        return False

    kafka_logger = logging.getLogger("kafka.net.manager")
    kafka_logger.setLevel(logging.WARNING)
    kafka_logger.addFilter(capture_reason)
    try:
        yield reasons
    finally:
        kafka_logger.setLevel(logging.NOTSET)
        kafka_logger.removeFilter(capture_reason)


def force_close_producer(producer: KafkaProducer) -> None:
    """Close `producer` immediately, and discard the records that it has not sent."""
    try:
        producer.close(timeout=0)
    except KafkaTimeoutError:
        # With records pending, `close` raises before it stops the thread that retries them.
        producer._sender.force_close()


def check_topic_name(topic: str) -> None:
    """Raise InputError unless Kafka accepts `topic` as a name."""
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic) or topic in (".", ".."):
        raise InputError(
            f"{topic!r} is not a valid topic name: use letters, digits, '.', '_' and '-'"
        )


@contextmanager
def wrap_kafka_errors(message: str) -> Iterator[None]:
    """Convert a KafkaError into an InputError that starts with `message`."""
    try:
        yield
    except KafkaError as error:
        raise InputError(f"{message} ({type(error).__name__})") from error
