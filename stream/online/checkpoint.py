"""A run's checkpoint, from which a restart continues, in a directory or in a Kafka topic."""

import fcntl
import hashlib
import io
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from kafka.errors import TopicAlreadyExistsError

from chirpwatch.kernels.storage import load_npz, open_atomic
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.messaging.kafka_clients import (
    KafkaClientFactory,
    check_topic_name,
    force_close_producer,
    wrap_kafka_errors,
)
from chirpwatch.stream.online.leader_election import LEASE_SECONDS
from chirpwatch.stream.significance.background import BackgroundSet
from chirpwatch.stream.significance.background_file import decode_backgrounds, encode_backgrounds
from chirpwatch.stream.sources.live.fragments import AssembledFrame, Reassembler, fragment_frame
from chirpwatch.stream.sources.live.frame_source import ResumeOffsets, SourceOffset

FORMAT_VERSION = 1

# The stored keys of `last_finalized_step` and `resume_offsets`.
_STEP_KEY, _OFFSETS_KEY = "decided", "marks"

_TOPIC_CONFIGS = {
    "retention.ms": "-1",
    "retention.bytes": str(48 << 20),
    "segment.bytes": str(16 << 20),
}


type CheckpointStore = StateDirectory | StateTopic
"""The location of the latest checkpoint. Its `name` describes it in messages."""


@dataclass(frozen=True)
class Checkpoint:
    """Every record up to `last_finalized_step` has been delivered.

    `resume_offsets` precede that step by enough data to restore the filters. The serialized form
    is also a valid background file. `output_names` are the outputs that have the records; it is
    empty in the checkpoints of version 0.1.0.
    """

    backgrounds: BackgroundSet
    last_finalized_step: int = 0
    resume_offsets: ResumeOffsets = field(default_factory=dict)
    output_names: tuple[str, ...] = ()

    def to_bytes(self) -> bytes:
        """Return the contents of an npz file."""
        progress = {
            "format": FORMAT_VERSION,
            _STEP_KEY: self.last_finalized_step,
            _OFFSETS_KEY: {name: astuple(row) for name, row in self.resume_offsets.items()},
            "outputs": self.output_names,
        }
        file, arrays = io.BytesIO(), encode_backgrounds(self.backgrounds)
        np.savez(file, allow_pickle=False, progress=json.dumps(progress), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, store_name: str) -> Self:
        """Parse the result of `to_bytes`. `store_name` is for error messages."""
        try:
            arrays = load_npz(io.BytesIO(data))
            progress = json.loads(str(arrays["progress"]))
            if progress["format"] > FORMAT_VERSION:
                raise InputError(f"{store_name} was written by a later release: upgrade chirpwatch")
            offsets = {name: SourceOffset(*row) for name, row in progress[_OFFSETS_KEY].items()}
            output_names = tuple(progress.get("outputs", ()))
            return cls(decode_backgrounds(arrays), progress[_STEP_KEY], offsets, output_names)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{store_name} is corrupt; delete it to start a new run") from error


def get_default_state_directory(output_name: str) -> Path:
    """Return a directory that is specific to the output, so that the same command finds it."""
    state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state_home, "chirpwatch", _hash_name(output_name))


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


class StateDirectory:
    """The directory of --state, which is created if it does not exist."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._checkpoint_path = directory, directory / "checkpoint.npz"
        self.name = str(self._checkpoint_path)
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot create {directory}: {error.strerror}; specify a directory with --state"
            ) from error

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory, and delete the temporary files of a killed run."""
        with (self._directory / "lock").open("a") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another run has the same output, or the state in {self._directory};"
                    " to stand by for it, give both the same --group"
                ) from None
            for temporary_path in self._directory.glob(f".{self._checkpoint_path.name}.*"):
                temporary_path.unlink()
            yield

    def load(self) -> bytes | None:
        """Return the checkpoint file's contents, or None if there is none."""
        return self._checkpoint_path.read_bytes() if self._checkpoint_path.exists() else None

    def save(self, data: bytes) -> None:
        """Replace the checkpoint file atomically."""
        with open_atomic(self._checkpoint_path) as file:
            file.write(data)

    def back_up_checkpoint(self, data: bytes) -> Path:
        """Save a checkpoint that is not resumed, since its background may have taken months."""
        with open_atomic(path := self._directory / "previous.npz") as file:
            file.write(data)
        return path

    def get_marker_path(self, output: Path) -> Path:
        """Return the file that exists if this run created `output`, and so may append to it."""
        return self._directory / f"output-{_hash_name(str(output.resolve()))}"


class StateTopic:
    """The topic GROUP-state, created if necessary. Checkpoints are fragmented as frames are."""

    def __init__(self, client_factory: KafkaClientFactory, group: str) -> None:
        self._client_factory, self.topic = client_factory, f"{group}-state"
        self.name = f"topic {self.topic}"
        check_topic_name(self.topic)
        with (
            client_factory.create_admin_client() as admin,
            wrap_kafka_errors(f"cannot create {self.name} at {client_factory}"),
            suppress(TopicAlreadyExistsError),
        ):
            if self.topic not in admin.list_topics():
                admin.create_topics({self.topic: {"num_partitions": 1, "configs": _TOPIC_CONFIGS}})

    def load(self) -> bytes | None:
        """Return the last complete checkpoint in the topic, or None if there is none."""
        reassembler, latest = Reassembler(), None
        for value in self._client_factory.read_topic(self.topic, next_offsets={}):
            for file in reassembler.push(value):
                latest = file.data if isinstance(file, AssembledFrame) else latest
        return latest

    def save(self, data: bytes) -> None:
        """Append a checkpoint to the topic."""
        producer = self._client_factory.create_producer([self.topic])
        try:
            with wrap_kafka_errors("the checkpoint was not delivered"):
                # The time distinguishes its fragments from those of an interrupted checkpoint.
                for record in fragment_frame(data, *divmod(time.time_ns(), 10**9)):
                    producer.send(self.topic, record, partition=0).get(timeout=LEASE_SECONDS / 2)
        finally:
            force_close_producer(producer)
