"""Each network's configuration and its inputs, for both training and the search."""

from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any, Literal

import numpy as np

from chirpwatch.kernels import fft
from chirpwatch.kernels.backend import Array, get_array_module
from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.kernels.energy_mask import ALPHA, MASK_LENGTH, compute_energy_mask
from chirpwatch.kernels.qtransform import compute_q_image
from chirpwatch.models.features import heterodyne

Network = Literal["edat", "edat-paper", "strain-cnn", "image-cnn", "eanet", "eanet-paper"]

SPECTROGRAM_SIZE = 256
SECONDS_BEFORE_MERGER, SECONDS_AFTER_MERGER = 10, 2
"""The extent of a spectrogram. Every estimator's strain starts SECONDS_BEFORE_MERGER early."""

_HETERODYNE_START = round((SECONDS_BEFORE_MERGER - heterodyne.MERGER_TIME) * SAMPLE_RATE)
HETERODYNE_SLICE = slice(
    _HETERODYNE_START, _HETERODYNE_START + heterodyne.HETERODYNE_DURATION * SAMPLE_RATE
)
"""The samples of that strain that `Heterodyner` reads."""

_SPECTROGRAM_Q = 16.0
_EDAT_INPUT_SHAPES = {"windows": (SAMPLE_RATE,), "energies": (MASK_LENGTH,)}

INPUT_SHAPES: dict[Network, dict[str, tuple[int, ...]]] = {
    "edat": dict(_EDAT_INPUT_SHAPES),
    "edat-paper": dict(_EDAT_INPUT_SHAPES),
    "strain-cnn": {"windows": (SAMPLE_RATE,)},
    "image-cnn": {"pictures": (MASK_LENGTH, MASK_LENGTH)},
    "eanet": {
        "series": (heterodyne.CHANNEL_COUNT, heterodyne.PHASE_BIN_COUNT),
        "context": (heterodyne.CONTEXT_SIZE,),
    },
    "eanet-paper": {"spectrograms": (2, SPECTROGRAM_SIZE, SPECTROGRAM_SIZE)},
}
"""The shape of one sample of each input. The keys are the ONNX input names, in order."""


@dataclass(frozen=True)
class ModelConfig:
    """A network architecture and its inputs. Model cards and weight files store these fields.

    options: the keyword arguments of the network's class.
    alpha: the mixing weight of a screen's energy mask (see `compute_energy_mask`).
    is_masked: if false, the energy mask is all ones.
    """

    network: Network
    options: dict[str, Any] = field(default_factory=dict)
    alpha: float = ALPHA
    is_masked: bool = True

    @property
    def role(self) -> Literal["screen", "estimator"]:
        """The setting that accepts this network."""
        return "estimator" if self.network in ("eanet", "eanet-paper") else "screen"

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one sample of each input, by name."""
        return INPUT_SHAPES[self.network]

    @property
    def is_baseline(self) -> bool:
        """Whether the network is only trained for comparison, and cannot be exported."""
        return self.network in ("strain-cnn", "image-cnn")

    @property
    def is_glitch_trained_screen(self) -> bool:
        """Whether this screen is trained on glitches over the full band, so its score can rank."""
        return self.network == "edat"

    @property
    def uses_spectrograms(self) -> bool:
        """Whether this estimator regresses point estimates from spectrograms, with no posterior."""
        return self.network == "eanet-paper"

    def compute_screen_inputs(self, windows: Array) -> dict[str, Array]:
        """Return a screen's inputs, by name, for whitened `windows` (n, SAMPLE_RATE)."""
        xp = get_array_module(windows)
        if not self.is_glitch_trained_screen:
            windows = _apply_highpass(windows)
        if self.network == "strain-cnn":
            return {"windows": windows}
        if self.network == "image-cnn":
            return {"pictures": compute_q_image(windows, MASK_LENGTH)}
        if self.is_masked:
            return {"windows": windows, "energies": compute_energy_mask(windows, self.alpha)}
        return {"windows": windows, "energies": xp.ones((len(windows), MASK_LENGTH), np.float32)}


@cache
def _get_highpass_response(xp: ModuleType) -> Array:
    frequencies = np.fft.rfftfreq(SAMPLE_RATE, 1 / SAMPLE_RATE)
    return xp.asarray(np.clip((frequencies - 27) / 6, 0, 1), np.float32)


def _apply_highpass(windows: Array) -> Array:
    """Limit `windows` to the EDAT paper's band, 30 to 512 Hz. Whitening sets the upper edge."""
    response = _get_highpass_response(get_array_module(windows))
    return fft.irfft(fft.rfft(windows) * response) / SAMPLE_RATE


def compute_spectrograms(strains: Array) -> Array:
    """Return Q-transforms (n, 2, size, size) of whitened H1 and L1 `strains` (n, 2, samples)."""
    rows = strains.reshape(-1, strains.shape[2])
    images = compute_q_image(rows, SPECTROGRAM_SIZE, _SPECTROGRAM_Q)
    return images.reshape(-1, 2, SPECTROGRAM_SIZE, SPECTROGRAM_SIZE)


def compute_psd_shapes(responses: np.ndarray) -> np.ndarray:
    """Return log sensitivities (n, bands), relative to the best band, of `responses` (n, bins)."""
    starts = heterodyne.HETERODYNE_DURATION * np.array([22, 30, 45, 70, 150, 300])
    widths = np.diff(starts, append=responses.shape[1])
    levels = np.log(np.add.reduceat(np.abs(responses), starts, axis=1) / widths)
    return levels - levels.max(axis=1, keepdims=True)
