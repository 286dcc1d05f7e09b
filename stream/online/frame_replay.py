"""Replay of archived strain to Kafka, as the sites send live frames."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.core.strain import StrainBlock
from chirpwatch.stream.messaging.kafka_clients import KafkaClientFactory, wrap_kafka_errors
from chirpwatch.stream.simulation.injections import Injection, add_injections
from chirpwatch.stream.sources.archive.archive import Archive
from chirpwatch.stream.sources.frame_codec import encode_frame
from chirpwatch.stream.sources.live.fragments import fragment_frame
from chirpwatch.stream.sources.live.kafka_source import (
    REPLAY_HEADER,
    REPLAY_START_HEADER,
    check_frame_topics,
)

logger = logging.getLogger(__name__)


def iterate_site_frames(
    archive: Archive, injections: Sequence[Injection] = ()
) -> Iterator[tuple[int, dict[str, bytes]]]:
    """Yield each GPS second that the archive overlaps, with its GWF frame for each detector."""
    rates = dict(archive.sample_rates)
    stream = add_injections(archive.iterate_blocks(1), injections)
    for gps, group in groupby(stream, key=lambda block: block.start // TICKS_PER_SECOND):
        blocks = list(group)
        frames = {}
        for detector in archive.detectors:
            if detector_blocks := [block for block in blocks if block.detector == detector]:
                strains = (block for block in detector_blocks if isinstance(block, StrainBlock))
                rates[detector] = next((block.rate for block in strains), rates[detector])
                frames[detector] = encode_frame(detector_blocks, rates[detector])
        yield gps, frames


def replay_archive(
    archive: Archive,
    client_factory: KafkaClientFactory,
    topics: Mapping[str, str],
    speed: float = 1.0,
    progress_callback: Callable[[float], object] = lambda _: None,
    injections: Sequence[Injection] = (),
) -> int:
    """Send `archive` at `speed` times real time (0 is unlimited), and return the seconds sent.

    `progress_callback` is called with the seconds delivered so far, up to `archive.duration`.
    `injections` are added to the strain at their own amplitudes.
    """
    check_frame_topics(topics)
    if not speed >= 0:
        raise InputError(f"--speed must be 0 or more, not {speed:g}")
    sent_topics = {name: topics[name] for name in archive.detectors if name in topics}
    if not sent_topics:
        detector = archive.detectors[0]
        raise InputError(f"the files contain only {detector}; specify --topic {detector}=NAME")
    for detector in sorted(topics.keys() ^ set(archive.detectors)):
        reason = "no file contains it" if detector in topics else "it has no --topic"
        logger.warning("%s is not replayed: %s", detector, reason)

    frame_count = 0
    with (
        client_factory.create_producer(sent_topics.values()) as producer,
        wrap_kafka_errors(f"frames were not delivered to {client_factory}"),
    ):
        start_time = time.monotonic()
        for gps, frames in iterate_site_frames(archive, injections):
            if speed:
                time.sleep(max(0.0, start_time + frame_count / speed - time.monotonic()))
            deliveries = []
            for detector in sent_topics.keys() & frames.keys():
                for index, record in enumerate(fragment_frame(frames[detector], gps, frame_count)):
                    headers = [REPLAY_START_HEADER if frame_count == index == 0 else REPLAY_HEADER]
                    future = producer.send(topics[detector], record, headers=headers, partition=0)
                    deliveries.append(future)
            for delivery in deliveries:
                delivery.get()
            frame_count += 1
            progress_callback(min(frame_count, archive.duration))
    return frame_count
