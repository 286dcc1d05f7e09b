"""Timing a function, and printing the results."""

import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]


@dataclass(frozen=True)
class BenchmarkConfig:
    """The options of a benchmark run.

    is_small: use small inputs, only to check that the benchmarks work.
    directory: for temporary files.
    baseline_checkout: a checkout of another commit, whose searches are timed too.
    real_strain: a directory of real detector data to search.
    """

    is_small: bool
    directory: Path
    baseline_checkout: Path | None = None
    real_strain: Path | None = None

    @property
    def min_seconds(self) -> float:
        """The minimum duration of each measurement."""
        return 0.01 if self.is_small else 0.5


def get_processor_name() -> str:
    """Return the CPU's model name."""
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return names[0] if names else platform.machine()


def measure_durations(function: Callable[[], object], min_seconds: float = 1.0) -> np.ndarray:
    """Return the seconds of each call after a warm-up: at least three, and `min_seconds` in all."""
    function()
    durations: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while len(durations) < 3 or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return np.array(durations)


def summarize_durations(durations: Sequence[float] | np.ndarray) -> Row:
    """Summarize `durations` in seconds. For 100 or fewer, the 99th percentile is the maximum."""
    return {
        "runs": len(durations),
        "median (ms)": 1e3 * np.median(durations),
        "p99 (ms)": 1e3 * np.percentile(durations, 99, method="higher"),
    }


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return "" if value is None else str(value)


def print_table(title: str, rows: Sequence[Row]) -> None:
    """Print `rows` as a Markdown table. A row may lack some columns."""
    columns = {name: value for row in rows for name, value in row.items()}
    alignments = ("---" if isinstance(value, str) else "---:" for value in columns.values())
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'|'.join(alignments)}|")
    for row in rows:
        print(f"| {' | '.join(_format_cell(row.get(name)) for name in columns)} |", flush=True)


def run_sections(
    sections: Mapping[str, Callable[..., bool]], names: Iterable[str], *arguments: Any
) -> bool:
    """Call each of the named `sections`, and return whether any reports a missed target."""
    missed = []
    for name in names:
        print(f"\n## {name}", flush=True)
        missed += [] if sections[name](*arguments) else [name]
    print(f"\nMissed targets: {', '.join(missed) or 'none'}")
    return bool(missed)
