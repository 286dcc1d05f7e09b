"""Assembly of a live run from its options and its checkpoint, and the standby loop."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

from chirpwatch.stream.alerts.alert import EventUpdate
from chirpwatch.stream.alerts.alert_directory import AlertDirectory
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.geometry import STEPS_PER_SECOND
from chirpwatch.stream.online.checkpoint import (
    Checkpoint,
    CheckpointStore,
    StateDirectory,
    StateTopic,
)
from chirpwatch.stream.online.config import OnlineConfig
from chirpwatch.stream.online.health_monitor import HealthMonitor
from chirpwatch.stream.online.heartbeat import send_heartbeats
from chirpwatch.stream.online.leader_election import LEASE_SECONDS, LeaderElection
from chirpwatch.stream.online.output_dispatcher import EventExporter, OutputDispatcher
from chirpwatch.stream.online.processing_loop import ProcessingLoop, ShutdownSignal
from chirpwatch.stream.online.record_outputs import AlertIndex, OutputTopic, RecordFile, RecordIndex
from chirpwatch.stream.online.status_server import serve_status
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.outputs.record_file import check_writable
from chirpwatch.stream.pipeline.pipeline import Pipeline
from chirpwatch.stream.posterior.sampler_pool import SamplerPool
from chirpwatch.stream.settings import Settings
from chirpwatch.stream.significance.background import BackgroundSet
from chirpwatch.stream.significance.background_file import load_backgrounds
from chirpwatch.stream.sources.live.frame_source import FrameSource

logger = logging.getLogger(__name__)

SAMPLER_NICENESS = 10
"""On a busy core, the sampler then takes a tenth of the time from the search."""


class OnlineService:
    """The `run` command. The constructor checks the output, and loads the models."""

    def __init__(self, config: OnlineConfig, settings: Settings, shutdown: ShutdownSignal) -> None:
        self._config, self._settings, self._shutdown = config, settings, shutdown
        self._state_directory = StateDirectory(config.state_directory)
        self._monitor, self._should_overwrite = HealthMonitor(config.detectors), config.overwrite
        if output := config.output:
            is_registered = self._state_directory.get_marker_path(output).exists()
            check_writable(output, config.overwrite or is_registered)
        directory = config.alert_directory
        self._alert_directory = AlertDirectory(directory, config.overwrite) if directory else None
        self._pipeline = self._build_pipeline()
        path, fingerprint = config.background, self._pipeline.engine.ranking_fingerprint
        self._initial_backgrounds = load_backgrounds(path, fingerprint) if path else None

    def run(self) -> None:
        """Search, or stand by, until a shutdown request or the idle timeout."""
        config, monitor = self._config, self._monitor
        with ExitStack() as stack:
            if not config.group:
                stack.enter_context(self._state_directory.acquire_lock())
            stack.enter_context(serve_status(config.listen, monitor))
            if topic := config.status_topic:
                heartbeats = send_heartbeats(config.client_factory, topic, monitor.build_heartbeat)
                stack.enter_context(heartbeats)
            stack.callback(setattr, monitor, "role", "stopped")
            if config.group:
                self._run_in_group(config.group)
            else:
                self._run_search(self._state_directory, lambda: True)

    @property
    def _is_new_file(self) -> bool:
        """Evaluated at each takeover, since the previous leader may have created the same file."""
        output = self._config.output
        return bool(output and (self._should_overwrite or not output.is_file()))

    def _build_pipeline(self) -> Pipeline:
        pipeline = Pipeline(self._config.detectors, self._settings)
        pipeline.warm_up()
        return pipeline

    def _run_in_group(self, group: str) -> None:
        client_factory = self._config.client_factory
        store = StateTopic(client_factory, group)
        self._check_outputs(store.load(), store.name)
        with closing(LeaderElection(client_factory, group, store.topic)) as election:
            self._monitor.election = election

            def has_lease(term: int) -> bool:
                return election.term == term

            while not self._shutdown.request_time:
                self._monitor.role = "standby"
                logger.info("Standing by in group %s", group)
                while not (term := election.term):
                    if self._shutdown.request_time:
                        return
                    time.sleep(0.1)
                logger.info("Taking over in group %s", group)
                try:
                    self._run_search(store, partial(has_lease, term))
                except InputError:
                    time.sleep(LEASE_SECONDS)  # If the brokers failed, the lease expires.
                    if has_lease(term):
                        raise
                if has_lease(term) or self._shutdown.request_time:
                    return
                logger.warning("The lease in group %s expired; another run may take over", group)
                self._pipeline = self._build_pipeline()

    def _run_search(self, store: CheckpointStore, may_write: Callable[[], bool]) -> None:
        config, pipeline, checkpoint = self._config, self._pipeline, self._load_checkpoint(store)
        pipeline.backgrounds, names = checkpoint.backgrounds, config.output_names
        with ExitStack() as stack:
            source = stack.enter_context(config.open_source(checkpoint.resume_offsets))
            outputs: list[RecordFile | OutputTopic] = []
            event_store = EventDataStore.from_records_path(config.output)
            if config.output_topic:
                topic = OutputTopic(config.client_factory, config.output_topic, RecordIndex())
                outputs.append(stack.enter_context(closing(topic)))
            alert_outputs: list[AlertDirectory | OutputTopic] = []
            pool = None
            if self._alert_directory:
                alert_outputs.append(self._alert_directory)
                pool = stack.enter_context(SamplerPool(self._alert_directory, 1, SAMPLER_NICENESS))
            if config.alert_topic:
                alert_topic = OutputTopic(config.client_factory, config.alert_topic, AlertIndex())
                alert_outputs.append(stack.enter_context(closing(alert_topic)))
            if not checkpoint.resume_offsets:
                # Otherwise a kill in the first minute, then a late restart, would lose frames.
                offsets = source.get_resume_offsets()
                store.save(Checkpoint(checkpoint.backgrounds, 0, offsets, names).to_bytes())
            if config.output:
                self._state_directory.get_marker_path(config.output).touch()
                if self._is_new_file:
                    event_store.clear()
                file = RecordFile(config.output, self._should_overwrite)
                outputs.append(stack.enter_context(closing(file)))
                self._should_overwrite = False
            exporter = self._create_exporter(source)
            dispatcher = OutputDispatcher(
                outputs, alert_outputs, store, event_store, exporter, may_write
            )
            stack.callback(dispatcher.close)
            self._monitor.mark_active(source.faults, dispatcher)
            self._monitor.record_progress([], pipeline)
            # A full garbage collection of the imported modules takes as long as a trigger.
            gc.freeze()
            stack.callback(gc.unfreeze)
            logger.info("Ready")
            parts = source, pipeline, dispatcher, self._monitor, self._shutdown
            ProcessingLoop(*parts, may_write, checkpoint.last_finalized_step, names).run()
            # After --idle-timeout the samples are completed. A shutdown leaves them to the restart.
            while pool and may_write() and not (self._shutdown.request_time or pool.drain(0.1)):
                pass

    def _check_outputs(self, data: bytes | None, store_name: str) -> None:
        """Refuse the checkpoint of a run with other outputs, since resuming would skip events."""
        stored_names: tuple[str, ...] = ()
        with suppress(InputError):  # A corrupt checkpoint is reported only if it is resumed.
            stored_names = Checkpoint.from_bytes(data, store_name).output_names if data else ()
        if stored_names and set(stored_names).isdisjoint(self._config.output_names):
            raise InputError(
                f"{store_name} belongs to a run that writes to {' and '.join(stored_names)}, not to"
                f" {' and '.join(self._config.output_names)}; give each output a separate"
                f" {'--group' if self._config.group else '--state'}"
            )

    def _load_checkpoint(self, store: CheckpointStore) -> Checkpoint:
        """Return the checkpoint to start from, with any --background added."""
        fingerprint = self._pipeline.engine.ranking_fingerprint
        checkpoint = Checkpoint(BackgroundSet(fingerprint))
        self._check_outputs(data := store.load(), store.name)
        if data is None:
            logger.info("Starting a new run; its checkpoint is in %s", store.name)
        elif self._is_new_file and not self._config.output_topic:
            path = self._state_directory.back_up_checkpoint(data)
            logger.info("A new output starts a new run; the previous background is in %s", path)
        else:
            checkpoint = Checkpoint.from_bytes(data, store.name)
            gps = checkpoint.last_finalized_step / STEPS_PER_SECOND
            logger.info("Resuming at GPS %.1f from %s", gps, store.name)
            if checkpoint.backgrounds.ranking_fingerprint != fingerprint:
                checkpoint = replace(checkpoint, backgrounds=BackgroundSet(fingerprint))
                logger.warning(
                    "The screen, bank or ranking has changed, so the background is reset;"
                    " the previous one is in %s",
                    self._state_directory.back_up_checkpoint(data),
                )
        if self._initial_backgrounds:
            checkpoint.backgrounds.merge(self._initial_backgrounds)
        return checkpoint

    def _create_exporter(self, source: FrameSource) -> EventExporter | None:
        if not (directory := self._config.gracedb):
            return None
        from chirpwatch.stream.outputs.gracedb import get_gracedb_paths, write_gracedb

        directory.mkdir(parents=True, exist_ok=True)
        bank = self._pipeline.engine.bank

        def export_event(update: EventUpdate) -> None:
            if update.is_superseded:
                for path in get_gracedb_paths(directory, update.trigger):
                    path.unlink(missing_ok=True)
            else:
                channels = source.get_strain_channels()
                write_gracedb(directory, update.trigger, update.event_strain, bank, channels)

        return export_event
