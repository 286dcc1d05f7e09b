"""The demo's eccentric injection: one stored SEOBNRv5EHM waveform, the (2,2) mode without spins."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

from chirpwatch.kernels.storage import load_npz
from chirpwatch.kernels.td_waveforms import CompressedWaveforms
from chirpwatch.stream.simulation.injections import Injection, compute_waveform_polarizations

WAVEFORM_FILE = Path(__file__).parents[1] / "data" / "eccentric-orbit.npz"
MASSES = 28.0, 22.0
ECCENTRICITY = 0.25
"""At the estimator's reference frequency. The value is valid only for MASSES."""


@dataclass(frozen=True)
class EccentricInjection(Injection):
    """An injection of the stored waveform. `mass1` and `mass2` must be MASSES."""

    @override
    def compute_polarizations(self, rate: int) -> tuple[Any, Any]:
        """Return plus and cross as LAL series at `rate` Hz, of arbitrary scale."""
        waveform = CompressedWaveforms(**load_npz(WAVEFORM_FILE))
        return compute_waveform_polarizations(self, waveform, rate)
