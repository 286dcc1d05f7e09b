"""Compiling the search's later kernels on a second core, while a first run compiles the others.

Both processes share Numba's cache on disk. Run this module to fill that cache in advance.
"""

import atexit
import gc
import os
import subprocess
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, get_type_hints

import numba
import numpy as np

from chirpwatch.kernels.backend import Kernel, compile_for_cpu

_MODULES = (
    *("sky_localization", "coincidence", "chisq", "matched_filter", "td_waveforms", "gating"),
    *("wavelet", "energy_mask", "qtransform", "drift", "whitening", "psd", "sorting", "fir"),
)
"""In the reverse of the order in which a search first needs them."""


def list_kernels() -> list[Kernel]:
    """Return the kernels to precompile, in order."""
    modules = (import_module(f"chirpwatch.kernels.{name}") for name in _MODULES)
    values = (value for module in modules for value in reversed(vars(module).values()))
    return [value for value in values if isinstance(value, Kernel)]


def get_signature(kernel: Kernel) -> tuple[Any, ...]:
    """Return the Numba types that the annotations of `kernel` declare."""
    annotations = get_type_hints(kernel.function, include_extras=True)
    return tuple(_get_type(value) for name, value in annotations.items() if name != "return")


def _get_type(annotation: Any) -> Any:
    if isinstance(annotation, type):
        return numba.from_dtype(np.dtype(annotation))
    dtype, axes = annotation.__metadata__[0].split(maxsplit=1)
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), axes.count(",") + 1, "C")


@cache
def start_precompiling() -> None:
    """Start the process on a second core, unless its last module is cached. It ends at exit."""
    # All functions in this directory have the same cache directory.
    cache_directory = Path(compile_for_cpu(list_kernels).stats.cache_path)
    is_cached = any(cache_directory.glob(f"{_MODULES[-1]}.*.nbi"))
    if not is_cached and (os.process_cpu_count() or 1) > 1:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stderr=subprocess.DEVNULL
        )
        atexit.register(process.wait)
        atexit.register(process.terminate)


if __name__ == "__main__":
    gc.disable()
    for kernel in list_kernels():
        kernel.run_on_cpu.compile(get_signature(kernel))
