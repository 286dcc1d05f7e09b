from dataclasses import replace

import numpy as np
import pytest

from chirpwatch.stream.posterior.samples_file import SamplesFile
from chirpwatch.stream.report.corner_plot import compute_credible_levels, plot_corner
from support.synthetic_samples import make_event, make_samples


@pytest.mark.parametrize("probability", [0.5, 0.9])
def test_regions_have_the_area_of_a_gaussian(probability):
    deviations = 0.15, 0.12
    values = np.random.default_rng(0).normal(0.5, deviations, (20_000, 2))
    expected_area = -2 * np.log(1 - probability) * np.pi * np.prod(deviations)
    area = np.mean(compute_credible_levels(values) <= probability)
    assert area == pytest.approx(expected_area, rel=0.15)


def test_panel_of_a_pair_has_its_region_under_the_ticks_of_its_values():
    samples = SamplesFile.from_samples(make_samples(), *make_event())
    (axes,) = plot_corner.__wrapped__(samples).axes

    def read_value(axis, position):
        ticks = [(tick.get_loc(), float(tick.label1.get_text())) for tick in axis.get_major_ticks()]
        nearest = sorted(ticks, key=lambda tick: abs(tick[0] - position))[:2]
        return np.polyval(np.polyfit(*zip(*nearest, strict=True), 1), position)

    vertices = axes.collections[0].get_paths()[0].vertices
    is_in_panel = (vertices[:, 0] < 1) & (vertices[:, 1] > 3.2) & (vertices[:, 1] < 4.3)
    x, y = vertices[is_in_panel].mean(axis=0)
    expected = [np.median(samples.eccentric[name]) for name in ("chirp_mass", "chi_eff")]
    assert read_value(axes.xaxis, x) == pytest.approx(expected[0], abs=0.2)
    assert read_value(axes.yaxis, y) == pytest.approx(expected[1], abs=0.03)


def test_legend_shows_flags():
    samples = replace(make_samples(100), flags=["few_effective_samples"])
    (axes,) = plot_corner.__wrapped__(SamplesFile.from_samples(samples, *make_event())).axes
    assert "Flags: few_effective_samples" in axes.get_legend().get_title().get_text()


def test_identical_samples_are_plotted():
    samples = make_samples(8)
    for columns in (samples.columns, samples.circular_columns):
        columns |= {name: np.full(8, samples.columns[name][0]) for name in columns}
    assert plot_corner(SamplesFile.from_samples(samples, *make_event())).startswith("data:image")
