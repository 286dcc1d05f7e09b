import platform

import numpy as np
import pyfftw
import pytest

from chirpwatch.kernels import fft


@pytest.mark.parametrize("length", [1024, 5120, 8192, 16384, 32768])
@pytest.mark.parametrize("kind", ["rfft", "irfft", "fft", "ifft"])
def test_transform_matches_numpy_and_does_not_depend_on_its_batch(kind, length):
    values = np.random.default_rng(length).standard_normal((7, length), np.float32)
    if kind != "rfft":
        values = (np.fft.rfft if kind == "irfft" else np.fft.fft)(values)
    expected = getattr(np.fft, kind)(values, norm="forward" if kind[0] == "i" else None)
    result = getattr(fft, kind)(values.copy())
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())
    np.testing.assert_array_equal(getattr(fft, kind)(values[3:4]), result[3:4])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the wisdom is of the x86-64 wheel")
def test_shipped_wisdom_is_valid_for_installed_fftw():
    assert pyfftw.import_wisdom((b"", fft.WISDOM_PATH.read_bytes(), b""))[1]
