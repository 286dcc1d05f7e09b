"""Unnormalized single-precision FFTs along the last axis, for the search's own sizes.

On the CPU, a row's result does not depend on the size of its batch. FFTW is twice as quick as SciPy
for complex and long real transforms; SciPy, which vectorizes across rows, takes short real ones.

A cuFFT plan is made for one batch size. So on a GPU a batch is transformed in parts whose sizes are
powers of two, and a few plans for each length serve any number of rows.
"""

import sys
import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np
import scipy.fft

from chirpwatch.kernels.backend import Array, get_array_module

Kind = Literal["rfft", "irfft", "fft", "ifft"]
Plan = Callable[[Array, Array], None]

WISDOM_PATH = Path(__file__).with_name("fftw.wisdom")
"""FFTW's plans for single long rows, from benchmarks/fft_plans.py: a third quicker than estimated.

Measuring them in each run would make the rounding depend on timings. Another build ignores them.
"""

_CPU_BUFFER_POINTS, _GPU_BUFFER_POINTS = 2**15, 2**24
_MAX_SCIPY_LENGTH = 8192
_MAX_CACHED_PLANS, _MIN_ROW_BY_ROW_LENGTH = 128, 4096

_ALIGNMENT_BYTES = 16
"""What NumPy's allocations have, and FFTW's vector instructions need."""


def rfft(series: Array) -> Array:
    """Return the spectra (..., n // 2 + 1) of float32 `series` (..., n)."""
    if isinstance(series, np.ndarray) and series.shape[-1] <= _MAX_SCIPY_LENGTH:
        return scipy.fft.rfft(series.astype(np.float32, copy=False))
    return _transform("rfft", series, series.shape[-1])


def irfft(spectra: Array) -> Array:
    """Return n times the series (..., n) of complex64 `spectra`, which it may overwrite."""
    length = 2 * spectra.shape[-1] - 2
    if isinstance(spectra, np.ndarray) and length <= _MAX_SCIPY_LENGTH:
        return scipy.fft.irfft(spectra, norm="forward")
    return _transform("irfft", spectra, length)


def fft(series: Array) -> Array:
    """Return the spectra (..., n) of complex64 `series` (..., n)."""
    return _transform("fft", series, series.shape[-1])


def ifft(spectra: Array) -> Array:
    """Return n times the series (..., n) of complex64 `spectra` (..., n)."""
    return _transform("ifft", spectra, spectra.shape[-1])


class IfftBuffer:
    """Fixed arrays for the inverse FFTs of up to `max_row_count` rows at a time.

    They fit a CPU's cache. All instances of one thread and device share the same memory.
    """

    def __init__(self, xp: ModuleType, length: int, thread_id: int) -> None:
        self._inputs, self._outputs = _allocate_buffers(xp, thread_id).reshape(2, -1, length)
        self.max_row_count = len(self._inputs)
        self.get_batch = lru_cache(_MAX_CACHED_PLANS)(self._make_batch)
        """Return, for a row count, the inputs, the outputs, and a call that transforms them."""

    def _make_batch(self, row_count: int) -> tuple[Array, Array, Callable[[], None]]:
        inputs, outputs = self._inputs[:row_count], self._outputs[:row_count]
        is_on_cpu, length = isinstance(inputs, np.ndarray), inputs.shape[1]
        if is_on_cpu and length < _MIN_ROW_BY_ROW_LENGTH:
            return inputs, outputs, _make_fftw_plan("ifft", inputs, outputs).execute
        run = _run_fftw if is_on_cpu else _run_cufft
        return inputs, outputs, partial(run, "ifft", length, inputs, outputs)


def get_ifft_buffer(xp: ModuleType, length: int) -> IfftBuffer:
    """Return this thread's buffer for transforms of `length` points, a power of two."""
    return _get_ifft_buffer(xp, length, threading.get_ident())


_get_ifft_buffer = cache(IfftBuffer)


@cache
def _allocate_buffers(xp: ModuleType, _thread_id: int) -> Array:
    if xp is not np:
        return xp.empty((2, _GPU_BUFFER_POINTS), np.complex64)
    return _load_pyfftw().empty_aligned((2, _CPU_BUFFER_POINTS), np.complex64, n=64)


def _transform(kind: Kind, values: Array, length: int) -> Array:
    xp = get_array_module(values)
    inputs = xp.ascontiguousarray(values, np.float32 if kind == "rfft" else np.complex64)
    inputs = inputs.reshape(-1, values.shape[-1])
    output_size = length // 2 + 1 if kind == "rfft" else length
    outputs = xp.empty((len(inputs), output_size), np.float32 if kind == "irfft" else np.complex64)
    (_run_fftw if xp is np else _run_cufft)(kind, length, inputs, outputs)
    return outputs.reshape(*values.shape[:-1], output_size)


def _run_fftw(kind: Kind, length: int, inputs: np.ndarray, outputs: np.ndarray) -> None:
    # A plan holds pointers to its arrays, so threads cannot share one.
    get_plan, thread_id = _get_fftw_plan, threading.get_ident()
    # It also keeps them alive, so long rows share one plan instead of one for each batch size.
    if kind in ("fft", "ifft") and length < _MIN_ROW_BY_ROW_LENGTH:
        if len(inputs):
            get_plan(kind, length, len(inputs), thread_id)(inputs, outputs)
        return
    # FFTW rounds a lone real transform otherwise than one in a batch.
    for row in range(len(inputs)):
        get_plan(kind, length, 1, thread_id)(inputs[row : row + 1], outputs[row : row + 1])


def _run_cufft(kind: Kind, length: int, inputs: Array, outputs: Array) -> None:
    start = 0
    while start < len(inputs):
        row_count = 1 << (len(inputs) - start).bit_length() - 1
        rows = slice(start, start := start + row_count)
        _get_cufft_plan(kind, length, row_count, threading.get_ident())(inputs[rows], outputs[rows])


@cache
def _load_pyfftw() -> ModuleType:
    # Its optional wrappers for Dask arrays take 0.3 s to import.
    sys.modules.setdefault("dask.array.fft", None)  # type: ignore[arg-type]
    try:
        pyfftw = import_module("pyfftw")
    finally:
        if sys.modules.get("dask.array.fft") is None:
            sys.modules.pop("dask.array.fft", None)
    pyfftw.import_wisdom((b"", WISDOM_PATH.read_bytes(), b""))
    return pyfftw


def _make_fftw_plan(kind: Kind, inputs: np.ndarray, outputs: np.ndarray) -> Any:
    direction = "FFTW_BACKWARD" if kind.startswith("i") else "FFTW_FORWARD"
    return _load_pyfftw().FFTW(inputs, outputs, (-1,), direction, ["FFTW_ESTIMATE"])


@lru_cache(_MAX_CACHED_PLANS)
def _get_fftw_plan(kind: Kind, length: int, row_count: int, _thread_id: int) -> Plan:
    pyfftw = _load_pyfftw()

    def allocate(size: int, dtype: Any) -> np.ndarray:
        # pyFFTW demands of later arrays whatever alignment the first ones happen to have.
        byte_count = row_count * size * np.dtype(dtype).itemsize + _ALIGNMENT_BYTES
        memory = pyfftw.empty_aligned(byte_count, np.uint8, n=2 * _ALIGNMENT_BYTES)
        return memory[_ALIGNMENT_BYTES:].view(dtype).reshape(row_count, size)

    real, half, full = (length, np.float32), (length // 2 + 1, np.complex64), (length, np.complex64)
    layouts = {"rfft": (real, half), "irfft": (half, real)}.get(kind, (full, full))
    plan = _make_fftw_plan(kind, *(allocate(*layout) for layout in layouts))

    def execute(inputs: np.ndarray, outputs: np.ndarray) -> None:
        aligned = pyfftw.byte_align(outputs, _ALIGNMENT_BYTES)
        plan.update_arrays(pyfftw.byte_align(inputs, _ALIGNMENT_BYTES), aligned)
        plan.execute()
        if aligned is not outputs:
            outputs[...] = aligned

    return execute


@cache
def _get_cufft_plan(kind: Kind, length: int, row_count: int, _thread_id: int) -> Plan:
    """A plan holds its work area, so threads cannot share one."""
    cupy = import_module("cupy")
    value_type = {"rfft": "R2C", "irfft": "C2R"}.get(kind, "C2C")
    shape = row_count, length // 2 + 1 if kind == "irfft" else length
    example = cupy.empty(shape, np.float32 if kind == "rfft" else np.complex64)
    plan = import_module("cupyx.scipy.fft").get_fft_plan(example, axes=-1, value_type=value_type)
    cufft = cupy.cuda.cufft
    direction = cufft.CUFFT_INVERSE if kind.startswith("i") else cufft.CUFFT_FORWARD
    return lambda inputs, outputs: plan.fft(inputs, outputs, direction)
