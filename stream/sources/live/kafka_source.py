"""Live frames from the detectors' Kafka topics."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from kafka import TopicPartition
from kafka.errors import KafkaTimeoutError

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.messaging.kafka_clients import (
    KafkaClientFactory,
    check_topic_name,
    wrap_kafka_errors,
)
from chirpwatch.stream.sources.channels import check_detectors
from chirpwatch.stream.sources.live.frame_source import FrameSource, ResumeOffsets, SourceConfig

logger = logging.getLogger(__name__)

REPLAY_START_HEADER, REPLAY_HEADER = ("chirpwatch-replay", b"start"), ("chirpwatch-replay", b"")
"""The Kafka headers of a replay's first record in each topic, and of its other records."""

_POLL_TIMEOUT_MS = 100
_OFFSETS_TIMEOUT_MS = 1000
_PROBE_INTERVAL_SECONDS = 2.0


def check_frame_topics(topics: Mapping[str, str]) -> None:
    """Raise InputError unless `topics` gives each detector a valid, separate topic."""
    check_detectors("--topic", topics)
    if not topics or len(set(topics.values())) < len(topics):
        raise InputError("each detector needs a separate topic: --topic H1=NAME --topic L1=NAME")
    for topic in topics.values():
        check_topic_name(topic)


class KafkaSource(FrameSource):
    """Reads partition 0 of each of `topics`, which are by detector."""

    def __init__(
        self,
        client_factory: KafkaClientFactory,
        topics: Mapping[str, str],
        config: SourceConfig,
        resume_offsets: ResumeOffsets,
    ) -> None:
        check_frame_topics(topics)
        super().__init__(topics, config, resume_offsets)
        self._partitions = {name: TopicPartition(topic, 0) for name, topic in topics.items()}
        self._error_message = f"cannot read {', '.join(topics.values())} at {client_factory}"
        self._last_contact_time, self._last_outage_time = time.monotonic(), -math.inf
        with ExitStack() as cleanup, wrap_kafka_errors(self._error_message):
            self._consumer = cleanup.enter_context(client_factory.create_consumer())
            self._seek_to_start()
            cleanup.pop_all()

    def close(self) -> None:
        """Close the consumer."""
        self._consumer.close()

    def _seek_to_start(self) -> None:
        existing_topics = self._consumer.topics()
        self._consumer.assign(list(self._partitions.values()))
        for detector, partition in self._partitions.items():
            exists = partition.topic in existing_topics
            start, end = self._find_offset_range(detector) if exists else (0, 0)
            if start == end:
                name = partition.topic + ("" if exists else ", which does not exist yet")
                logger.info("Waiting for %s frames on topic %s", detector, name)
            self._consumer.seek(partition, start)
            self._positions[detector].offset = start

    def _find_offset_range(self, detector: str) -> tuple[int, int]:
        """Return the offset to start at, and the topic's end offset."""
        consumer, partition = self._consumer, self._partitions[detector]
        if len(consumer.partitions_for_topic(partition.topic)) > 1:
            logger.warning("Only partition 0 of topic %s is read", partition.topic)
        # The end is fetched first, so that a record sent between the two calls is not lost.
        end = consumer.end_offsets([partition])[partition]
        unread_time_ms = round(self._positions[detector].last_read_time * 1000) + 1
        first_unread = consumer.offsets_for_times({partition: unread_time_ms})[partition]
        start = first_unread.offset if first_unread else end
        if resumed := self._resumed.get(detector):
            oldest = consumer.beginning_offsets([partition])[partition]
            if resumed.offset < oldest:
                message = "Topic %s has deleted %d records that were still needed"
                logger.warning(message, partition.topic, oldest - resumed.offset)
            start = max(oldest, min(start, resumed.offset))
        return start, end

    def _poll_frames(self, detectors: list[str]) -> bool:
        for detector, partition in self._partitions.items():
            (self._consumer.resume if detector in detectors else self._consumer.pause)(partition)
        with wrap_kafka_errors(self._error_message):
            batches = self._consumer.poll(timeout_ms=_POLL_TIMEOUT_MS)
        now = time.monotonic()
        for detector, partition in self._partitions.items():
            for record in batches.get(partition, ()):
                self._queue_record(detector, record, now)
        if batches:
            self._last_contact_time = now
        elif now - self._last_contact_time > _PROBE_INTERVAL_SECONDS:
            # A poll does not report an outage, which must not count against a detector's deadline.
            self._probe_broker()
            self._last_contact_time = time.monotonic()
        return bool(batches)

    def _queue_record(self, detector: str, record: Any, received_time: float) -> None:
        self._positions[detector].offset = record.offset + 1
        self._positions[detector].last_read_time = produced_time = record.timestamp / 1000
        is_start = REPLAY_START_HEADER in record.headers
        is_replay = is_start or REPLAY_HEADER in record.headers
        frames = self._decoders[detector].push_record(
            record.value or b"", produced_time, received_time, is_start, record.offset, is_replay
        )
        self.synchronizer.add_frames(frames)

    def _has_backlog(self, detector: str) -> bool:
        return bool(self._count_unread_records(detector))

    def _is_drained(self, detector: str) -> bool:
        unread_count = self._count_unread_records(detector)
        if unread_count is None:
            if not self._probe_broker():
                return False
            # The broker may have just recovered. If not, this topic is missing or unavailable.
            unread_count = self._count_unread_records(detector) or 0
        # After an outage, the producers get a full deadline to reconnect.
        seconds_since_outage = time.monotonic() - self._last_outage_time
        return unread_count <= 0 and seconds_since_outage >= self._config.deadline

    def _probe_broker(self) -> bool:
        """Return whether the broker answers for any nonempty topic, and record an outage if not."""
        detectors = [name for name in self._search_detectors if self._positions[name].offset]
        if any(self._count_unread_records(detector) is not None for detector in detectors):
            return True
        if detectors:
            self._last_outage_time = time.monotonic()
        return False

    def _count_unread_records(self, detector: str) -> int | None:
        """Return the consumer lag in records, or None if the broker does not answer."""
        partition = self._partitions[detector]
        with wrap_kafka_errors(self._error_message):
            try:
                end = self._consumer.end_offsets([partition], _OFFSETS_TIMEOUT_MS)[partition]
            except KafkaTimeoutError:
                return None
            position = self._consumer.position(partition, _OFFSETS_TIMEOUT_MS)
        return None if position is None else end - position
