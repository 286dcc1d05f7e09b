import itertools

import lal
import lalsimulation
import numpy as np
import pytest
from pycbc.filter import match
from pycbc.psd import aLIGOZeroDetHighPower
from pycbc.types import FrequencySeries
from pycbc.waveform import get_fd_waveform, get_td_waveform

from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.kernels.storage import load_npz
from chirpwatch.kernels.td_waveforms import CompressedWaveforms, sample_waveforms
from chirpwatch.models.features.heterodyne import (
    HETERODYNE_DURATION,
    REFERENCE_SPINS,
    REFERENCES_PATH,
)
from chirpwatch.stream.simulation.eccentric import MASSES, WAVEFORM_FILE
from chirpwatch.stream.simulation.injections import simulate_strain
from chirpwatch.training import preparation
from chirpwatch.training.data.noise import NOISE_SEGMENT_SECONDS
from chirpwatch.training.data.precession import (
    compute_precession_factors,
    compute_ringdown_shifts,
    shift_ringdown,
)
from chirpwatch.training.data.shipped_waveforms import write_shipped_waveforms
from chirpwatch.training.data.waveforms import Population, compress_to_knots, generate_waveforms
from chirpwatch.training.recipe import Recipe
from chirpwatch.training.tasks.screen import PaperScreenTask
from chirpwatch.training.workspace import Workspace
from support.strain_files import GPS, write_gwosc

BIN_COUNT = 512 * HETERODYNE_DURATION + 1


def compute_match(*spectra):
    delta_f = 1 / HETERODYNE_DURATION
    series = (
        FrequencySeries(np.resize(row, BIN_COUNT).astype(complex), delta_f) for row in spectra
    )
    psd = aLIGOZeroDetHighPower(BIN_COUNT, delta_f, 20)
    return match(*series, psd, 25, 480, subsample_interpolation=True)[0]


def test_splits_are_disjoint_and_exclude_mergers(tmp_path):
    for directory, start, seconds in (("training", GPS, 400), ("test", GPS + 300, 160)):
        (tmp_path / directory).mkdir()
        for lag, (detector, strain) in enumerate(
            simulate_strain(start, seconds, rate=1024).items()
        ):
            write_gwosc(tmp_path / directory, detector, start + 5 * lag, strain)
    (tmp_path / "mergers.csv").write_text(f"GPS, name\r\n{GPS + 100.4}, event\r\n\r\n", "utf-8-sig")
    (tmp_path / "recipe.toml").write_text(
        "extends = 'default-small'\n"
        "noise = { strain = ['training'], test_strain = ['test'], mergers = 'mergers.csv' }\n"
        "populations = { eccentric.count = 3, circular.count = 18 }"
    )
    workspace = Workspace(tmp_path / "run", Recipe.load(str(tmp_path / "recipe.toml")))
    preparation.write_noise(workspace, tmp_path)
    list(preparation.write_waveforms(workspace, jobs=1))
    splits = [workspace.load_split(split) for split in ("training", "validation", "test")]
    step_times = [
        {
            end - half / 2
            for end in split.real_noise.end_times
            for half in range(2 * NOISE_SEGMENT_SECONDS)
        }
        for split in splits
    ]
    waveforms = [set(split.populations["circular"].binaries.tolist()) for split in splits]
    for sets in (step_times, waveforms):
        assert all(sets)
        assert len(set.union(*sets)) == sum(map(len, sets))
    assert GPS + 100.5 not in set.union(*step_times)


def test_pooled_noise_is_split_by_shares_and_drawn_without_repetition(tmp_path):
    strain = simulate_strain(GPS, 420, rate=1024)["H1"]
    for directory, seconds in (("pool", 420), ("other", 80)):
        (tmp_path / directory).mkdir()
        write_gwosc(tmp_path / directory, "H1", GPS, strain[: 1024 * seconds])
    (tmp_path / "recipe.toml").write_text(
        "extends = 'edat-paper-small'\nfit.real_noise_share = 1\n"
        "noise = { strain = ['pool'], excluded_strain = ['other'], split_shares = [7, 1, 2] }"
    )
    workspace = Workspace(tmp_path / "run", Recipe.load(str(tmp_path / "recipe.toml")))
    preparation.write_noise(workspace, tmp_path)
    list(preparation.write_waveforms(workspace, jobs=1))
    noises = [workspace.load_split(name).real_noise for name in ("training", "validation", "test")]
    assert list(map(len, noises)) == [15, 2, 4]
    end_times = np.sort(np.concatenate([noise.end_times for noise in noises]))
    assert np.diff(end_times, prepend=GPS + 80).min() >= NOISE_SEGMENT_SECONDS

    task = PaperScreenTask(workspace, workspace.recipe.models["edat-paper"], "test")
    rng = np.random.default_rng(0)
    # The second half of a batch has no signal. Two passes use each second about twice.
    windows = np.concatenate([task.draw_windows(rng, 16)[8:] for _ in range(7)])
    assert len(np.unique(abs(windows), axis=0)) == len(windows)
    first_pass, seconds = abs(windows[:32]), abs(noises[2].samples).reshape(-1, SAMPLE_RATE)
    assert (first_pass[:, None] == seconds).all(axis=2).sum(axis=1).tolist() == [1] * 32


def test_shipped_waveforms_match_generated_waveforms(tmp_path):
    def load_both(path):
        return [CompressedWaveforms(**load_npz(file)) for file in (tmp_path / path.name, path)]

    def compute_waveform_match(pair, index, total_mass):
        arguments = np.array([index]), np.array([total_mass]), np.array([7.0]), HETERODYNE_DURATION
        strains = (sample_waveforms(waveforms, *arguments)[0] for waveforms in pair)
        return compute_match(*map(np.fft.fft, strains))

    write_shipped_waveforms(tmp_path)
    generated, shipped = references = load_both(REFERENCES_PATH)
    np.testing.assert_array_equal(generated.offsets, shipped.offsets)
    inspiral = shipped.times < -1000
    np.testing.assert_allclose(generated.times[inspiral], shipped.times[inspiral], rtol=1e-4)
    # A change in a spin's last bit, or of compiler, moves pyseobnr's plunge by up to 0.15 M.
    for index, mass in itertools.product(range(len(REFERENCE_SPINS)), (14.0, 60.0, 150.0)):
        assert compute_waveform_match(references, index, mass) > 0.9999
    assert compute_waveform_match(load_both(WAVEFORM_FILE), 0, sum(MASSES)) > 0.9999


def test_seobnr_v4_waveform_matches_pycbc():
    population = Population(count=1, masses=(20, 40), spins=(0, 0.998), model="SEOBNRv4_opt")
    stored = generate_waveforms(population, [1], 1)
    total, ratio, spin1, spin2, _ = stored.binaries[0].item()
    strain = sample_waveforms(
        stored.compressed, np.array([0]), np.array([total]), np.array([7.0]), HETERODYNE_DURATION
    )
    plus, _ = get_td_waveform(
        approximant="SEOBNRv4_opt",
        **{"mass1": total / (1 + ratio), "mass2": total * ratio / (1 + ratio)},
        **{"spin1z": spin1, "spin2z": spin2, "f_lower": 15, "delta_t": 0.5 / SAMPLE_RATE},
    )
    expected = np.fft.rfft(
        plus.taper_timeseries("start").numpy(), 2 * HETERODYNE_DURATION * SAMPLE_RATE
    )
    assert compute_match(np.fft.fft(strain[0]), expected) > 0.999


def test_precession_factors_match_imrphenomxp():
    mass1, mass2, spin, inclination = 24.0, 8.0, 0.8, 1.2
    tilt, *spins = lalsimulation.SimInspiralTransformPrecessingNewInitialConditions(
        inclination, 0, np.pi / 2, 0, 0, spin, 0, mass1 * lal.MSUN_SI, mass2 * lal.MSUN_SI, 20, 0
    )
    parameters = {"mass1": mass1, "mass2": mass2, "f_lower": 20, "delta_f": 1 / HETERODYNE_DURATION}
    aligned = get_fd_waveform(approximant="IMRPhenomXAS", **parameters)[0].numpy()[: BIN_COUNT - 1]
    precessing = get_fd_waveform(
        approximant="IMRPhenomXP", inclination=tilt, spin1x=spins[0], spin1y=spins[1], **parameters
    )[0].numpy()
    in_plane_spin = spin * (mass1 / (mass1 + mass2)) ** 2
    columns = [
        [mass1 + mass2, mass2 / mass1, 0, in_plane_spin, inclination, phase, polarization]
        for phase in np.arange(0, 2 * np.pi, 0.4)
        for polarization in np.arange(0, np.pi / 2, 0.2)
    ]
    factors = compute_precession_factors(
        np, HETERODYNE_DURATION, *np.array(columns, "f4").T[..., None]
    )
    assert compute_match(aligned, precessing) < 0.9
    assert max(compute_match(aligned * row, precessing) for row in factors) > 0.97


def test_ringdown_shift_improves_match_with_imrphenomtp():
    total_mass, ratio, spin = 120.0, 1 / 3, 0.7

    def compute_spectrum(in_plane_spin):
        plus, _ = get_td_waveform(
            approximant="IMRPhenomTP",
            **{"mass1": 90, "mass2": 30, "spin1x": in_plane_spin},
            **{"f_lower": 10, "delta_t": 1 / SAMPLE_RATE},
        )
        spectrum = np.fft.rfft(plus.taper_timeseries("start").numpy(), 16384)[: BIN_COUNT - 1]
        return spectrum * np.exp(
            -2j * np.pi * np.arange(len(spectrum)) / 8 * float(plus.start_time)
        )

    aligned, precessing = compute_spectrum(0), compute_spectrum(spin)
    spins = np.array([[0], [spin / (1 + ratio) ** 2]])
    shifts = compute_ringdown_shifts(np.array([ratio]), *spins)
    (shifted,) = shift_ringdown(aligned[None], 8, np.array([[total_mass]]), shifts[None])
    assert 1 - compute_match(shifted, precessing) < 1 - compute_match(aligned, precessing)


@pytest.mark.parametrize("fault", ["reversed_time", "reversed_phase", "nan"])
def test_invalid_waveform_is_rejected(fault):
    times = np.arange(-2000.0, 0)
    mode = np.exp(-0.1j * times)
    assert len(compress_to_knots(times, mode, -np.inf)[0]) == 191
    array = times if fault == "reversed_time" else mode
    array[1000:1050] = np.nan if fault == "nan" else array[1000:1050][::-1].copy()
    with pytest.raises(ValueError, match=r"time order|increasing|finite"):
        compress_to_knots(times, mode, -np.inf)


def test_failed_draws_are_counted_and_reported(tmp_path, caplog):
    (tmp_path / "recipe.toml").write_text(
        "extends = 'default-small'\npopulations.circular.count = 1\n"
        "populations.eccentric = { count = 2, chirp_mass = [80, 85], eccentricity = [0.8, 0.85] }"
    )
    workspace = Workspace(tmp_path, Recipe.load(str(tmp_path / "recipe.toml")))
    list(preparation.write_waveforms(workspace, jobs=1))
    (message,) = caplog.messages
    assert "failed for 2 of the 2 draws of the population eccentric" in message
