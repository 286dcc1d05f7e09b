"""Records, durations and unsearched time as text."""

from collections.abc import Iterable, Sequence

from igwn_segments import segment, segmentlist
from rich import box
from rich.console import Console
from rich.table import Table

from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.core.gps_time import to_seconds
from chirpwatch.stream.core.segment_tracker import ANALYZED, StateSegment
from chirpwatch.stream.records import Estimate, Interval, Record, Trigger

_UNIT_SECONDS = {"yr": 365.25 * 86400, "d": 86400.0, "h": 3600.0, "min": 60.0, "s": 1.0}
_MAX_UNSEARCHED_LINES = 5


def choose_time_unit(seconds: float, min_count: float = 3) -> tuple[str, float]:
    """Return the symbol and the seconds of the largest unit that fits `min_count` times."""
    units = _UNIT_SECONDS.items()
    return next((unit for unit in units if seconds >= min_count * unit[1]), ("s", 1.0))


def format_duration(seconds: float) -> str:
    """Return a duration with its unit, such as "8.5 s" or "3.2 h"."""
    unit, unit_seconds = choose_time_unit(seconds)
    return f"{seconds:.4g} s" if unit == "s" else f"{seconds / unit_seconds:,.1f} {unit}"


def format_far(trigger: Trigger) -> str:
    """Return the false-alarm rate as "1 in 2.5 d", after "<" if it is an upper limit."""
    if trigger.far <= 0:
        return f"{trigger.far:g} Hz"
    interval = 1 / trigger.far
    unit, unit_seconds = choose_time_unit(interval, min_count=1)
    return f"{'< ' * trigger.far_is_upper_limit}1 in {interval / unit_seconds:.3g} {unit}"


def format_interval(interval: Interval | None, digits: int) -> str:
    """Return "median (lower-upper)" with `digits` decimals, or "-" for None."""
    if interval is None:
        return "-"
    median, lower, upper = (
        f"{value:z.{digits}f}" for value in (interval.median, interval.lower, interval.upper)
    )
    return f"{median} ({lower}{' to ' if lower.startswith('-') else '-'}{upper})"


def _format_eccentricity(estimate: Estimate | None, field: str) -> str:
    interval = getattr(estimate, field, None)
    if estimate and interval and estimate.eccentricity_is_upper_limit:
        return f"< {interval.upper:.2f}"
    return format_interval(interval, 2)


def format_estimate(estimate: Estimate | None) -> dict[str, str]:
    """Return the estimated values by column heading. An absent value is "-"."""
    log_odds = estimate.log_odds_eccentric if estimate else None
    return {
        "chirp mass (90%)": format_interval(estimate.chirp_mass if estimate else None, 1),
        "eccentricity (90%)": _format_eccentricity(estimate, "eccentricity"),
        "ln odds": "-" if log_odds is None else f"{log_odds:+z.1f}",
    }


def format_details(estimate: Estimate) -> dict[str, str]:
    """Return the values that tables have no room for, by heading. An absent value is omitted."""
    limit = estimate.max_eccentricity
    cells = {
        "eccentricity at 10 Hz (90%)": _format_eccentricity(estimate, "eccentricity_10hz"),
        "prior's largest eccentricity": "-" if limit is None else f"{limit:.2f}",
        "mass ratio (90%)": format_interval(estimate.mass_ratio, 2),
        "effective spin (90%)": format_interval(estimate.chi_eff, 2),
        "source-frame chirp mass (90%)": format_interval(estimate.chirp_mass_source, 1),
    }
    return {heading: text for heading, text in cells.items() if text != "-"}


def format_localization(estimate: Estimate | None) -> dict[str, str]:
    """Return the sky map's values by column heading. An absent value is "-"."""
    area = estimate.sky_area_90 if estimate else None
    distance = estimate.luminosity_distance if estimate else None
    return {
        "distance, Mpc (90%)": format_interval(distance, 0),
        "area, deg2 (90%)": "-" if area is None else f"{area:.0f}",
    }


def format_p_astro(trigger: Trigger | None) -> str:
    """Return p_astro with two decimals, which never round to certainty, or "-" if it is absent."""
    if trigger is None or (p_astro := trigger.p_astro) is None:
        return "-"
    return "> 0.99" if p_astro > 0.99 else "< 0.01" if p_astro < 0.01 else f"{p_astro:.2f}"


def format_row(record: Record) -> dict[str, str]:
    """Return the record's table cells by column heading."""
    if isinstance(record, Trigger):
        status = ["significant"] if record.significant else []
        status += [f"supersedes {record.supersedes}"] if record.supersedes else []
        return {
            "id": record.id,
            "GPS time": f"{record.gpstime:.3f}",
            "detectors": " ".join(record.ifos),
            "SNR": f"{record.snr:.1f}",
            "false alarms": format_far(record),
            "p_astro": format_p_astro(record),
            "flags": " ".join([*record.flags, *status]),
        }
    return {"id": record.id, **format_estimate(record), "flags": " ".join(record.flags)}


def format_line(record: Record) -> str:
    """Return the record as one line for a log."""
    row = ", ".join(f"{name} {text}" for name, text in format_row(record).items() if text)
    return f"{record.kind}: {row}"


def print_records(records: Sequence[Record]) -> None:
    """Print tables of the triggers, the estimates and their sources to standard output."""
    console = Console(markup=False, highlight=False)
    if not records:
        console.print("No triggers.")
    triggers = [format_row(record) for record in records if isinstance(record, Trigger)]
    estimates = {record.id: record for record in records if isinstance(record, Estimate)}
    # Beside p_astro, the flags would not fit in 80 columns.
    sources = [
        {"id": row["id"], "p_astro": row.pop("p_astro")}
        | format_localization(estimates.get(row["id"]))
        for row in triggers
    ]
    tables = {
        "Triggers": triggers,
        "Estimates": list(map(format_row, estimates.values())),
        "Sources": sources,
    }
    for title, rows in tables.items():
        if rows:
            table = Table(
                title=title,
                title_justify="left",
                box=box.SIMPLE_HEAD,
                padding=(0, 1, 0, 0),
                pad_edge=False,
            )
            for name in rows[0]:
                table.add_column(name, no_wrap=name != "flags", overflow="fold")
            for row in rows:
                table.add_row(*row.values())
            console.print(table)


def to_segmentlist(segments: Iterable[StateSegment]) -> segmentlist:
    """Return the union of the ticks of `segments`."""
    return segmentlist(segment(item.start, item.end) for item in segments).coalesce()


def format_unsearched_time(segments: Sequence[StateSegment], start: int, end: int) -> list[str]:
    """Return lines on the time from tick `start` to `end` in which no detector was analyzed.

    The longest intervals get a line each, with the states of the `segments` that overlap them.
    """
    segments = [item for item in segments if item.detector in SEARCH_DETECTORS]
    analyzed = to_segmentlist(item for item in segments if item.state == ANALYZED)
    unsearched = segmentlist([segment(start, end)]) - analyzed
    by_duration, lines = sorted(unsearched, key=abs, reverse=True), []
    for interval in sorted(by_duration[:_MAX_UNSEARCHED_LINES]):
        states = [
            item.state for item in segments if interval.intersects(segment(item.start, item.end))
        ]
        first, last = map(to_seconds, interval)
        lines.append(
            f"Not searched: GPS {first:.1f} to {last:.1f} ({format_duration(last - first)}; "
            f"{', '.join(dict.fromkeys(states)) or 'no data'})"
        )
    if others := by_duration[_MAX_UNSEARCHED_LINES:]:
        total = format_duration(to_seconds(sum(map(abs, others))))
        lines.append(f"Not searched: {len(others)} more, {total} in total")
    return lines
