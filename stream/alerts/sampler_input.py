"""What an event's posterior samples are computed from, in a form that can wait on disk."""

import io
from dataclasses import dataclass
from typing import Self

import numpy as np

from chirpwatch.kernels.storage import load_npz
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.records import Estimate


@dataclass(frozen=True)
class SamplerInput:
    """An event's strain, and the estimate whose chirp mass initializes the sampler."""

    event_strain: EventStrain
    estimate: Estimate

    def to_bytes(self) -> bytes:
        """Return the contents of an npz file."""
        file, estimate = io.BytesIO(), self.estimate.to_json()
        np.savez(file, allow_pickle=False, estimate=estimate, **vars(self.event_strain))
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse the result of `to_bytes`."""
        arrays = load_npz(io.BytesIO(data))
        estimate = Estimate.model_validate_json(arrays.pop("estimate").item())
        return cls(EventStrain.from_arrays(arrays), estimate)
