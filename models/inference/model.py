"""Loading an exported model and running it on the selected device and runtime."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from chirpwatch.kernels.backend import Array, to_host
from chirpwatch.models.features.inputs import ModelConfig
from chirpwatch.models.inference.devices import Device, Runtime, resolve_device, resolve_runtime
from chirpwatch.models.inference.self_test import (
    HALF_TOLERANCE,
    SELF_TEST_BATCH_SIZE,
    SINGLE_TOLERANCE,
    check_outputs,
    make_self_test_inputs,
)
from chirpwatch.models.model_card import WEIGHTS_DIRECTORY, upgrade_card

CARD_FORMAT = 1

WINOGRAD_SUFFIX = ".winograd.onnx"
"""Of an optional, faster graph with the same outputs. The plain graph's hash names the model."""

RunFunction = Callable[[dict[str, Array]], np.ndarray]


def list_shipped_models() -> list[str]:
    """Return the names of the models in the package, sorted."""
    return sorted(path.stem for path in WEIGHTS_DIRECTORY.glob("*.safetensors"))


def get_model_path(name: str) -> Path:
    """Return the .onnx file of the shipped model `name`, or else `name` as a path."""
    return WEIGHTS_DIRECTORY / f"{name}.onnx" if name in list_shipped_models() else Path(name)


def _load_onnx_graph(graph: bytes) -> RunFunction:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # The networks are too small to gain from threads, whose busy-waiting occupies a core.
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


class Model:
    """An exported network with its `card`, loaded from the .onnx file `path` and self-tested.

    `device` and `runtime` hold the resolved values, never "auto". Raises DeviceError if either is
    unavailable, and ModelError if the outputs differ from the card's reference outputs.
    """

    def __init__(self, path: Path, device: Device = "cpu", runtime: Runtime = "auto") -> None:
        self.device = resolve_device(device, runtime)
        self.runtime = resolve_runtime(self.device, runtime)
        graph, stored_card = path.read_bytes(), json.loads(path.with_suffix(".json").read_bytes())
        self.config = ModelConfig(**stored_card["design"])
        self.card = upgrade_card(
            stored_card,
            lambda: _load_onnx_graph(graph)(make_self_test_inputs(self.config)).tolist(),
        )
        self.digest = hashlib.sha256(graph).hexdigest()[:16]
        self._run: RunFunction
        self.run_on_device: Callable[[dict[str, Array]], Array]
        """Like a call, but the output stays on the device and may have overflowed its precision."""
        if self.runtime == "onnx":
            if (winograd_path := path.with_suffix(WINOGRAD_SUFFIX)).exists():
                graph = winograd_path.read_bytes()
            self._run = self.run_on_device = _load_onnx_graph(graph)
            batch_sizes = [SELF_TEST_BATCH_SIZE]
        else:
            from chirpwatch.models.inference.torch_backend import TorchRuntime

            backend = TorchRuntime(path.with_suffix(".safetensors"), self.device, self.runtime)
            self._run, self.run_on_device = backend, backend.run_on_device
            batch_sizes = backend.batch_sizes
        expected = np.array(self.card["probe_outputs"])
        tolerance = HALF_TOLERANCE if self.device == "cuda" else SINGLE_TOLERANCE
        for batch_size in batch_sizes:
            outputs = to_host(self.run_on_device(make_self_test_inputs(self.config, batch_size)))
            check_outputs(outputs, expected, tolerance, f"{path.stem} on {self.runtime}")

    def __call__(self, **inputs: Array) -> np.ndarray:
        """Return the output (n, ...) on the host for NumPy inputs, or on "cuda" CuPy inputs too."""
        return self._run(inputs)
