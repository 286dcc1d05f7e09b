"""The interface between the archive and the reader of each file format."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from chirpwatch.stream.core.strain import Block
from chirpwatch.stream.sources.archive.block_joiner import BlockJoiner
from chirpwatch.stream.sources.channels import Channels


class ReadCache:
    """The last value that a reader decoded for one detector. It is thread-safe, and pickles empty.

    A search reads a file again for each chunk and each trigger, and GWOSC's frames last 4096 s.
    """

    def __init__(self) -> None:
        self._entries: dict[object, Any] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def get_or_compute[T](self, key: object, compute: Callable[[], T]) -> T:
        """Return the cached value if it has this `key`, or else replace it with `compute()`."""
        if (value := self._entries.get(key)) is None:
            self._entries = {}  # This frees a long frame before the next one is allocated.
            value = compute()
            self._entries = {key: value}
        return value


@dataclass(frozen=True)
class FileSegment:
    """Ticks `start` to `end` of one detector's strain in one file, at `rate` Hz, not yet read.

    `read(part, joiner, cache)` yields consecutive blocks that cover at least `part`, which is this
    segment with a shorter or equal interval.
    """

    path: Path
    detector: str
    start: int
    end: int
    rate: int
    read: Callable[["FileSegment", BlockJoiner, ReadCache], Iterator[Block]]


@dataclass(frozen=True)
class FileMetadata:
    """An open file's channels, and the detector that its name or metadata states, if any.

    `list_segments(detector, channels)` needs the open file; the segments that it returns do not.
    `untimed_names` are arrays that cannot be channels, since they have no time axis.
    """

    channel_names: Collection[str]
    file_detector: str | None
    list_segments: Callable[[str, Channels], Iterable[FileSegment]]
    untimed_names: Collection[str] = ()
