import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pycbc.psd
import pytest
from pycbc import DYN_RANGE_FAC
from pycbc.filter import highpass, matched_filter, resample_to_delta_t
from pycbc.types import TimeSeries
from pycbc.vetoes import power_chisq
from pycbc.vetoes.sgchisq import SingleDetSGChisq
from pycbc.waveform import get_fd_waveform
from scipy.stats import poisson

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import to_ticks
from chirpwatch.stream.search.template_bank import TemplateBank
from chirpwatch.stream.simulation.injections import Injection, simulate_strain
from chirpwatch.stream.sources.archive.archive import Archive
from chirpwatch.training.campaign.pycbc_baseline.coincidence import find_coincidences
from chirpwatch.training.campaign.pycbc_baseline.ranking import FITTED_RANKINGS, RANKINGS, fit_noise
from chirpwatch.training.campaign.pycbc_baseline.singles import find_single_triggers

START, SAMPLE_RATE, DURATION = 1_400_000_000, 2048, 256
INJECTIONS = [
    Injection(START + 64.0, 7.5, 7.1, 30),
    Injection(START + 100.3, 20, 15, 30, inclination=2.8),
    Injection(START + 150.7, 45, 40, 30, right_ascension=4),
    Injection(START + DURATION - 16.1, 30, 29, 30),
]
INJECTION_ROWS = [(injection.gps, injection.mass1, injection.mass2) for injection in INJECTIONS]
EXACT_TEMPLATES = np.array([[mass1, mass2, 0, 0] for _, mass1, mass2 in INJECTION_ROWS])
TEMPLATES = np.vstack([EXACT_TEMPLATES, TemplateBank.load().parameters[::90]])


def filter_strains(strains, *arguments):
    return find_single_triggers(strains, START, SAMPLE_RATE, *arguments)


@pytest.fixture(scope="module")
def strains():
    return simulate_strain(START, DURATION, INJECTIONS, SAMPLE_RATE)


@pytest.fixture(scope="module")
def signal_segment(strains):
    return filter_strains(strains, TEMPLATES)


@pytest.fixture(scope="module")
def noise_segments():
    return [
        filter_strains(simulate_strain(START + 1000 * seed, 1000, [], SAMPLE_RATE, seed), TEMPLATES)
        for seed in (1, 2)
    ]


@pytest.fixture(scope="module")
def noise_fits(noise_segments):
    return {ranking: fit_noise(noise_segments, ranking) for ranking in FITTED_RANKINGS}


def find_loudest_trigger(segment, template_id):
    """Return H1's trigger for the injection that has the exact template `template_id`."""
    triggers = segment.triggers["H1"]
    is_near = abs(triggers["end_time"] - INJECTIONS[template_id].gps) < 0.2
    triggers = triggers[is_near & (triggers["template_id"] == template_id)]
    return triggers[triggers["snr"].argmax()]


def prepare_pycbc_inputs(strain, template_id):
    """Return a template, the strain's FFT and its PSD, for PyCBC to filter in one transform."""
    series = TimeSeries(strain * DYN_RANGE_FAC, 1 / SAMPLE_RATE, epoch=0)
    series = resample_to_delta_t(highpass(series, 15), 1 / 1024, "ldas")
    data = series.gate(0, 1, taper_width=1).gate(DURATION, 1, taper_width=1).to_frequencyseries()
    psd = pycbc.psd.interpolate(series.psd(8), data.delta_f)
    psd = pycbc.psd.inverse_spectrum_truncation(
        psd, 8192, low_frequency_cutoff=20, trunc_method="hann"
    )
    template, _ = get_fd_waveform(
        approximant="IMRPhenomXAS",
        mass1=EXACT_TEMPLATES[template_id, 0],
        mass2=EXACT_TEMPLATES[template_id, 1],
        f_lower=20,
        f_final=480,
        delta_f=data.delta_f,
        distance=1 / DYN_RANGE_FAC,
    )
    template.resize(len(data))
    return template, data, psd


def add_sine_gaussian(strain, gps, amplitude, frequency, width):
    times = np.arange(len(strain)) / SAMPLE_RATE - (gps - START)
    burst = np.exp(-((times / width) ** 2)) * np.cos(2 * np.pi * frequency * times)
    return strain + amplitude * burst


def replace_l1_column(segment, name, values):
    triggers = segment.triggers["L1"].copy()
    triggers[name] = values
    return replace(segment, triggers=segment.triggers | {"L1": triggers})


@pytest.mark.parametrize("ranking", RANKINGS)
def test_injections_are_recovered_at_their_time_and_snr(
    signal_segment, noise_segments, noise_fits, ranking
):
    segment = pickle.loads(pickle.dumps(signal_segment))
    events = find_coincidences([segment], ranking, noise_fits=noise_fits.get(ranking))
    loudest = np.sort(np.argsort(-events.statistics)[: len(INJECTIONS)])
    expected_times = [injection.gps for injection in INJECTIONS]
    assert events.times[loudest] == pytest.approx(expected_times, abs=0.05, rel=0)
    assert events.snrs[loudest] == pytest.approx(30, abs=3.5)
    noise = find_coincidences(
        noise_segments, ranking, use_time_slides=True, noise_fits=noise_fits.get(ranking)
    )
    assert events.statistics[loudest].min() > noise.background.max()


@pytest.mark.parametrize("template_id", range(len(INJECTIONS)))
def test_snr_and_chisq_match_one_long_transform(strains, signal_segment, template_id):
    trigger = find_loudest_trigger(signal_segment, template_id)
    template, data, psd = prepare_pycbc_inputs(strains["H1"], template_id)
    sample = round((trigger["end_time"] - START) * 1024)
    snr = matched_filter(template, data, psd, 20)[sample]
    chisq = power_chisq(template, data, int(trigger["chisq_dof"]), psd, 20)[sample]
    assert trigger["snr"] * np.exp(1j * trigger["coa_phase"]) == pytest.approx(snr, rel=0.005)
    assert trigger["chisq"] == pytest.approx(chisq, rel=0.2)


def test_sine_gaussian_chisq_matches_pycbc(strains):
    template_id = 2
    strain = add_sine_gaussian(strains["H1"], INJECTIONS[template_id].gps, 6e-22, 290, 0.02)
    segment = filter_strains(strains | {"H1": strain}, EXACT_TEMPLATES, INJECTION_ROWS)
    trigger = find_loudest_trigger(segment, template_id)
    template, data, psd = prepare_pycbc_inputs(strain, template_id)
    template, data = template.astype(np.complex64), data.astype(np.complex64)
    psd = psd.astype(np.float32)
    template.params, template.f_lower = SimpleNamespace(template_hash=0), 20
    template._epoch = 0
    reference = SingleDetSGChisq(None)
    reference.do, reference.snr_threshold, reference.num_bins = True, 6, str(trigger["chisq_dof"])
    reference.params = {0: ",".join(f"20-{offset}" for offset in range(15, 121, 15))}
    sample = round((trigger["end_time"] - START) * 1024)
    (expected,) = reference.values(data / psd, template, psd, [10], 1, [1], [1], [sample])
    assert expected > 4
    assert trigger["sg_chisq"] == pytest.approx(expected, rel=0.15)


def test_filtering_near_injections_matches_the_full_search(strains, signal_segment):
    segment = filter_strains(strains, TEMPLATES, [*INJECTION_ROWS, (START - 500, 10, 10)])
    events = find_coincidences([segment], "newsnr")
    expected = find_coincidences([signal_segment], "newsnr")
    nearest = np.abs(expected.times[:, None] - events.times).argmin(axis=0)
    assert len(events.times) == len(INJECTIONS)
    assert events.times == pytest.approx(expected.times[nearest], abs=0.002, rel=0)
    assert events.snrs == pytest.approx(expected.snrs[nearest], rel=0.005)
    assert events.statistics == pytest.approx(expected.statistics[nearest], rel=0.05)
    with pytest.raises(InputError, match="in full"):
        find_coincidences([segment], "newsnr", use_time_slides=True)


def test_psd_of_the_noise_alone_is_not_biased_by_injections():
    injections = [Injection(START + offset, 30, 29, 30) for offset in range(4, DURATION, 8)]
    rows = [(injection.gps, 30, 29) for injection in injections]
    strains = simulate_strain(START, DURATION, injections, SAMPLE_RATE)
    biased, unbiased = (
        find_coincidences([filter_strains(strains, EXACT_TEMPLATES, rows, psd_strains)], "newsnr")
        for psd_strains in (None, simulate_strain(START, DURATION, [], SAMPLE_RATE))
    )
    assert unbiased.snrs.mean() == pytest.approx(30, rel=0.04)
    assert biased.snrs.mean() < 0.95 * unbiased.snrs.mean()


def test_psd_variation_corrects_an_interval_of_louder_noise(noise_fits):
    times = np.arange(DURATION * SAMPLE_RATE) / SAMPLE_RATE
    gains = 1 + 0.4 * np.exp(-(((times - 100) / 12) ** 8))
    noise = simulate_strain(START, DURATION, [], SAMPLE_RATE)
    segment = filter_strains({name: gains * strain for name, strain in noise.items()}, TEMPLATES)
    triggers = segment.triggers["H1"]
    offsets, variations = abs(triggers["end_time"] - START - 100), triggers["psd_var_val"]
    ratio = np.median(variations[offsets < 5]) / np.median(variations[offsets > 30])
    assert ratio == pytest.approx(1.4**2, rel=0.15)
    uncorrected, corrected = (
        find_coincidences([segment], ranking, True, noise_fits=noise_fits[ranking]).background
        for ranking in ("exp-fit", "exp-fit-psdvar")
    )
    threshold = np.quantile(uncorrected, 0.9)
    assert (corrected > threshold).sum() < 0.2 * (uncorrected > threshold).sum()


def test_stopband_of_low_passed_real_noise_gives_no_loud_triggers(data_dir):
    archive = Archive([data_dir / "long/GW150914"])
    blocks = archive.iterate_blocks(2**20, archive.start, archive.start + to_ticks(128))
    strains = {block.detector: block.strain for block in blocks}
    segment = find_single_triggers(strains, START, 1024, EXACT_TEMPLATES)
    assert all(table["snr"].max() < 7 for table in segment.triggers.values())


def test_loud_glitch_is_gated_and_a_later_injection_is_recovered(strains):
    gps = INJECTIONS[1].gps
    strain = add_sine_gaussian(strains["L1"], gps - 3, 1e-18, 80, 0.005)
    segment = filter_strains(strains | {"L1": strain}, EXACT_TEMPLATES)
    events = find_coincidences([segment], "newsnr")
    assert segment.triggers["L1"]["snr"].max() < 30
    assert events.statistics[np.abs(events.times - gps) < 0.05] > 20


@pytest.mark.parametrize("ranking", RANKINGS)
def test_zero_lag_counts_agree_with_time_slides(noise_segments, noise_fits, ranking):
    # Circular shifts of L1 give more zero-lag time without more filtering.
    def shift_l1(segment, seconds):
        times = segment.triggers["L1"]["end_time"] - segment.start + seconds
        times = segment.start + times % (segment.end - segment.start)
        return replace_l1_column(segment, "end_time", times)

    shifted = [
        shift_l1(segment, 3.217 * index) for segment in noise_segments for index in range(120)
    ]
    zero_lag = find_coincidences(shifted, ranking, noise_fits=noise_fits.get(ranking))
    slides = find_coincidences(
        noise_segments, ranking, use_time_slides=True, noise_fits=noise_fits.get(ranking)
    )
    fraction = sum(segment.end - segment.start for segment in shifted) / slides.background_seconds
    for threshold in np.quantile(slides.background, [0, 0.5, 0.9]):
        expected_count = fraction * (slides.background >= threshold).sum()
        min_count, max_count = poisson.interval(0.999, expected_count)
        assert 0 < min_count <= (zero_lag.statistics >= threshold).sum() <= max_count


@pytest.mark.parametrize("ranking", ["phasetd", "exp-fit"])
def test_unlikely_phase_or_template_ranks_lower(signal_segment, noise_fits, ranking):
    def compute_statistic(segment, log_prior):
        log_priors = np.full(len(TEMPLATES), log_prior)
        events = find_coincidences(
            [segment], ranking, log_priors=log_priors, noise_fits=noise_fits.get(ranking)
        )
        return events.statistics[np.abs(events.times - INJECTIONS[1].gps).argmin()]

    opposite_phases = signal_segment.triggers["L1"]["coa_phase"] + np.pi
    inverted_segment = replace_l1_column(signal_segment, "coa_phase", opposite_phases)
    statistic = compute_statistic(signal_segment, 0.0)
    assert compute_statistic(inverted_segment, 0.0) < statistic - 1
    assert compute_statistic(signal_segment, -2.0) == pytest.approx(statistic - 2)


def test_invalid_input_is_rejected(strains, signal_segment):
    with pytest.raises(InputError, match="no ranking"):
        find_coincidences([signal_segment], "snr")
    with pytest.raises(InputError, match="fit_noise"):
        find_coincidences([signal_segment], "exp-fit")
    other_segment = replace(signal_segment, templates=EXACT_TEMPLATES)
    with pytest.raises(InputError, match="same templates"):
        find_coincidences([signal_segment, other_segment], "newsnr")
    with pytest.raises(InputError, match="at most"):
        filter_strains(strains, np.array([[1.4, 1.4, 0, 0]]))
    short_strains = {detector: strain[: 60 * SAMPLE_RATE] for detector, strain in strains.items()}
    with pytest.raises(InputError, match="not 60 s"):
        filter_strains(short_strains, EXACT_TEMPLATES)
