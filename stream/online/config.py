"""The inputs and outputs of a live run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.messaging.kafka_clients import KafkaClientFactory
from chirpwatch.stream.online.checkpoint import get_default_state_directory
from chirpwatch.stream.outputs.record_file import is_stream
from chirpwatch.stream.sources.channels import check_detectors
from chirpwatch.stream.sources.live.arrakis_source import (
    ArrakisSource,
    check_arrakis_options,
    get_arrakis_detectors,
)
from chirpwatch.stream.sources.live.directory_source import DirectorySource
from chirpwatch.stream.sources.live.frame_source import FrameSource, ResumeOffsets, SourceConfig
from chirpwatch.stream.sources.live.kafka_source import KafkaSource, check_frame_topics


@dataclass(frozen=True)
class OnlineConfig:
    """The options of `run`. `topics` and `frame_directories` are by detector."""

    client_factory: KafkaClientFactory
    topics: Mapping[str, str]
    frame_directories: Mapping[str, str]
    arrakis_url: str | None
    source: SourceConfig
    output_topic: str | None
    output: Path | None
    overwrite: bool
    gracedb: Path | None
    alert_topic: str | None
    alert_directory: Path | None
    state: Path | None
    background: Path | None
    group: str | None
    status_topic: str | None
    listen: str | None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.topics, self.frame_directories, self.arrakis_url))) != 1:
            raise InputError(
                "specify one input: --topic H1=NAME, --frame-dir H1=DIR or --arrakis URL"
            )
        if self.arrakis_url:
            check_arrakis_options(self.arrakis_url, self.source)
        if self.topics:
            check_frame_topics(self.topics)
        check_detectors("--frame-dir", self.frame_directories)
        if not (self.output_topic or self.output):
            raise InputError("specify an output: --output-topic NAME or --output FILE")
        has_topic = self.topics or self.output_topic or self.status_topic or self.alert_topic
        if has_topic and not self.client_factory.address:
            raise InputError("a topic needs --bootstrap-servers HOST:PORT")
        if self.group and not self.output_topic:
            raise InputError("--group needs --output-topic, which records what has been published")
        used_topics = dict.fromkeys(self.topics.values(), "a frame topic")
        for name in ("output", "status", "alert"):
            if (topic := getattr(self, f"{name}_topic")) in used_topics:
                raise InputError(f"--{name}-topic {topic} is {used_topics[topic]}")
            used_topics |= {topic: f"the {name} topic"} if topic else {}

    @property
    def detectors(self) -> list[str]:
        """The detectors that are read."""
        return sorted(self.topics or self.frame_directories or get_arrakis_detectors(self.source))

    @property
    def output_names(self) -> tuple[str, ...]:
        """The outputs that a checkpoint is valid for."""
        names = [f"topic {self.output_topic}"] if self.output_topic else []
        # Each member of a group has a separate file, and a stream resolves to a new name each time.
        if (path := self.output) and not self.group:
            names.append(str(path.absolute() if is_stream(path) else path.resolve()))
        return tuple(names)

    @property
    def state_directory(self) -> Path:
        """The value of --state, or its default."""
        if self.state:
            return self.state
        if self.output and not self.output_topic:
            return get_default_state_directory(str(self.output.resolve()))
        return get_default_state_directory(f"{self.output_topic} at {self.client_factory}")

    def open_source(self, resume_offsets: ResumeOffsets) -> FrameSource:
        """Return the source of frames, positioned at `resume_offsets` if it has any."""
        if self.arrakis_url:
            return ArrakisSource(self.arrakis_url, self.source, resume_offsets)
        if self.topics:
            return KafkaSource(self.client_factory, self.topics, self.source, resume_offsets)
        return DirectorySource(self.frame_directories, self.source, resume_offsets)
