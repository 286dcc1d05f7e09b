import numpy as np

from chirpwatch.kernels.td_waveforms import KNOTS_PER_CYCLE
from chirpwatch.models.surrogate import BinaryParameters
from chirpwatch.training.data.waveforms import Population
from chirpwatch.training.surrogate.__main__ import simulate_track
from chirpwatch.training.surrogate.fit import fit_surrogate


def test_fit_predicts_the_amplitude_for_an_unseen_anomaly():
    population = Population(
        count=1, chirp_mass=(40, 40), mass_ratio=(0.8, 0.8), spins=(0, 0), eccentricity=(0.2, 0.2)
    )
    binary, anomalies = population.draw(np.random.default_rng(0)), np.r_[0:6.2:0.62, np.pi]
    *tracks, expected = (simulate_track(binary, anomaly) for anomaly in anomalies)
    arrays = np.c_[list(binary.item())]
    surrogate = fit_surrogate(
        BinaryParameters(*arrays.repeat(len(tracks), axis=1)), anomalies[:-1], tracks
    )
    # At apastron the mean anomaly is the relativistic one.
    knots = surrogate.generate(*arrays, np.r_[np.pi], 1.0)
    inspiral = slice(-10 * KNOTS_PER_CYCLE)
    errors = np.log(knots.amplitudes) - np.interp(knots.times, expected[1], expected[2])
    # The amplitude oscillates by about 25%.
    assert errors[inspiral].std() < 0.03
