"""Worker processes that add each event's posterior samples to an alert directory.

A thread would compete with the search for the GIL, and a crash in it would end the search.
"""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Future, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from chirpwatch.stream.alerts.alert_directory import AlertDirectory
from chirpwatch.stream.posterior.event_sampling import sample_stored_input

logger = logging.getLogger(__name__)


class SamplerPool:
    """Samples the inputs that are in `directory`, or are added to it, the newest first.

    An input stays on disk until its samples are there, so the next pool completes this one's work.
    Up to `worker_count` processes call `sample`, which maps an input's bytes to the file's.
    """

    def __init__(
        self,
        directory: AlertDirectory,
        worker_count: int = 1,
        niceness: int = 0,
        sample: Callable[[bytes], bytes] = sample_stored_input,
    ) -> None:
        self._directory, self._niceness, self._sample = directory, niceness, sample
        self._paths, self._active_count = directory.find_sampler_inputs(), 0
        self._condition, self._is_closed = threading.Condition(), False
        self._executors: dict[int, ProcessPoolExecutor] = {}
        directory.on_sampler_input = self._add_path
        for index in range(worker_count):
            threading.Thread(target=self._run_worker, args=[index], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
            for executor in self._executors.values():
                executor.kill_workers()
        if count := len(self._directory.find_sampler_inputs()):
            message = "%s lacks the posterior samples of %d events; the next start adds them"
            logger.warning(message, self._directory.name, count)

    @property
    def pending_count(self) -> int:
        """The number of events that are queued or being sampled."""
        return len(self._paths) + self._active_count

    def drain(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds for all samples, and return whether none is pending."""
        with self._condition:
            return self._condition.wait_for(lambda: not self.pending_count, timeout)

    def _add_path(self, path: Path) -> None:
        with self._condition:
            self._paths.append(path)
            self._condition.notify_all()

    def _run_worker(self, index: int) -> None:
        # The process inherits this, and so prints no traceback for a Ctrl-C during its imports.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        if index == 0:
            # One process starts now, so that the first event does not wait for its imports.
            with suppress(Exception):  # That event reports the same error.
                self._submit_task(index, os.getpid)
        while path := self._take_path():
            try:
                self._write_samples(index, path)
            except Exception as error:  # If this thread ended, `drain` would never return.
                if not self._is_closed:
                    message = "The posterior samples of %s are left to the next start: %r"
                    logger.error(message, path.parent, error)
            with self._condition:
                self._active_count -= 1
                self._condition.notify_all()

    def _take_path(self) -> Path | None:
        with self._condition:
            self._condition.wait_for(lambda: self._paths or self._is_closed)
            if self._is_closed:
                return None
            self._active_count += 1
            return self._paths.pop()

    def _write_samples(self, index: int, path: Path) -> None:
        if not (data := self._directory.read_sampler_input(path)):
            return
        try:
            future = self._submit_task(index, self._sample, data)
        except BrokenExecutor:  # The process was killed, during an earlier event or while idle.
            with self._condition:
                del self._executors[index]
            future = self._submit_task(index, self._sample, data)
        try:
            samples = future.result()
        except (BrokenExecutor, CancelledError, MemoryError, OSError):
            raise
        except Exception:  # The sampler is deterministic, so every retry would fail too.
            logger.exception("%s gets no posterior samples", path.parent)
            samples = None
        self._directory.write_samples(path, data, samples)

    def _submit_task(self, index: int, function: Callable[..., Any], *arguments: Any) -> Future:
        """Each worker has its own executor, since a killed process breaks all of one's tasks."""
        with self._condition:
            if self._is_closed:
                raise CancelledError
            if index not in self._executors:
                self._executors[index] = ProcessPoolExecutor(
                    1, multiprocessing.get_context("spawn"), _initialize_process, (self._niceness,)
                )
            return self._executors[index].submit(function, *arguments)


def _initialize_process(niceness: int) -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    os.nice(niceness)
    # After a SIGKILL of the parent, the process would wait for its next task forever.
    threading.Thread(target=exit_with_parent, daemon=True).start()
