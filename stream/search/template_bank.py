"""The template bank."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from types import ModuleType

import numpy as np

from chirpwatch.kernels.backend import Array
from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF, SEGMENT_DURATION
from chirpwatch.kernels.fd_waveforms import (
    compute_lead_times,
    expand_templates,
    taper_amplitudes,
    transform_waveforms,
)
from chirpwatch.kernels.storage import load_npz
from chirpwatch.kernels.td_waveforms import CompressedWaveforms
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.geometry import MAX_TEMPLATE_SECONDS
from chirpwatch.stream.core.paths import DEFAULT_BANK

MAX_ECCENTRIC_TEMPLATE_SECONDS = 3.0

_FIELD_NAMES = {
    "parameters": "parameters",
    "amplitudes": "amplitudes",
    "phases": "phases",
    "durations": "durations",
    "log_priors": "log_priors",
    "families": "neighbor_template_ids",
    "sources": "sky_samples",
    "eccentricities": "eccentricities",
    "orbit_indices": "waveform_indices",
    "orbit_planes": "waveform_byte_planes",
    "orbit_offsets": "waveform_offsets",
}
"""The field of each key in a bank file. The digest, which backgrounds store, uses this order."""


@dataclass(frozen=True)
class TemplateBank:
    """The circular templates, then any eccentric ones, with their priors and neighborhoods.

    parameters: (n, 4) detector-frame masses in solar masses, the larger first, and aligned spins.
    amplitudes, phases: (circular, knots), for `expand_templates`.
    durations: (n,) seconds before the merger.
    log_priors: (n,) the log of each template's weight, for the signals that it matches best.
    neighbor_template_ids: (coarse, size). A row has a template of the coarse bank, and then those
        most similar to it. Every template is in some row.
    sky_samples: for `compute_antenna_terms`, with H1 as the primary detector.
    eccentricities, waveform_indices: (eccentric,) the value at 15 Hz, and the time-domain waveform.
        One waveform serves several total masses.
    waveform_byte_planes, waveform_offsets: for `CompressedWaveforms.unpack`.
    """

    parameters: np.ndarray
    amplitudes: np.ndarray
    phases: np.ndarray
    durations: np.ndarray
    log_priors: np.ndarray
    neighbor_template_ids: np.ndarray
    sky_samples: np.ndarray
    eccentricities: np.ndarray = field(default_factory=partial(np.empty, 0, np.float32))
    waveform_indices: np.ndarray = field(default_factory=partial(np.empty, 0, np.int32))
    waveform_byte_planes: np.ndarray = field(default_factory=partial(np.empty, (2, 2, 0), np.uint8))
    waveform_offsets: np.ndarray = field(default_factory=partial(np.zeros, 1, int))

    @classmethod
    def load(cls, path: Path = DEFAULT_BANK) -> "TemplateBank":
        """Return the bank in the npz file at `path`."""
        try:
            return cls(**{_FIELD_NAMES[key]: array for key, array in load_npz(path).items()})
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{path} is not a valid template bank: `chirpwatch-train bank` makes one"
            ) from error

    def save(self, path: Path) -> None:
        """Write the bank to an npz file."""
        arrays = {key: getattr(self, name) for key, name in _FIELD_NAMES.items()}
        np.savez_compressed(path, **arrays)

    @property
    def digest(self) -> str:
        """A hash of all arrays."""
        data = b"".join(getattr(self, name).tobytes() for name in _FIELD_NAMES.values())
        return hashlib.sha256(data).hexdigest()[:16]

    @property
    def circular_template_count(self) -> int:
        """The number of circular templates."""
        return len(self.phases)

    def get_eccentricity(self, template_id: int) -> float:
        """Return a template's eccentricity at 15 Hz."""
        index = template_id - self.circular_template_count
        return float(self.eccentricities[index]) if index >= 0 else 0.0

    @cached_property
    def total_masses(self) -> np.ndarray:
        """(n,) in solar masses, in the detector frame."""
        return self.parameters[:, :2].sum(axis=1)

    @cached_property
    def _lead_times(self) -> np.ndarray:
        return compute_lead_times(self.phases)

    @cached_property
    def _get_waveforms(self) -> Callable[[ModuleType], CompressedWaveforms]:
        waveforms = CompressedWaveforms.unpack(self.waveform_byte_planes, self.waveform_offsets)
        return cache(waveforms.to_device)

    def compute_spectra(
        self,
        template_ids: np.ndarray,
        seconds: int = SEGMENT_DURATION,
        max_duration: float = MAX_TEMPLATE_SECONDS,
        xp: ModuleType = np,
    ) -> Array:
        """Return the spectra (n, bins) of `template_ids` (n,), in steps of 1/`seconds` Hz.

        The waveforms last at most `max_duration` seconds, and are computed on the device of `xp`.
        """
        template_ids = np.asarray(template_ids)
        spectra = xp.empty((len(template_ids), HIGH_FREQUENCY_CUTOFF * seconds), np.complex64)
        is_circular = template_ids < self.circular_template_count
        if len(rows := np.flatnonzero(is_circular)):
            ids = template_ids[rows]
            amplitudes = taper_amplitudes(self.amplitudes[ids], self._lead_times[ids], max_duration)
            knots = xp.asarray(np.array([amplitudes, self.phases[ids]], np.float32))
            spectra[xp.asarray(rows)] = expand_templates(knots, seconds)
        if len(rows := np.flatnonzero(~is_circular)):
            spectra[xp.asarray(rows)] = transform_waveforms(
                self._get_waveforms(xp),
                self.waveform_indices[template_ids[rows] - self.circular_template_count],
                self.total_masses[template_ids[rows]],
                seconds,
                min(max_duration, MAX_ECCENTRIC_TEMPLATE_SECONDS),
            )
        return spectra
