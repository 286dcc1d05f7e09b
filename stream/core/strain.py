"""What sources pass to the engine: blocks of strain, and gaps. Times are in ticks."""

from dataclasses import dataclass

import numpy as np

from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND

SAMPLE_RATES = (1024, 2048, 4096, 8192, 16384)

NOT_OBSERVING = "not observing"
"""The cause of a gap after which the detector's PSD estimate is reset."""


@dataclass(frozen=True)
class StrainBlock:
    """Consecutive samples of one detector's strain, of any length.

    `start` is in ticks and falls on a sample of `rate` (Hz, one of SAMPLE_RATES). `flags` are
    data-quality flags that apply to the whole block and do not veto it.
    """

    detector: str
    start: int
    rate: int
    strain: np.ndarray
    flags: frozenset[str] = frozenset()

    @property
    def end(self) -> int:
        """The tick after the last sample."""
        return self.start + len(self.strain) * (TICKS_PER_SECOND // self.rate)

    def clip(self, start: int, end: int) -> "StrainBlock":
        """Return the samples, possibly none, from tick `start` to `end` within the block."""
        if start == self.start and end == self.end:
            return self
        spacing = TICKS_PER_SECOND // self.rate
        first, last = (-((self.start - tick) // spacing) for tick in (start, end))
        start, strain = self.start + first * spacing, self.strain[first:last]
        return StrainBlock(self.detector, start, self.rate, strain, self.flags)


@dataclass(frozen=True)
class Gap:
    """Ticks `start` to `end`, for which a detector has no usable strain.

    The engine analyzes a time once every detector has a strain block or a gap that includes it.
    """

    detector: str
    start: int
    end: int
    cause: str


Block = StrainBlock | Gap
