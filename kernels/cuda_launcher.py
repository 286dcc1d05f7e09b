"""Compiling a kernel with Numba, and launching it through CuPy.

Numba's own launch costs several times as much as CuPy's, and synchronizes in ways that a graph
capture forbids.
"""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np

from chirpwatch.kernels.backend import WARP_SIZE, get_device_module
from chirpwatch.kernels.storage import load_cached_array

THREADS_PER_BLOCK = 128

_MAX_COLUMN_BLOCKS = 65535
_ALL_LANES = 0xFFFFFFFF

ArgumentType = tuple[np.dtype, int, bool]
"""An argument's dtype, its number of dimensions (0 for a scalar), and whether it is contiguous."""


def _import_numba_cuda() -> Any:
    """It takes a second, and a process whose kernels are all cached never needs it."""
    # numba-cuda 0.30 looks up this alias, which NumPy 2.5 dropped.
    vars(np).setdefault("row_stack", np.vstack)
    return import_module("numba.cuda")


@cache
def get_device_functions() -> dict[str, Callable[..., Any]]:
    """Return CUDA's versions of the loop and reduction functions of `backend`, by name."""
    cuda = _import_numba_cuda()

    def iterate_rows(count: int) -> range:
        start = np.int64(cuda.blockIdx.x) * cuda.blockDim.y + cuda.threadIdx.y
        return range(start, np.int64(count), np.int64(cuda.gridDim.x) * cuda.blockDim.y)

    def iterate_columns(count: int) -> range:
        start = np.int64(cuda.blockIdx.y) * cuda.blockDim.x + cuda.threadIdx.x
        return range(start, np.int64(count), np.int64(cuda.gridDim.y) * cuda.blockDim.x)

    def sum_lanes(value: Any) -> Any:
        total = np.float32(value)
        for level in range(5):
            total += cuda.shfl_xor_sync(_ALL_LANES, total, np.int32(WARP_SIZE >> level + 1))
        return total

    def max_lanes(value: Any) -> Any:
        top = np.int64(value)
        for level in range(5):
            top = max(top, cuda.shfl_xor_sync(_ALL_LANES, top, np.int32(WARP_SIZE >> level + 1)))
        return top

    functions = iterate_rows, iterate_columns, sum_lanes, max_lanes
    return {function.__name__: cuda.jit(function, device=True) for function in functions}


def bind_functions(function: Any, functions: dict[str, Any]) -> Callable[..., None]:
    """Return a copy of a kernel `function` whose global names refer to `functions`."""
    return FunctionType(function.__code__, function.__globals__ | functions)


def get_argument_types(arguments: tuple) -> tuple[ArgumentType, ...]:
    """Return the type of each of a kernel's `arguments`, which selects its compiled variant."""
    return tuple(
        (np.result_type(argument), 0, True)
        if isinstance(argument, int | np.generic)
        else (argument.dtype, argument.ndim, argument.flags.c_contiguous)
        for argument in arguments
    )


def compile_ptx(
    function: Callable[..., None], types: tuple[ArgumentType, ...], compute_capability: int
) -> str:
    """Return a kernel's PTX, for a `compute_capability` such as 90."""
    bound, cuda = bind_functions(function, get_device_functions()), _import_numba_cuda()
    signature = [
        numba.types.Array(numba.from_dtype(dtype), ndim, "C" if is_contiguous else "A")
        if ndim
        else numba.from_dtype(dtype)
        for dtype, ndim, is_contiguous in types
    ]
    ptx, _ = cuda.compile_ptx(bound, tuple(signature), cc=divmod(compute_capability, 10))
    # Numba's calling convention is not a documented interface, and `launch` depends on it.
    parameter_count = ptx.split(".entry")[1].partition(")")[0].count(".param")
    if parameter_count != sum(5 + 2 * ndim if ndim else 1 for _, ndim, _ in types):
        raise RuntimeError(f"Numba passes {function.__name__} its arrays in an unknown layout")
    return ptx


def compile_cubin(ptx: str, compute_capability: int) -> bytes:
    """A driver that is older than the toolkit refuses its PTX, but loads its machine code."""
    from cuda.core import Program, ProgramOptions

    options = ProgramOptions(arch=f"sm_{compute_capability}")
    return bytes(Program(ptx, "ptx", options).compile("cubin").code)


@cache
def _hash_sources() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + version("numba-cuda").encode()).hexdigest()


@cache
def _load_kernel(function: Callable[..., None], types: tuple[ArgumentType, ...]) -> Any:
    cupy = get_device_module("cuda")
    compute_capability = int(cupy.cuda.Device().compute_capability)

    def compile_entry() -> np.ndarray:
        ptx = compile_ptx(function, types, compute_capability)
        name = re.findall(r"\.entry\s+(\w+)", ptx)[0]
        return np.frombuffer(f"{name}\n".encode() + compile_cubin(ptx, compute_capability), "u1")

    variant = hashlib.sha256(repr((types, compute_capability)).encode()).hexdigest()[:12]
    entry = load_cached_array(f"cuda/{function.__name__}-{variant}", _hash_sources(), compile_entry)
    name, cubin = entry.tobytes().split(b"\n", 1)
    module = cupy.cuda.Module()
    module.load(cubin)
    return module.get_function(name.decode())


def launch(function: Callable[..., None], grid: tuple[int, ...], arguments: tuple) -> None:
    """Queue a kernel on CuPy's current stream, with `grid` (rows, lanes) threads."""
    row_count, lane_count = grid
    if not row_count or not lane_count:
        return
    types = get_argument_types(arguments)
    parameters: list[Any] = []
    for argument, (_, ndim, _) in zip(arguments, types, strict=True):
        if ndim:
            parameters += 0, 0, argument.size, argument.itemsize, argument
            parameters += argument.shape + argument.strides
        else:
            parameters.append(argument)
    block_width = min(1 << (lane_count - 1).bit_length(), THREADS_PER_BLOCK)
    block_height = THREADS_PER_BLOCK // block_width
    blocks = -(-row_count // block_height), min(-(-lane_count // block_width), _MAX_COLUMN_BLOCKS)
    _load_kernel(function, types)(blocks, (block_width, block_height), tuple(parameters))
