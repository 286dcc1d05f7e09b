from unittest.mock import Mock

import numpy as np
import pytest

from chirpwatch.kernels.backend import compile_for_cpu
from chirpwatch.kernels.precompile import get_signature, list_kernels, start_precompiling
from support.kernel_stages import build_stages


def test_annotations_declare_types_that_kernels_are_called_with():
    for stage in build_stages(np, 1).values():
        stage()
    kernels = list_kernels()
    assert len(kernels) > 10
    for kernel in kernels:
        assert get_signature(kernel) in kernel.run_on_cpu.signatures, kernel.function.__name__


@pytest.mark.parametrize(
    ("core_count", "is_cached", "expected_count"), [(2, False, 1), (1, False, 0), (2, True, 0)]
)
def test_process_starts_only_with_second_core_and_uncached_kernels(
    monkeypatch, tmp_path, core_count, is_cached, expected_count
):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    if is_cached:
        kernel = list_kernels()[-1]
        compile_for_cpu(kernel.function).compile(get_signature(kernel))
    monkeypatch.setattr("os.process_cpu_count", lambda: core_count)
    monkeypatch.setattr("subprocess.Popen", start_process := Mock())
    start_precompiling.__wrapped__()
    assert start_process.call_count == expected_count
