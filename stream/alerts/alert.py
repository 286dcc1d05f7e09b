"""What is known of an event at one time, and the alert that announces it."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from chirpwatch.stream.alerts.notice import build_notice
from chirpwatch.stream.alerts.sampler_input import SamplerInput
from chirpwatch.stream.alerts.sky_map import SkyMap
from chirpwatch.stream.alerts.sky_map_file import encode_fits
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.records import Estimate, Trigger

_TYPE_ORDER = "PRELIMINARY", "UPDATE", "RETRACTION"

type Revision = tuple[bool, int, int]

NO_REVISION = False, -1, 0


@dataclass(frozen=True)
class EventUpdate:
    """A trigger with the strain that has arrived, and the results from that strain.

    sky_map: None if the trigger is superseded, or cannot be localized.
    estimate: None in the preliminary update, which precedes the estimate.
    is_late: marks an update after the estimate's: Virgo's data has arrived, or it is superseded.
    """

    trigger: Trigger
    event_strain: EventStrain
    sky_map: SkyMap | None
    estimate: Estimate | None = None
    is_superseded: bool = False
    is_late: bool = False


@dataclass(frozen=True)
class Alert:
    """An IGWN `notice` about the trigger `event_id`, and the FITS file that it contains.

    `sampler_input` is set if the event can have posterior samples.
    """

    event_id: str
    notice: dict[str, Any]
    sky_map_fits: bytes | None = None
    sampler_input: SamplerInput | None = None

    def to_json(self) -> str:
        """Return the notice as one line."""
        return json.dumps(self.notice, separators=(",", ":"), allow_nan=False)


def get_revision(notice: dict[str, Any]) -> Revision:
    """Return a key that increases with each notice about one event. A test ranks lowest."""
    instruments = notice["event"]["instruments"] if notice["event"] else ()
    is_real = not notice["superevent_id"].startswith("M")
    return is_real, _TYPE_ORDER.index(notice["alert_type"]), len(instruments)


def build_alert(update: EventUpdate, is_test: bool) -> Alert:
    """Return the alert for `update`. `is_test` marks replayed or simulated data."""
    trigger, sky_map = update.trigger, update.sky_map
    fits = encode_fits(sky_map, trigger.id, trigger.gpstime) if sky_map else None
    notice = build_notice(
        "RETRACTION" if update.is_superseded else "UPDATE" if update.estimate else "PRELIMINARY",
        trigger,
        time_created=datetime.now(UTC),
        is_test=is_test,
        p_astro=trigger.p_astro,
        sky_map_fits=fits,
        distance=(sky_map.distance_mean, sky_map.distance_std) if sky_map else None,
        sky_map_detectors=sky_map.detectors if sky_map else (),
        estimate=update.estimate,
    )
    sampler_input = None
    if update.estimate and update.estimate.chirp_mass and not update.is_superseded:
        sampler_input = SamplerInput(update.event_strain, update.estimate)
    return Alert(trigger.id, notice, fits, sampler_input)
