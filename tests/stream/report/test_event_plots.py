"""The values that the report plots."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.signal import find_peaks

from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.models.inference.model import get_model_path
from chirpwatch.models.networks.layers import MaskedAttention
from chirpwatch.models.networks.registry import TrainedModel
from chirpwatch.models.posterior import BASE_LAYOUT, LOG_RATIO_EDGES, compute_histograms
from chirpwatch.stream.core.segment_tracker import ANALYZED, MISSING, StateSegment
from chirpwatch.stream.outputs.template_projection import TICKS_PER_SAMPLE, project_template
from chirpwatch.stream.pipeline.factory import load_estimator
from chirpwatch.stream.report.attention import AttentionExtractor
from chirpwatch.stream.report.duty_cycle import NO_DATA, DutyCycle
from chirpwatch.stream.report.event_plots import compute_smooth_density, plot_detector
from chirpwatch.stream.report.timeline_plot import plot_timeline
from chirpwatch.stream.search.template_bank import TemplateBank


def test_template_waveform_removes_recorded_snr_from_strain(events, event_strains):
    for event, event_strain in zip(events, event_strains, strict=True):
        projections = project_template(event.trigger, event_strain, TemplateBank.load())
        assert list(projections) == ["H1", "L1"]
        for detector, projection in projections.items():
            removed = np.sum(projection.strain**2) - np.sum(
                (projection.strain - projection.compute_waveform()) ** 2
            )
            assert removed**0.5 == pytest.approx(event.trigger.detectors[detector].snr, rel=0.03)


def test_q_scan_locates_burst_in_time_and_frequency(events, event_strains):
    projection = project_template(events[0].trigger, event_strains[0], TemplateBank.load())["H1"]
    times = projection.get_sample_times(projection.time) + 0.2
    burst = np.sin(2 * np.pi * 150 * times) * np.exp(-((times / 0.01) ** 2))
    projection = replace(projection, strain=burst.astype(np.float32))
    (image,) = (
        plot_detector.__wrapped__("H1", projection, None, projection.time, 0.5).axes[0].images
    )
    energies, (left, right, bottom, top) = image.get_array(), image.get_extent()
    row, column = (
        np.add(np.unravel_index(energies.argmax(), energies.shape), 0.5)
    ) / energies.shape
    assert left + column * (right - left) == pytest.approx(-0.2, abs=0.002)
    assert np.exp(bottom + row * (top - bottom)) == pytest.approx(150, rel=0.05)


@pytest.mark.parametrize("name", ["edat", "edat-paper"])
def test_onnx_attention_matches_torch(event_strains, name):
    event_strain, expected = event_strains[0], []
    attention = AttentionExtractor(name).extract_attention(event_strain)["L1"]
    model = TrainedModel.load(get_model_path(name).with_suffix(".safetensors"))
    for layer in model.network.modules():
        if isinstance(layer, MaskedAttention):
            layer.register_forward_pre_hook(
                lambda module, inputs: expected.append(module.compute_weights(*inputs[:2]))
            )
    first_sample = (attention.start - event_strain.start) // TICKS_PER_SAMPLE
    inputs = model.config.compute_screen_inputs(
        event_strain.strains[1:, first_sample : first_sample + SAMPLE_RATE]
    )
    with torch.no_grad():
        model.network.eval()(**{key: torch.from_numpy(value) for key, value in inputs.items()})
    np.testing.assert_allclose(attention.energy, inputs["energies"][0], atol=1e-5)
    for actual, (reference,) in zip(attention.maps, expected, strict=True):
        np.testing.assert_allclose(actual, reference[:, : actual.shape[1]], atol=1e-4, rtol=1e-3)


def test_attention_window_has_recorded_screen_score(events, event_strains):
    # The second event's final window lies entirely within its stored strain.
    for detector, attention in (
        AttentionExtractor("edat").extract_attention(event_strains[1]).items()
    ):
        recorded = events[1].trigger.detectors[detector].edat_score
        assert attention.score == pytest.approx(recorded, abs=0.02)


def test_histograms_give_recorded_intervals(events, event_strains):
    histograms = load_estimator().compute_histograms(event_strains[1])
    assert set(histograms) == {"chirp_mass", "eccentricity"}
    for name, histogram in histograms.items():
        cdf = np.append(0, histogram.probabilities.cumsum())
        quantiles = np.interp([0.05, 0.5, 0.95], cdf, histogram.edges)
        interval = getattr(events[1].estimate, name)
        expected = [interval.lower, interval.median, interval.upper]
        assert quantiles == pytest.approx(expected, rel=3e-3)


@pytest.mark.parametrize("scale", [0.004, 0.01, 0.03])
def test_smooth_density_of_skewed_posterior_has_one_peak_and_its_quantiles(scale):
    eccentricity, log_ratio = stats.gamma(4, 0.1, scale), stats.gamma(4, -0.02, scale)
    probabilities = np.r_[
        1,
        np.diff(eccentricity.cdf(BASE_LAYOUT.edges["eccentricity"])),
        np.diff(log_ratio.cdf(LOG_RATIO_EDGES)),
        1,
    ]
    histograms = compute_histograms(np.log(probabilities.clip(1e-30)), 30)
    levels = [0.05, 0.5, 0.95]
    for name, histogram in histograms.items():
        edges = histogram.edges
        expected = np.interp(levels, histogram.probabilities.cumsum(), edges[1:])
        values, density = compute_smooth_density(histogram)
        slopes = np.sign(np.diff(density[density > 0.01 * density.max()]))
        assert np.count_nonzero(np.diff(slopes)) == 1, name
        quantiles = np.interp(levels, np.cumsum(density) * (values[1] - values[0]), values)
        assert quantiles == pytest.approx(expected, abs=0.05 * np.ptp(expected))


def test_smooth_densities_of_demo_events_have_one_peak(event_strains):
    estimator = load_estimator()
    for event_strain in event_strains[:2]:
        for histogram in estimator.compute_histograms(event_strain).values():
            _, density = compute_smooth_density(histogram)
            peaks, _ = find_peaks(np.pad(density, 1), height=0.01 * density.max())
            assert len(peaks) == 1


def test_timeline_plots_time_without_files_as_no_data():
    states = ANALYZED, MISSING, "no data", "zeros"
    segments = [
        StateSegment("H1", 1000 * index, 1000 * index + 1000, state)
        for index, state in enumerate(states)
    ]
    (axes,) = plot_timeline.__wrapped__([], DutyCycle(segments)).axes
    areas = {}
    for band in axes.collections:
        x, y = band.get_paths()[0].vertices.T
        areas[band.get_label()] = abs(np.trapezoid(y, x))
    fractions = {label: area / sum(areas.values()) for label, area in areas.items()}
    assert fractions == pytest.approx({ANALYZED: 0.25, "warming up": 0, "gap": 0.25, NO_DATA: 0.5})


def test_duty_cycle_accounts_for_all_time():
    duty_cycle = DutyCycle(
        [
            StateSegment("H1", 0, 40, ANALYZED),
            StateSegment("H1", 60, 100, ANALYZED),
            StateSegment("L1", 10, 30, "zeros"),
            StateSegment("L1", 30, 55, ANALYZED),
            StateSegment("V1", 0, 100, ANALYZED),
        ]
    )
    assert duty_cycle.compute_livetimes() == (95, 10)
    assert duty_cycle.sum_ticks() == {
        ANALYZED: {"H1": 80, "L1": 25, "V1": 100},
        NO_DATA: {"H1": 20, "L1": 55},
        "zeros": {"L1": 20},
    }
    assert duty_cycle.list_unanalyzed_segments()[0] == StateSegment("L1", 55, 100, NO_DATA)
    assert duty_cycle.compute_fractions("L1", {ANALYZED}, np.array([0, 50, 100])) == pytest.approx(
        [0.4, 0.1]
    )
