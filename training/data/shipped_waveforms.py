"""Generate the waveform files in the package, which the base install cannot compute.

python -m chirpwatch.training.data.shipped_waveforms OUTPUT_DIRECTORY
"""

from pathlib import Path

import numpy as np
import typer

from chirpwatch.kernels.storage import open_atomic
from chirpwatch.models.features import heterodyne
from chirpwatch.stream.simulation.eccentric import ECCENTRICITY, MASSES, WAVEFORM_FILE
from chirpwatch.training.data.waveforms import generate_knots, pack_knots

_REFERENCE_TOTAL_MASS = 14
"""In solar masses: the lowest of the bank, at which the references must fill a segment."""


def write_shipped_waveforms(output_directory: Path) -> None:
    """Write the estimator's reference waveforms and the demo's eccentric waveform."""
    references = [(_REFERENCE_TOTAL_MASS, 1, spin, spin, 0) for spin in heterodyne.REFERENCE_SPINS]
    demo = [(sum(MASSES), MASSES[1] / MASSES[0], 0, 0, ECCENTRICITY)]
    output_directory.mkdir(parents=True, exist_ok=True)
    for path, parameters in ((heterodyne.REFERENCES_PATH, references), (WAVEFORM_FILE, demo)):
        # The training waveforms come from the same code, so eccentricity has the same definition.
        knots = [generate_knots(row, 0.0, heterodyne.HETERODYNE_DURATION) for row in parameters]
        with open_atomic(output_directory / path.name) as file:
            np.savez_compressed(file, **vars(pack_knots(knots)))


if __name__ == "__main__":
    typer.run(write_shipped_waveforms)
