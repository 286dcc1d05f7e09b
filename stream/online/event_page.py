"""The status server's page for one trigger, and its sky map as an image."""

import io
import threading
from collections.abc import Sequence
from importlib.resources import files
from weakref import WeakKeyDictionary

import jinja2

from chirpwatch.stream.alerts.sky_map import SkyMap
from chirpwatch.stream.outputs.formatting import format_details, format_localization, format_row
from chirpwatch.stream.records import Record, Trigger

_images: WeakKeyDictionary[SkyMap, bytes] = WeakKeyDictionary()
_plot_lock = threading.Lock()


def summarize_events(records: Sequence[Record]) -> dict[str, dict[str, str]]:
    """Return the table cells of each event's trigger and estimate, by id and column heading."""
    events: dict[str, dict[str, str]] = {}
    for record in records:
        event, row = events.setdefault(record.id, {}), format_row(record)
        flags = dict.fromkeys(f"{event.pop('flags', '')} {row.pop('flags')}".split())
        extra = (
            {"UTC": record.utc or "-"}
            if isinstance(record, Trigger)
            else format_localization(record) | format_details(record)
        )
        event |= row | extra | {"flags": " ".join(flags)}
    return events


def render_event_page(cells: dict[str, str], has_sky_map: bool) -> bytes:
    """Return the HTML page of an event with `cells` from `summarize_events`."""
    text = files(__package__).joinpath("templates/event.html").read_text(encoding="utf-8")
    template = jinja2.Template(text, autoescape=True)
    return template.render(cells=cells, has_sky_map=has_sky_map).encode()


def render_sky_map(sky_map: SkyMap) -> bytes:
    """Return a PNG image. Each map is plotted once, since plotting competes with the search."""
    from chirpwatch.stream.alerts.sky_plot import plot_sky_map

    with _plot_lock:
        if sky_map not in _images:
            plot_sky_map(sky_map).savefig(image := io.BytesIO(), format="png", dpi=120)
            _images[sky_map] = image.getvalue()
        return _images[sky_map]
