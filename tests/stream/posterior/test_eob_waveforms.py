import numpy as np
import pytest
from scipy.interpolate import CubicSpline

from chirpwatch.stream.posterior.eob_waveforms import (
    Binary,
    generate_modes,
    generate_surrogate_modes,
)


@pytest.mark.parametrize("mean_anomaly", [2.9, 3.0])
def test_backward_integration_stops_before_the_modes_diverge(mean_anomaly):
    times, modes = generate_modes(
        Binary(57.608854, 0.820824, -0.249276, -0.521532, 0.229785, mean_anomaly)
    )
    assert times[0] < -5
    assert times[abs(modes[0]).argmax()] == pytest.approx(0, abs=0.005)


def test_surrogate_has_the_same_times_amplitude_and_sense_of_rotation():
    binary = Binary(40.0, 0.6, 0.3, -0.1, 0.2, 1.0)
    grid = np.arange(-1, 0.01, 1 / 1024)
    exact, fast = (
        np.interp(grid, times, modes[0])
        for times, modes in (generate_modes(binary), generate_surrogate_modes(binary, 2, False))
    )
    assert abs(np.vdot(exact, fast)) == pytest.approx(np.vdot(exact, exact).real, rel=0.02)


@pytest.mark.parametrize(
    "binary", [Binary(50, 0.3, 0.5, -0.2, 0, 0), Binary(35, 0.7, -0.4, 0.5, 0.05, 1)]
)
def test_higher_modes_of_the_surrogate_match_pyseobnr_with_one_orbital_phase(binary):
    def sample_around_peak(times, modes):
        """The models' times 0 are the peaks of different sums of modes."""
        spline, fine_times = CubicSpline(times, modes[:5], axis=1), np.linspace(-0.003, 0.003, 601)
        peak_time = fine_times[abs(spline(fine_times)[0]).argmax()]
        return spline(peak_time + np.arange(-0.3, 0.05, 1 / 1024))

    exact = sample_around_peak(*generate_modes(binary))
    fast = sample_around_peak(*generate_surrogate_modes(binary, 2, True))
    overlaps = (exact.conj() * fast).sum(axis=1) / (abs(exact) ** 2).sum(axis=1)
    phases = np.angle(overlaps[0]) / 2 + np.c_[[0, np.pi]]
    errors = abs(overlaps * np.exp(-1j * phases * [2, 1, 3, 2, 4]) - 1)
    assert errors.max(axis=1).min() < 0.1
