"""What follows a trigger: its sky maps, its estimate, and any retraction."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType

import numpy as np

from chirpwatch.stream.alerts.alert import EventUpdate
from chirpwatch.stream.alerts.sky_map import SkyMap, compute_sky_map
from chirpwatch.stream.conditioning.conditioner import BlockWhitener
from chirpwatch.stream.core.geometry import STEPS_PER_SECOND, TICKS_PER_STEP
from chirpwatch.stream.core.strain import Block
from chirpwatch.stream.estimation.estimators import Estimator
from chirpwatch.stream.estimation.event_strain import (
    EventStrain,
    extract_event_strains,
    get_due_step,
)
from chirpwatch.stream.pipeline import record_builder
from chirpwatch.stream.pipeline.engine import Engine
from chirpwatch.stream.records import Trigger
from chirpwatch.stream.search.template_bank import TemplateBank
from chirpwatch.stream.significance.selection import Selection

logger = logging.getLogger(__name__)

MAX_SNR_ONLY_DELAY_STEPS = 30 * STEPS_PER_SECOND
"""Maximum delay after the merger at which Virgo's data still updates the event's sky map."""


@dataclass
class _PendingEstimate:
    """A live trigger whose estimate is due at `due_step`, once its `event` strain is complete."""

    trigger: Trigger
    due_step: int
    event: EventStrain | None = None
    preliminary: EventUpdate | None = None
    is_superseded: bool = False


def build_updates(
    engine: Engine, estimator: Estimator, triggers: Sequence[Trigger], events: Sequence[EventStrain]
) -> list[EventUpdate]:
    """Return the sky map and estimate of each of `triggers`, from its strain in `events`."""
    updates = [_build_map_update(engine, *pair) for pair in zip(triggers, events, strict=True)]
    return _add_estimates(estimator, updates)


def localize_event(
    event: EventStrain, bank: TemplateBank, template_id: int, xp: ModuleType = np
) -> SkyMap | None:
    """Return the sky map of `event`, or log why it has none."""
    try:
        return compute_sky_map(event, bank, template_id, xp)
    except ValueError as error:
        logger.warning("%s has no sky map: %s", event.id, error)
        return None


def _build_map_update(engine: Engine, trigger: Trigger, event: EventStrain) -> EventUpdate:
    sky_map = localize_event(event, engine.bank, trigger.template.index, engine.xp)
    return EventUpdate(trigger, event, sky_map)


def _add_estimates(estimator: Estimator, updates: Sequence[EventUpdate]) -> list[EventUpdate]:
    estimates = record_builder.build_estimate_records(
        estimator, [update.event_strain for update in updates]
    )
    return [
        replace(update, estimate=record_builder.add_localization(estimate, update.sky_map))
        for update, estimate in zip(updates, estimates, strict=True)
    ]


def _is_same_strain(first: EventStrain, second: EventStrain) -> bool:
    return all(map(np.array_equal, vars(first).values(), vars(second).values()))


class EventTracker:
    """Builds the updates of live triggers, as the strain of `engine` and of Virgo arrives.

    `snr_only_whitener` holds the strain of the detectors that take no part in the search.
    """

    def __init__(
        self, engine: Engine, estimator: Estimator, snr_only_whitener: BlockWhitener
    ) -> None:
        self._engine, self._estimator = engine, estimator
        self.snr_only_whitener, self._snr_only_step = snr_only_whitener, 0
        self._pending: dict[int, _PendingEstimate] = {}
        self._awaiting_snr_only: list[EventUpdate] = []
        self._last_update: EventUpdate | None = None

    @property
    def has_pending_estimate(self) -> bool:
        """Whether a trigger has not had its estimate."""
        return bool(self._pending)

    @property
    def is_awaiting_snr_only(self) -> bool:
        """Whether Virgo's data could still update an event that has had its estimate."""
        return bool(self._awaiting_snr_only)

    def add_snr_only_block(self, block: Block) -> None:
        """Whiten a block of Virgo's."""
        self.snr_only_whitener.add(block)
        self.snr_only_whitener.segment_tracker.drain()
        self._snr_only_step = block.end // TICKS_PER_STEP

    def add_trigger(self, trigger: Trigger, selection: Selection) -> list[EventUpdate]:
        """Track `trigger`. Return the retraction of an estimated event that it supersedes."""
        due_step = selection.last_duplicate_step if selection.is_tentative else selection.step
        self._pending[selection.candidate.time] = _PendingEstimate(trigger, due_step)
        if early := self._pending.get(selection.superseded_time or 0):
            early.is_superseded, early.due_step = True, selection.step
        update = self._last_update
        if not update or update.event_strain.time != selection.superseded_time:
            return []
        self._awaiting_snr_only = [item for item in self._awaiting_snr_only if item is not update]
        return [replace(update, sky_map=None, is_superseded=True, is_late=True)]

    def add_event_strains(self, events: Iterable[EventStrain]) -> None:
        """Keep those of the engine's complete `events` that belong to a trigger."""
        for event in events:
            if pending := self._pending.get(event.time):
                pending.event = replace(event, id=pending.trigger.id)

    def build_preliminary_updates(self) -> Iterator[EventUpdate]:
        """Yield a sky map from the strain so far, once for each new trigger."""
        buffer, steps = self._engine.buffer, self._estimator.post_merger_steps
        for time, pending in self._pending.items():
            if not pending.preliminary:
                event = pending.event or extract_event_strains(buffer, [time], steps)[0]
                event = replace(event, id=pending.trigger.id)
                event = event.append_detectors(self._extract_snr_only_strain(time))
                pending.preliminary = _build_map_update(self._engine, pending.trigger, event)
                yield pending.preliminary

    def build_due_updates(self) -> Iterator[EventUpdate]:
        """Yield the estimate of each trigger whose strain is complete, and which is final."""
        for time, pending in list(self._pending.items()):
            if not (event := pending.event) or pending.due_step > self._engine.state.step:
                continue
            del self._pending[time]
            trigger, is_late = pending.trigger, self._is_snr_only_late(time)
            # Virgo's part is taken once it is complete, so that the estimate is reproducible.
            if not is_late:
                event = event.append_detectors(self._extract_snr_only_strain(time))
            if pending.is_superseded:
                estimate = record_builder.build_superseded_estimate(
                    self._estimator, event, trigger.snr
                )
                yield EventUpdate(trigger, event, None, estimate, is_superseded=True)
                continue
            update = pending.preliminary
            if not (update and _is_same_strain(update.event_strain, event)):
                update = _build_map_update(self._engine, trigger, event)
            (self._last_update,) = _add_estimates(self._estimator, [update])
            self._awaiting_snr_only += [self._last_update] * is_late
            yield self._last_update

    def build_late_updates(self) -> Iterator[EventUpdate]:
        """Yield a new sky map for each event whose Virgo strain came after its estimate."""
        updates, self._awaiting_snr_only = self._awaiting_snr_only, []
        for update in updates:
            time = update.event_strain.time
            if self._is_snr_only_late(time):
                if self._engine.state.step - time // TICKS_PER_STEP < MAX_SNR_ONLY_DELAY_STEPS:
                    self._awaiting_snr_only.append(update)
            elif (late := self._extract_snr_only_strain(time)).detectors:
                event = update.event_strain.append_detectors(late)
                localized = _build_map_update(self._engine, update.trigger, event)
                yield replace(localized, estimate=update.estimate, is_late=True)

    def _extract_snr_only_strain(self, time: int) -> EventStrain:
        steps = self._estimator.post_merger_steps
        return extract_event_strains(self.snr_only_whitener.buffer, [time], steps)[0]

    def _is_snr_only_late(self, time: int) -> bool:
        due_step = get_due_step(time, self._estimator.post_merger_steps)
        return bool(self.snr_only_whitener.buffer.detectors) and self._snr_only_step < due_step
