"""Search each real event's files, and print a table that compares them with the catalog.

DATA_DIRECTORY holds `events.csv` and `events/`. Settings other than the models are the defaults.
"""

from pathlib import Path

import typer

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.offline.archive_search import analyze_event
from chirpwatch.stream.outputs.formatting import format_estimate, format_far
from chirpwatch.stream.settings import DEFAULTS, Settings
from chirpwatch.stream.sources.archive.archive import Archive
from support.real_events import read_catalog, search_event


def main(
    data_directory: Path, screen: str = DEFAULTS.screen, estimator: str = DEFAULTS.estimator
) -> None:
    settings = Settings(screen=screen, estimator=estimator)
    print("| event | detectors | SNR | FAR | catalog | chirp mass | eccentricity | ln odds |")
    print("|---|---|---:|---|---:|---|---|---:|")
    unmatched_lines, is_covered = [], []
    for name, row in read_catalog(data_directory).items():
        result, mass = search_event(data_directory, row, settings), row["chirp_mass_detector"]
        unmatched_lines += [
            f"Away from {name}: {item.gpstime:.2f} {item.ifos} SNR {item.snr} {format_far(item)}"
            for item in result.unmatched_triggers
        ]
        trigger_cells = ["-"] * 3
        if trigger := result.trigger:
            trigger_cells = [" ".join(trigger.ifos), f"{trigger.snr:.1f}", format_far(trigger)]
        try:
            archive = Archive([data_directory / "events" / name])
            estimate = result.estimate or analyze_event(archive, float(row["gps"]), settings)[0]
        except InputError:
            estimate_cells = ["too little data", "", ""]
        else:
            estimate_cells = [" ".join(f"`{flag}`" for flag in estimate.flags), "", ""]
            if interval := estimate.chirp_mass:
                estimate_cells = list(format_estimate(estimate).values())
                estimate_cells[1] += " (prior)" * ("eccentricity_unconstrained" in estimate.flags)
                is_covered += [interval.lower <= float(mass) <= interval.upper] if mass else []
        print(f"| {' | '.join([name, *trigger_cells, mass or '-', *estimate_cells])} |", flush=True)
    counts = f"{sum(is_covered)} of {len(is_covered)}"
    print(f"\nThe interval contains the catalog's chirp mass for {counts}.")
    print(*unmatched_lines, sep="\n")


if __name__ == "__main__":
    typer.run(main)
