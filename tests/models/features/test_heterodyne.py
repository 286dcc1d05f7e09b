import numpy as np
import pytest

from chirpwatch.kernels.matched_filter import compute_band_spectrum, normalize
from chirpwatch.kernels.td_waveforms import sample_waveforms
from chirpwatch.models.features import heterodyne
from chirpwatch.models.features.heterodyne import (
    HETERODYNE_DURATION,
    MERGER_TIME,
    Heterodyner,
    load_reference_waveforms,
)


@pytest.fixture(autouse=True)
def _use_temporary_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_heterodyner_recovers_injection_with_computed_and_cached_references(monkeypatch):
    mass = heterodyne._compute_reference_chirp_masses()[-25]
    total_masses, time = np.array([mass / heterodyne.EQUAL_MASS_CHIRP_FRACTION]), MERGER_TIME + 0.02
    strain = sample_waveforms(
        load_reference_waveforms(),
        np.array([2]),
        total_masses,
        np.array([time]),
        HETERODYNE_DURATION,
    ).real
    spectra = 20 * normalize(compute_band_spectrum(strain))[0][None]
    computed = Heterodyner()(spectra, np.ones_like(spectra))
    assert computed.chirp_masses[0] == pytest.approx(mass)
    assert computed.snrs[0] == pytest.approx(20, rel=0.01)
    assert computed.lags[0] == pytest.approx(0.02, abs=0.001)
    with monkeypatch.context() as patch:
        patch.delattr(heterodyne, "_compute_reference_spectra")
        cached = Heterodyner()
    np.testing.assert_array_equal(cached(spectra, np.ones_like(spectra)).series, computed.series)


def test_reference_has_highest_snr_of_exhaustive_fft_search():
    rng, heterodyner = np.random.default_rng(0), Heterodyner()
    total_masses, times = np.geomspace(13, 290, 6), MERGER_TIME + np.linspace(-0.04, 0.04, 6)
    arguments = rng.integers(5, size=6), total_masses, times, HETERODYNE_DURATION
    signals = compute_band_spectrum(sample_waveforms(load_reference_waveforms(), *arguments).real)
    noise = compute_band_spectrum(rng.normal(size=(6, 16384)).astype(np.float32))
    spectra = (15 * normalize(signals)[0] + noise)[:, None]
    conjugates = np.pad(heterodyner._coarse_conjugates, ((0, 0), (128, 2048)))
    expected = [
        np.abs(np.fft.ifft(normalize(conjugates)[0] * row))[:, np.r_[-24:25]].max(axis=1).argmax()
        for row in spectra
    ]
    masses = heterodyner(spectra, np.ones_like(spectra)).chirp_masses
    np.testing.assert_array_equal(masses, heterodyner._chirp_masses[expected])
