"""The corner plot of an event's joint posterior samples.

All panels are unit squares in one Axes, since Matplotlib takes a second to draw 21 of them.
"""

import textwrap
from itertools import combinations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import gaussian_filter

from chirpwatch.stream.posterior.samples_file import SamplesFile
from chirpwatch.stream.report.plot_style import (
    ACCENT_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    render_as_data_url,
)

_LABELS = {
    "chirp_mass": "chirp mass",
    "mass_ratio": "mass ratio",
    "chi_eff": "effective spin",
    "eccentricity": "eccentricity",
    "luminosity_distance": "distance, Mpc",
    "theta_jn": "inclination, rad",
}
_PANEL_SPACING, _BIN_COUNT, _SMOOTHING_BINS = 1.08, 48, 2.0
_MAX_LEGEND_COLUMNS = 60
_CENTERS = (np.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT
_CREDIBLE_LEVELS, _REGION_COLORS = (0.5, 0.9), (ACCENT_COLOR, "#c3b2ea")


def compute_credible_levels(values: np.ndarray) -> np.ndarray:
    """Return the credible level of each bin (x, y) of the unit square, for `values` (n, 2)."""
    density = _compute_density(values)
    order, levels = np.argsort(-density, axis=None), np.empty_like(density)
    levels.flat[order] = density.flat[order].cumsum() / density.sum()
    return levels


def _compute_density(values: np.ndarray) -> np.ndarray:
    """The kernel is reflected at the edges, where a prior may end."""
    counts, _ = np.histogramdd(values, _BIN_COUNT, [(0, 1)] * values.shape[1])
    return gaussian_filter(counts / len(values), _SMOOTHING_BINS)


@render_as_data_url
def plot_corner(samples: SamplesFile) -> Figure:
    """Plot each pair's 50% and 90% regions, and each marginal beside that of a circular orbit."""
    figure = Figure((7.6, 7.4), dpi=130)
    axes = figure.add_axes((0.09, 0.07, 0.9, 0.89))
    eccentric, circular = (
        np.column_stack([columns[name] for name in _LABELS])
        for columns in (samples.eccentric, samples.circular)
    )
    # The kernel scales with the range, so a range that held the circular samples would blur these.
    minima, maxima = np.quantile(eccentric, [0.001, 0.999], axis=0)
    # Reweighting may leave a single distinct sample.
    widths = np.maximum(maxima - minima, 1e-6)
    scaled, scaled_circular = (eccentric - minima) / widths, (circular - minima) / widths
    lefts = _PANEL_SPACING * np.arange(len(_LABELS))
    bottoms = lefts[::-1]
    _plot_regions(axes, scaled, lefts)
    for row, (name, bottom) in enumerate(zip(_LABELS, bottoms, strict=True)):
        for left in lefts[: row + 1]:
            axes.add_patch(Rectangle((left, bottom), 1, 1, fill=False, ec=MUTED_COLOR, lw=0.5))
        marginals = [scaled] if name == "eccentricity" else [scaled, scaled_circular]
        _plot_marginals(axes, [values[:, [row]] for values in marginals], lefts[row], bottom)
        summary = samples.format_parameter(name)
        axes.text(lefts[row], bottom + 1.02, summary, va="bottom", fontsize=7.5)
    _label_panels(axes, minima, widths, lefts)
    _add_legend(axes, samples)
    return figure


def _plot_regions(axes: Axes, scaled: np.ndarray, lefts: np.ndarray) -> None:
    """One grid covers all pairs. It is NaN between the panels, and outside the lower triangle."""
    count = len(lefts)
    levels = np.full((count, _BIN_COUNT + 1, count, _BIN_COUNT + 1), np.nan)
    for column, row in combinations(range(count), 2):
        levels[-1 - row, :-1, column, :-1] = compute_credible_levels(scaled[:, [column, row]]).T
    grid = np.add.outer(lefts, np.arange(_BIN_COUNT + 1) / (_BIN_COUNT - 1)).ravel()
    bounds = 0, *_CREDIBLE_LEVELS
    axes.contourf(grid, grid, levels.reshape(len(grid), -1), bounds, colors=_REGION_COLORS)


def _plot_marginals(axes: Axes, marginals: list[np.ndarray], left: float, bottom: float) -> None:
    densities = np.array(list(map(_compute_density, marginals)))
    heights = 0.95 * densities / densities.max()
    for height, color, style in zip(heights, (ACCENT_COLOR, TEXT_COLOR), "-:", strict=False):
        axes.plot(left + _CENTERS, bottom + height, style, color=color, linewidth=1)


def _label_panels(axes: Axes, minima: np.ndarray, widths: np.ndarray, lefts: np.ndarray) -> None:
    x_ticks, y_ticks = dict[float, str](), dict[float, str]()
    for index, label in enumerate(_LABELS.values()):
        minimum, width, left, bottom = minima[index], widths[index], lefts[index], lefts[-1 - index]
        for value in MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(minimum, minimum + width):
            if 0 <= (offset := (value - minimum) / width) < 0.97:
                x_ticks[left + offset] = f"{round(value, 6):zg}"
                y_ticks |= {bottom + offset: x_ticks[left + offset]} if index else {}
        axes.text(left + 0.5, -0.3, label, ha="center", va="top")
        if index:
            axes.text(-0.42, bottom + 0.5, label, ha="right", va="center", rotation=90)
    axes.set_xticks(list(x_ticks), x_ticks.values(), fontsize=7)
    axes.set_yticks(list(y_ticks), y_ticks.values(), fontsize=7)
    axes.set(xlim=(-0.005, lefts[-1] + 1.005), ylim=(-0.005, lefts[-1] + 1.005), frame_on=False)


def _add_legend(axes: Axes, samples: SamplesFile) -> None:
    metadata = samples.metadata
    handles = [
        *(
            Patch(color=color, label=f"{level:.0%} region")
            for level, color in zip(_CREDIBLE_LEVELS, _REGION_COLORS, strict=True)
        ),
        Line2D([], [], color=ACCENT_COLOR, linewidth=1, label="if eccentric, with 90% bounds"),
        Line2D([], [], color=TEXT_COLOR, linewidth=1, linestyle=":", label="if circular"),
    ]
    lines = [
        f"Joint posterior from {metadata['IFOs']}",
        f"Eccentricity at {metadata['f_ref']:g} Hz; {metadata['approximant']}",
        *samples.format_evidence(),
    ]
    title = "\n".join(textwrap.fill(line, _MAX_LEGEND_COLUMNS) for line in lines)
    axes.legend(handles=handles, title=title, loc="upper right", alignment="left")
