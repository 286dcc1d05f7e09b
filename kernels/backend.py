"""One source for each kernel, compiled for the CPU or for CUDA.

A kernel is a function with two levels of parallel loops:

    for row in iterate_rows(row_count):
        for column in iterate_columns(column_count):
            ...

On the CPU both are `range`, and the inner loop vectorizes. On CUDA, adjacent threads take adjacent
columns. The threads of one row are its lanes. In a `ReductionKernel` they are one warp, and
`sum_lanes` and `max_lanes` combine their partial results; on the CPU a row has a single lane.

A kernel's annotations give each array's type and axes, as in `Annotated[Array, "int32 (pair, 2)"]`.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from types import ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

Array = Any
"""A NumPy or a CuPy array."""

WARP_SIZE = 32

# The CUDA launcher compiles a kernel with these four names bound to its own device functions.
iterate_rows = iterate_columns = range
sum_lanes: Any = np.float32
max_lanes: Any = np.int64

_COMPILE_OPTIONS: dict[str, Any] = {
    # Sums may be reordered so that they vectorize; NaN and infinity keep their meaning.
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    # Kernels allocate nothing, and reference counting would cost more than a short row.
    "_nrt": False,
    "no_cfunc_wrapper": True,
}

device_function = register_jitable(forceinline=True, **_COMPILE_OPTIONS)
"""Decorator for a scalar function that kernels call on either device."""


def compile_for_cpu(function: Callable[..., Any]) -> Any:
    """Return `function`, compiled at its first call and cached on disk."""
    return numba.njit(function, cache=True, nogil=True, **_COMPILE_OPTIONS)


class Kernel:
    """Runs a kernel function on the device that holds its first argument."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __call__(self, grid: tuple[int, ...], *arguments: Any) -> None:
        """`grid` is the (rows, lanes) of CUDA threads. It sets the speed, and never the result."""
        if isinstance(arguments[0], np.ndarray):
            self.run_on_cpu(*arguments)
        else:
            launcher = _import_module("chirpwatch.kernels.cuda_launcher")
            launcher.launch(self.function, grid, arguments)

    @cached_property
    def run_on_cpu(self) -> Any:
        """Numba's dispatcher for the function."""
        return compile_for_cpu(self.function)


class ReductionKernel(Kernel):
    """A kernel that calls `sum_lanes` or `max_lanes`. Its grid is (rows,), with a warp for each."""

    def __call__(self, grid: tuple[int, ...], *arguments: Any) -> None:
        super().__call__((grid[0], WARP_SIZE), *arguments)


_import_module = cache(importlib.import_module)


def get_device_module(device: str) -> ModuleType:
    """Return NumPy for "cpu", and CuPy for "cuda"."""
    return np if device == "cpu" else _import_module("cupy")


def get_array_module(array: Array) -> ModuleType:
    """Return NumPy or CuPy, whichever holds `array`."""
    return np if isinstance(array, np.ndarray) else _import_module("cupy")


def get_fft_module(array: Array) -> ModuleType:
    """Return SciPy's or CuPy's general FFT functions. The search's own transforms are in `fft`."""
    return _import_module("scipy.fft" if isinstance(array, np.ndarray) else "cupyx.scipy.fft")


def to_host(array: Array) -> np.ndarray:
    """Return `array` as a NumPy array. This waits for a GPU."""
    return array if isinstance(array, np.ndarray) else array.get()


def iterate_tiles(xp: ModuleType, count: int, cpu_size: int, gpu_size: int = 0) -> Iterator[slice]:
    """Yield slices that cover `count` rows: they fit a CPU's cache, or bound a GPU's memory.

    With no `gpu_size`, a GPU takes all rows at once.
    """
    size = cpu_size if xp is np else gpu_size or max(count, 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
