"""A records file and its event data as one HTML page, which has no script and loads nothing."""

import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import jinja2

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import format_utc, to_seconds
from chirpwatch.stream.outputs import formatting
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.outputs.record_file import Event, read_events
from chirpwatch.stream.report.duty_cycle import DutyCycle
from chirpwatch.stream.report.event_plotter import EventPlotter
from chirpwatch.stream.report.timeline_plot import plot_timeline
from chirpwatch.stream.settings import Settings

logger = logging.getLogger(__name__)

MAX_PLOTTED_EVENTS, MAX_LISTED_EVENTS, MAX_LISTED_GAPS = 20, 2000, 100
MAX_SAMPLED_EVENTS = 3
"""Sampling takes as long as an event's other figures, so only the most significant are sampled."""


def write_report(
    page: Path,
    records: Path,
    settings: Settings,
    ids: Sequence[str],
    alert_directory: Path,
    may_sample: bool = True,
) -> None:
    """Write `page`, and log its URL. It plots the events `ids`, or else the most significant.

    Posterior samples come from `alert_directory`. Missing ones are computed if `may_sample` is set.
    """
    events, store = read_events(records), EventDataStore.from_records_path(records)
    if unknown := set(ids) - {event.record.id for event in events}:
        raise InputError(f"{records} has no record with the id {min(unknown)}")
    ranked = sorted(events, key=lambda event: (event.record.id not in ids, *_get_rank_key(event)))
    plotter = EventPlotter(store, settings, alert_directory)
    plotted = [
        plotter.plot_event(event, may_sample and rank < (len(ids) or MAX_SAMPLED_EVENTS))
        for rank, event in enumerate(ranked[: len(set(ids)) or MAX_PLOTTED_EVENTS])
    ]
    plotted.sort(key=lambda figures: figures.event.record.gpstime)
    for note in dict.fromkeys(note for figures in plotted for note in figures.notes):
        logger.warning("%s", note)
    triggers = [event.trigger for event in events if event.trigger]
    duty_cycle = DutyCycle(segments) if (segments := store.read_segments()) else None
    template = _build_environment().get_template("report.html")
    html = template.render(
        name=records.name.encode(errors="replace").decode(),
        version=version("chirpwatch"),
        events=events,
        triggers=triggers,
        listed=_sort_by_time(ranked[:MAX_LISTED_EVENTS]),
        plotted={figures.event.record.id: figures for figures in plotted},
        duty_cycle=duty_cycle,
        timeline=plot_timeline(triggers, duty_cycle) if triggers or duty_cycle else None,
        max_listed_gaps=MAX_LISTED_GAPS,
    )
    page.write_text(html, encoding="utf-8")
    logger.info("The report: %s", page.absolute().as_uri())


def _get_rank_key(event: Event) -> tuple[float, float]:
    """Triggers with an upper limit come first, ordered by SNR: the limits are not comparable."""
    trigger = event.trigger
    if trigger is None:
        return float("inf"), -event.record.snr
    return 0 if trigger.far_is_upper_limit else trigger.far, -trigger.reweighted_snr


def _sort_by_time(events: Sequence[Event]) -> list[Event]:
    return sorted(events, key=lambda event: event.record.gpstime)


def _format_utc_second(gpstime: float) -> str:
    """LAL stores GPS seconds in 32 bits."""
    return format_utc(int(gpstime), digits=0).replace("T", " ") if 0 <= gpstime < 2**31 else "-"


def _build_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        utc=_format_utc_second,
        duration=formatting.format_duration,
        far=formatting.format_far,
        interval=formatting.format_interval,
        estimate_cells=formatting.format_estimate,
        detail_cells=formatting.format_details,
        localization_cells=formatting.format_localization,
        p_astro=formatting.format_p_astro,
        seconds=to_seconds,
    )
    return environment
