import numpy as np
import pycbc.filter
import pycbc.psd
import pycbc.waveform
import pytest
import scipy.fft
from pycbc.types import FrequencySeries, TimeSeries

from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.kernels.conversions import SOLAR_MASS_SECONDS
from chirpwatch.kernels.td_waveforms import resample_by_phase, sample_waveforms
from chirpwatch.stream.search.template_bank import TemplateBank
from chirpwatch.training.data.waveforms import (
    BINARY_DTYPE,
    Waveforms,
    compress_to_knots,
    generate_dominant_mode,
    pack_knots,
)

SECONDS = 16
PSD = pycbc.psd.aLIGO140MpcT1800545(SECONDS * SAMPLE_RATE // 2 + 1, 1 / SECONDS, 15)


def compute_match(first, second, min_frequency=20):
    return pycbc.filter.match(first, second, PSD, min_frequency, 480, subsample_interpolation=True)[
        0
    ]


def pad_spectrum(spectrum):
    return FrequencySeries(
        np.pad(spectrum, (0, len(PSD) - len(spectrum))).astype(complex), 1 / SECONDS
    )


def generate_phenom(mass1, mass2, spin1, spin2):
    return pycbc.waveform.get_fd_waveform(
        approximant="IMRPhenomXAS",
        **{"mass1": mass1, "mass2": mass2, "spin1z": spin1, "spin2z": spin2},
        **{"f_lower": 20, "delta_f": 1 / SECONDS, "f_final": SAMPLE_RATE / 2},
    )[0]


def test_stored_templates_match_pycbcs():
    bank = TemplateBank.load()
    template_ids = np.linspace(0, bank.circular_template_count - 1, 25).astype(int)
    for template_id, spectrum in zip(
        template_ids, bank.compute_spectra(template_ids, max_duration=100), strict=True
    ):
        assert (
            compute_match(
                pad_spectrum(spectrum), generate_phenom(*bank.parameters[template_id].tolist())
            )
            > 0.998
        )


@pytest.fixture(scope="module")
def compute_fitting_factor():
    """Of a spectrum on PSD's frequencies, with the bank's templates `template_ids`."""
    bank = TemplateBank.load()
    parts = np.array_split(np.arange(len(bank.durations)), 32)
    templates = np.vstack(
        [bank.compute_spectra(template_ids, seconds=8).conj() for template_ids in parts]
    )
    weights = np.where(np.arange(4096) >= 160, 1e-46 / np.maximum(PSD.numpy()[:8192:2], 1e-60), 0)
    weights = weights.astype(np.float32)
    templates *= weights / np.sqrt(np.abs(templates) ** 2 @ weights)[:, None]
    assert np.isfinite(templates).all()

    def compute_fitting_factor(spectrum, template_ids):
        signal = spectrum.numpy()[:8192:2] * 1e22
        signal = (signal / np.sqrt(np.abs(signal) ** 2 @ weights)).astype(np.complex64)
        coarse = np.abs(scipy.fft.ifft(templates[template_ids] * signal)).max(axis=1)
        best = templates[template_ids][np.argsort(coarse)[-30:]]
        return np.abs(np.fft.ifft(best * signal, 32768, norm="forward")).max()

    return compute_fitting_factor


def test_bank_covers_its_stated_range(compute_fitting_factor):
    circular, rng = slice(TemplateBank.load().circular_template_count), np.random.default_rng(8)
    corners = [
        (7, 7, 0, 0),
        (150, 150, 0, 0),
        (293, 7, 0, 0),
        (7, 7, -0.9, -0.9),
        (150, 150, 0.9, 0.9),
    ]
    masses = np.sort(np.exp(rng.uniform(np.log(7), np.log(150), (12, 2))))[:, ::-1]
    binaries = [*corners, *np.c_[masses, rng.uniform(-0.9, 0.9, (12, 2))]]
    fitting_factors = [
        compute_fitting_factor(generate_phenom(*binary), circular) for binary in binaries
    ]
    assert min(fitting_factors) > 0.95
    assert np.median(fitting_factors) > 0.975


@pytest.fixture(scope="module")
def eccentric(tmp_path_factory):
    """A stored and reloaded SEOBNRv5EHM waveform of 30 + 20 solar masses."""
    binary = np.array((50, 2 / 3, 0.3, -0.2, 0.3), BINARY_DTYPE)
    knots = compress_to_knots(*generate_dominant_mode(binary, 1.0, 7), earliest=-np.inf)
    path = tmp_path_factory.mktemp("waveforms") / "one.npz"
    Waveforms(binary[None], pack_knots([knots])).save(path)
    waveforms = Waveforms.load(path).compressed
    return waveforms, sample_waveforms(
        waveforms, np.array([0]), np.array([50.0]), np.array([15.0]), SECONDS
    )


def generate_eob(mass1, mass2, eccentricity):
    from pyseobnr.generate_waveform import GenerateWaveform

    plus, _ = GenerateWaveform(
        {"mass1": mass1, "mass2": mass2, "spin1z": 0.3, "spin2z": -0.2, "rel_anomaly": 1.0}
        | {"approximant": "SEOBNRv5EHM", "eccentricity": eccentricity, "f22_start": 15.0}
        | {"mode_array": [(2, 2)], "deltaT": 1 / SAMPLE_RATE, "t_backwards": 4000.0}
    ).generate_td_polarizations()
    tapered = (
        plus.data.data * np.sin(np.pi / 2 * np.clip(np.arange(plus.data.length) / 500, 0, 1)) ** 2
    )
    return TimeSeries(np.pad(tapered, (0, SECONDS * SAMPLE_RATE - len(tapered))), 1 / SAMPLE_RATE)


def test_compressed_waveform_matches_pyseobnr(eccentric):
    stored = TimeSeries(eccentric[1][0].real.astype(float), 1 / SAMPLE_RATE)
    assert compute_match(stored, generate_eob(30, 20, 0.3)) > 0.999


@pytest.mark.parametrize("binary", [(30, 20, 0.3), (45, 40, 0.33), (24, 21, 0.25)])
def test_eccentric_templates_raise_fitting_factor(compute_fitting_factor, binary):
    signal, circular = (
        generate_eob(*binary).to_frequencyseries(),
        TemplateBank.load().circular_template_count,
    )
    assert (
        compute_fitting_factor(signal, slice(circular))
        < 0.95
        < compute_fitting_factor(signal, slice(circular, None))
    )


def test_bank_without_eccentric_arrays_loads(tmp_path):
    bank = TemplateBank.load()
    columns = "parameters", "amplitudes", "phases", "durations", "log_priors"
    arrays = {name: getattr(bank, name)[:48] for name in columns}
    np.savez(tmp_path / "old.npz", families=np.arange(48)[None], sources=bank.sky_samples, **arrays)
    old = TemplateBank.load(tmp_path / "old.npz")
    assert (old.circular_template_count, old.get_eccentricity(47)) == (48, 0)
    assert np.array_equal(old.compute_spectra(np.arange(48)), bank.compute_spectra(np.arange(48)))


def test_demodulation_by_own_knots_removes_phase(eccentric):
    waveforms, waveform = eccentric
    edges = SAMPLE_RATE * (15 + waveforms.times[None, 20:-10] * np.float32(50 * SOLAR_MASS_SECONDS))
    assert np.abs(np.angle(resample_by_phase(waveform, edges, np.array([20])))).max() < 0.25
