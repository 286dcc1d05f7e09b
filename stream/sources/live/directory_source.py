"""Live frames from the directories that the sites fill, such as /dev/shm/kafka/H1."""

import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from heapq import heappop, heappush
from io import BytesIO
from pathlib import Path

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.sources.channels import check_detectors, find_detector
from chirpwatch.stream.sources.frame_checksum import CorruptFrameError, verify_checksum
from chirpwatch.stream.sources.gap_causes import BAD_RECORD, CORRUPT, OVERSIZED, FaultCounter
from chirpwatch.stream.sources.live.fragments import MAX_FRAME_BYTES, AssembledFrame, FrameFault
from chirpwatch.stream.sources.live.frame_source import FrameSource, ResumeOffsets, SourceConfig

logger = logging.getLogger(__name__)

WRITE_TIMEOUT_SECONDS = 1.0
"""A file that fails its checksum and changed this recently is assumed to be incomplete."""

_POLL_INTERVAL_SECONDS = 0.004
_RESCAN_INTERVAL_SECONDS = 0.25
"""A directory's modification time is too coarse to show every change."""

_FILE_NAME = re.compile(r".*-(\d{1,12})-\d+\.gwf")


class _FrameDirectory:
    """One detector's directory. `unread_files` is a heap of (GPS start, file name)."""

    def __init__(self, detector: str, path: Path, faults: FaultCounter) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"--frame-dir {detector}={path} is not a directory")
        self.path, self._detector, self._faults = path, detector, faults
        self.unread_files: list[tuple[int, str]] = []
        self._file_names: set[str] = set()
        self._mtime_ns, self._last_scan_time = 0, 0.0

    def scan_files(self) -> None:
        """Add new files to `unread_files`, and count a fault for each that has no GPS time."""
        try:
            mtime_ns, now = self.path.stat().st_mtime_ns, time.monotonic()
            if mtime_ns == self._mtime_ns and now - self._last_scan_time < _RESCAN_INTERVAL_SECONDS:
                return
            names = set(os.listdir(self.path))  # noqa: PTH208  (Paths would be ten times slower.)
        except FileNotFoundError:
            return
        for name in filter(self._is_frame_file, names - self._file_names):
            if match := _FILE_NAME.fullmatch(name):
                heappush(self.unread_files, (int(match[1]), name))
            else:
                detail = f"{name!r} does not end in -GPS-SECONDS.gwf"
                self._faults.record_fault(self._detector, BAD_RECORD, detail)
        self._file_names, self._mtime_ns, self._last_scan_time = names, mtime_ns, now

    def get_arrival_time(self, name: str) -> float:
        """Return the Unix time at which a file was written or moved here, or 0 if it is gone."""
        with suppress(OSError):
            return (self.path / name).stat().st_ctime
        return 0.0

    def _is_frame_file(self, name: str) -> bool:
        is_frame = name.endswith(".gwf") and not name.startswith(".")
        return is_frame and find_detector(name) in (self._detector, None)


class DirectorySource(FrameSource):
    """Reads `directories`, which are by detector, and modifies nothing in them."""

    def __init__(
        self, directories: Mapping[str, str], config: SourceConfig, resume_offsets: ResumeOffsets
    ) -> None:
        check_detectors("--frame-dir", directories)
        paths = {name: Path(path).expanduser().absolute() for name, path in directories.items()}
        source_names = {detector: f"{detector}={path}" for detector, path in paths.items()}
        super().__init__(source_names, config, resume_offsets)
        self._directories: dict[str, _FrameDirectory] = {}
        for detector, path in paths.items():
            self._directories[detector] = _FrameDirectory(detector, path, self.faults)
            self._seek_to_start(detector)

    def _seek_to_start(self, detector: str) -> None:
        directory, resumed = self._directories[detector], self._resumed.get(detector)
        position = self._positions[detector]
        directory.scan_files()
        end = max(directory.unread_files, default=(0, ""))[0] + 1
        start = resumed.offset if resumed else end - self._config.rewind
        directory.unread_files = files = sorted(
            (gps, name)
            for gps, name in directory.unread_files
            if gps >= start or directory.get_arrival_time(name) > position.last_read_time
        )
        position.offset = files[0][0] if files else end
        if not files:
            remark = "" if directory.path.exists() else ", which does not exist yet"
            logger.info("Waiting for %s frames in %s%s", detector, directory.path, remark)

    def _poll_frames(self, detectors: list[str]) -> bool:
        results = [self._read_next_file(name) for name in detectors if self._has_backlog(name)]
        if not any(results):
            time.sleep(_POLL_INTERVAL_SECONDS)
        return any(results)

    def _read_next_file(self, detector: str) -> bool:
        """Queue the earliest unread file. Return False if it is still being written."""
        directory, now = self._directories[detector], time.monotonic()
        gps, name = directory.unread_files[0]
        file = _load_file(directory.path / name, gps)
        arrival_time = directory.get_arrival_time(name)
        if abs(time.time() - arrival_time) < WRITE_TIMEOUT_SECONDS and _fails_checksum(file):
            return False
        heappop(directory.unread_files)
        position = self._positions[detector]
        position.offset = gps + 1
        position.last_read_time = max(position.last_read_time, arrival_time)
        frames = self._decoders[detector].push_file(file, arrival_time or time.time(), now)
        self.synchronizer.add_frames(frames)
        return True

    def _has_backlog(self, detector: str) -> bool:
        self._directories[detector].scan_files()
        return bool(self._directories[detector].unread_files)

    def _is_drained(self, detector: str) -> bool:
        return not self._has_backlog(detector)


def _load_file(path: Path, gps: int) -> AssembledFrame | FrameFault:
    try:
        if (size := path.stat().st_size) > MAX_FRAME_BYTES:
            detail = f"it has {size} bytes; the limit is {MAX_FRAME_BYTES}"
            return FrameFault(gps, OVERSIZED, detail, gps)
        return AssembledFrame(gps, path.read_bytes() if size else b"", gps)
    except OSError as error:
        return FrameFault(gps, CORRUPT, f"it cannot be read: {error.strerror}", gps)


def _fails_checksum(file: AssembledFrame | FrameFault) -> bool:
    try:
        if isinstance(file, AssembledFrame):
            verify_checksum(BytesIO(file.data))
    except CorruptFrameError:
        return True
    return False
