"""The order of a run's writes: records, their alerts and event files, and the checkpoint."""

import logging
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial

from chirpwatch.stream.alerts.alert import EventUpdate, build_alert
from chirpwatch.stream.alerts.alert_directory import AlertDirectory
from chirpwatch.stream.alerts.sky_map import SkyMap
from chirpwatch.stream.core.segment_tracker import SegmentTracker
from chirpwatch.stream.online.checkpoint import Checkpoint, CheckpointStore
from chirpwatch.stream.online.record_outputs import MAX_RECENT_RECORDS, OutputTopic, RecordFile
from chirpwatch.stream.online.retrying_writer import RetryingWriter
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.records import Record

logger = logging.getLogger(__name__)

type EventExporter = Callable[[EventUpdate], None]

_PUBLISH_WAIT_SECONDS = 0.1
"""The search pauses this long at most for a record's write, which then has the GIL to itself."""


class OutputDispatcher:
    """Writes to each output on a separate thread, so that one that fails delays no other.

    Nothing is written while `may_write()` is false. `segment_tracker` collects the segments for
    `event_store`, and `index` contains every record so far. `sky_maps` are the latest events'.
    """

    def __init__(
        self,
        outputs: Sequence[RecordFile | OutputTopic],
        alert_outputs: Sequence[AlertDirectory | OutputTopic],
        checkpoint_store: CheckpointStore,
        event_store: EventDataStore,
        export_event: EventExporter | None,
        may_write: Callable[[], bool],
    ) -> None:
        self.segment_tracker, self.index = SegmentTracker(logging.DEBUG), deepcopy(outputs[0].index)
        self.has_alerts = bool(alert_outputs)
        self._checkpoint_store, self._event_store = checkpoint_store, event_store
        self._export_event = export_event
        self._record_writers = {out: RetryingWriter(out.name, may_write) for out in outputs}
        self._checkpoint_writer = RetryingWriter("the checkpoint and event files", may_write)
        self._alert_writers = {out: RetryingWriter(out.name, may_write) for out in alert_outputs}
        self._output_writers = [*self._record_writers.values(), *self._alert_writers.values()]
        self._writers = [*self._output_writers, self._checkpoint_writer]
        self.sky_maps: dict[str, SkyMap] = {}
        self._is_test: dict[str, bool] = {}

    @property
    def undelivered_count(self) -> int:
        """The number of records or alerts that the slowest output has yet to write."""
        return max(writer.pending_count for writer in self._output_writers)

    @property
    def problems(self) -> list[str]:
        """A description of each write that is failing or stalled."""
        return [writer.problem for writer in self._writers if writer.problem]

    def publish_record(self, record: Record) -> bool:
        """Queue `record` for the outputs that lack it, and return whether there were any."""
        writers = []
        for output, writer in self._record_writers.items():
            if record not in output.index:
                writer.submit(partial(output.write, record))
                writers.append(writer)
        for writer in writers:
            writer.drain(_PUBLISH_WAIT_SECONDS if writer.pending_count == 1 else 0)
        self.index.add(record)
        return bool(writers)

    def publish_update(self, update: EventUpdate, is_test: bool) -> None:
        """Queue the alert of a published trigger and, once it has an estimate, its event files.

        `is_test` of an event's first update holds for the later ones, since it sets their id.
        """
        trigger = update.trigger
        is_exact = self.index.contains_exactly(trigger)
        # A restart may have more data, and so find a published trigger at a different time. That
        # completes the trigger's alerts, but may be another candidate, so it retracts nothing.
        if not is_exact and (update.is_superseded or not self.index.contains_id(trigger)):
            return
        if self.has_alerts:
            alert = build_alert(update, self._is_test.setdefault(trigger.id, is_test))
            for output, writer in self._alert_writers.items():
                writer.submit(partial(output.write, alert))
        if update.estimate and is_exact:
            self._checkpoint_writer.submit(partial(self._write_event_files, update))
        # The status server's threads read this, so it is replaced and not modified.
        sky_maps = (self.sky_maps | {trigger.id: update.sky_map}).items()
        self.sky_maps = {name: item for name, item in list(sky_maps)[-MAX_RECENT_RECORDS:] if item}

    def _write_event_files(self, update: EventUpdate) -> None:
        try:
            self._event_store.save_event_strain(update.event_strain)
            if self._export_event:
                self._export_event(update)
        except OSError:
            raise
        except Exception:  # Every retry would fail too, and block all later checkpoints.
            logger.exception("The event files of %s cannot be created", update.trigger.id)

    def save_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Queue `checkpoint`. Return False instead if a write is pending, which it would lose."""
        if any(writer.pending_count for writer in self._writers):
            return False
        self.save_segments()
        self._checkpoint_writer.submit(partial(self._checkpoint_store.save, checkpoint.to_bytes()))
        return True

    def save_segments(self) -> None:
        """Queue the segments that `segment_tracker` has collected."""
        segments = self.segment_tracker.drain()
        self._checkpoint_writer.submit(partial(self._event_store.add_segments, segments))

    def drain(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for all pending writes, and return whether they finished."""
        deadline = time.monotonic() + timeout
        return all(writer.drain(max(0, deadline - time.monotonic())) for writer in self._writers)

    def close(self) -> None:
        """Stop the threads, and discard any pending writes."""
        for writer in self._writers:
            writer.close()
