"""Synthetic posterior samples, for tests of the code that stores and plots them."""

import os
import signal
from pathlib import Path

import numpy as np

from chirpwatch.stream.alerts.sampler_input import SamplerInput
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.posterior.samples import PosteriorSamples
from chirpwatch.stream.records import Estimate, Interval


def make_samples(sample_count=2000, seed=0):
    """Return samples like those of a binary with a chirp mass of 30, in H1 and L1."""
    rng = np.random.default_rng(seed)

    def draw_columns(count, eccentricity_scale):
        eccentricities = eccentricity_scale * abs(rng.standard_normal(count))
        spins, inclinations = rng.normal(0, 0.15, count), np.arccos(rng.uniform(-1, 1, count))
        return {
            "chirp_mass": rng.normal(30 + 6 * spins - 10 * eccentricities, 0.4),
            "mass_ratio": rng.beta(5, 1, count),
            "spin_1z": spins,
            "spin_2z": rng.normal(spins, 0.05),
            "eccentricity": eccentricities,
            "mean_anomaly": rng.uniform(0, 2 * np.pi, count),
            "luminosity_distance": rng.normal(250 + 300 * np.cos(inclinations) ** 2, 30),
            "ra": rng.uniform(1, 2, count),
            "dec": rng.uniform(-1, 0, count),
            "theta_jn": inclinations,
            "psi": rng.uniform(0, np.pi, count),
            "geocent_time": rng.normal(1_400_000_040.3, 0.001, count),
            "log_likelihood": rng.normal(280, 2, count),
        }

    columns = draw_columns(sample_count, 0.06), draw_columns(sample_count // 4, 0)
    return PosteriorSamples(*columns, ["H1", "L1"], 812.4, -1.73, 0.05, "synthetic")


def make_event(name="CW1", detectors=("H1", "L1")):
    """Return an EventStrain whose arrays are too short to analyze, and an Estimate for it."""
    strains = np.ones((len(detectors), 8), np.float32)
    estimate = Estimate(
        id=name,
        gpstime=1,
        ifos=["H1", "L1"],
        snr=24,
        flags=[],
        model_hash="",
        reference_frequency=15,
        chirp_mass=Interval(median=30, lower=28, upper=31),
        eccentricity=None,
        log_odds_eccentric=None,
    )
    return EventStrain(name, 16384, list(detectors), strains, strains + 0j, False), estimate


def list_input_detectors(data):
    """Replace the sampler in a SamplerPool: return the detectors of a SamplerInput's bytes.

    The estimate's flags are "raise", "crash", or the path of a FIFO to read before returning.
    """
    stored = SamplerInput.from_bytes(data)
    for flag in stored.estimate.flags:
        if flag == "raise":
            raise ValueError("the likelihood is not finite")
        if flag == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        Path(flag).read_bytes()
    return " ".join(stored.event_strain.detectors).encode()
