"""The main loop of a live run: poll, process, publish and checkpoint."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from chirpwatch.stream.alerts.alert import EventUpdate
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.geometry import STEPS_PER_SECOND, TICKS_PER_STEP
from chirpwatch.stream.core.strain import Block
from chirpwatch.stream.online.checkpoint import Checkpoint
from chirpwatch.stream.online.health_monitor import HealthMonitor
from chirpwatch.stream.online.output_dispatcher import OutputDispatcher
from chirpwatch.stream.outputs.formatting import format_line
from chirpwatch.stream.pipeline.pipeline import Pipeline
from chirpwatch.stream.records import Record, Trigger
from chirpwatch.stream.sources.live.frame_source import FrameSource

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_STEPS = 60 * STEPS_PER_SECOND
MIN_CHECKPOINT_INTERVAL_SECONDS = 1.0
"""In wall-clock time. It limits the rate of checkpoints while a backlog is read."""

ESTIMATE_TIMEOUT_SECONDS = 4.0
"""After a shutdown request, the wait for the data that a pending estimate needs."""

SHUTDOWN_DRAIN_SECONDS, IDLE_DRAIN_SECONDS = 10.0, 120.0
"""The wait for pending writes after a shutdown request, and after --idle-timeout."""


@dataclass
class ShutdownSignal:
    """`request_time` is the `time.monotonic()` of the first shutdown request, if any."""

    request_time: float | None = None

    def request(self, *_: object) -> None:
        """Request a shutdown. This is a signal handler."""
        self.request_time = self.request_time or time.monotonic()


class _InterruptedError(Exception):
    """Exits the pipeline without signaling the end of the data, which a restart continues."""


@dataclass
class ProcessingLoop:
    """Passes the blocks of `source` through `pipeline`, and its records to `dispatcher`.

    The loop ends if `may_write()` becomes false. While `source` rereads frames after a restart, the
    steps up to `resumed_step` only restore the filters. Each checkpoint stores `output_names`.
    """

    source: FrameSource
    pipeline: Pipeline
    dispatcher: OutputDispatcher
    monitor: HealthMonitor
    shutdown: ShutdownSignal
    may_write: Callable[[], bool]
    resumed_step: int
    output_names: tuple[str, ...]
    _checkpoint_step: int = field(default=0, init=False)
    _checkpoint_time: float = field(default=-math.inf, init=False)

    def run(self) -> None:
        """Process frames until a shutdown request, the idle timeout or the loss of the lease."""
        pipeline, source = self.pipeline, self.source
        # GPS time restarts in each epoch, as when an event is replayed after a later one.
        for blocks in source.iterate_epochs(self._should_stop):
            finalized_step = self.resumed_step if source.is_rereading else 0
            pipeline.restart(finalized_step)
            with suppress(_InterruptedError):
                monitored_blocks = self._monitor_blocks(blocks, finalized_step)
                for output in pipeline.process_events(monitored_blocks, self.dispatcher.has_alerts):
                    self._publish_output(output)
            pipeline.log_summary()
        for (detector, cause), count in source.faults.items():
            logger.info("%s: %s: %d in all", detector, cause, count)
        if self.may_write():
            self._finish_run()

    def _should_stop(self) -> bool:
        if request_time := self.shutdown.request_time:
            has_timed_out = time.monotonic() - request_time > ESTIMATE_TIMEOUT_SECONDS
            return self.pipeline.is_idle or has_timed_out
        return not self.may_write()

    def _monitor_blocks(self, blocks: Iterable[Block], finalized_step: int) -> Iterator[Block]:
        """Yield `blocks`, and update the metrics and the checkpoint between them."""
        input_step = 0
        for block in blocks:
            previous_step = self.pipeline.step
            self.monitor.record_input(block, self.source.synchronizer.last_frame)
            yield block
            if block.detector in SEARCH_DETECTORS:
                input_step = block.end // TICKS_PER_STEP
            # This work follows the step's triggers, so it adds nothing to their latency.
            if self.pipeline.step != previous_step:
                self._update_metrics()
                if self._is_checkpoint_due(input_step):
                    self._save_checkpoint(input_step, finalized_step)
        self._update_metrics()
        has_ended = self.source.has_ended and self.may_write()
        if has_ended and self.pipeline.has_open_event:
            # The restart must find the event again, for its retraction or its update with Virgo.
            self.dispatcher.save_segments()
        elif has_ended and self.dispatcher.drain(SHUTDOWN_DRAIN_SECONDS):
            self._save_checkpoint(input_step, finalized_step)
        if self.source.is_stopped:
            raise _InterruptedError

    def _update_metrics(self) -> None:
        segments = self.pipeline.segment_tracker.drain()
        self.monitor.record_progress(segments, self.pipeline)
        self.dispatcher.segment_tracker.add_segments(segments)

    def _is_checkpoint_due(self, input_step: int) -> bool:
        return (
            abs(input_step - self._checkpoint_step) >= CHECKPOINT_INTERVAL_STEPS
            and time.monotonic() - self._checkpoint_time > MIN_CHECKPOINT_INTERVAL_SECONDS
            # A checkpoint omits the last trigger, so a restart could repeat it or lose an update.
            and not self.pipeline.has_open_event
        )

    def _save_checkpoint(self, input_step: int, finalized_step: int) -> None:
        pipeline = self.pipeline
        if pipeline.is_idle and input_step > finalized_step:
            step, offsets = max(pipeline.step, finalized_step), self.source.get_resume_offsets()
            checkpoint = Checkpoint(pipeline.backgrounds, step, offsets, self.output_names)
            if self.dispatcher.save_checkpoint(checkpoint):
                self._checkpoint_step, self._checkpoint_time = input_step, time.monotonic()

    def _publish_output(self, output: Trigger | EventUpdate) -> None:
        if isinstance(output, Trigger):
            self._publish_record(output)
            return
        if output.estimate and not output.is_late:
            self._publish_record(output.estimate)
        self.dispatcher.publish_update(output, self.source.is_replay(output.trigger.gpstime))

    def _publish_record(self, record: Record) -> None:
        creation_time = time.monotonic()
        if self.dispatcher.publish_record(record):
            self.monitor.record_publication(record, creation_time)
            with suppress(OSError):  # Standard output may be a file on a full disk.
                print(format_line(record), flush=True)
        else:
            logger.info("The output already has the %s at GPS %.3f", record.kind, record.gpstime)

    def _finish_run(self) -> None:
        dispatcher, is_stopped = self.dispatcher, self.source.is_stopped
        dispatcher.drain(SHUTDOWN_DRAIN_SECONDS if is_stopped else IDLE_DRAIN_SECONDS)
        if dispatcher.undelivered_count or not self.pipeline.is_idle:
            message = "some records are not written yet; the same command will produce them again"
            if not is_stopped:
                raise InputError("; ".join([*dispatcher.problems, message]))
            logger.warning("Stopping: %s", message)
        if not (self.pipeline.window_count or is_stopped):
            self.pipeline.segment_tracker.require_data()
