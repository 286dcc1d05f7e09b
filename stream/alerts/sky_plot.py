"""A sky map as a figure, for the report and the status page."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from chirpwatch.stream.alerts.sky_map import SkyMap

_CREDIBLE_LEVELS = 0.5, 0.9
_COLORS = "#6d4bb8", "#c3b2ea"


def plot_sky_map(sky_map: SkyMap) -> Figure:
    """Plot the 50% and 90% regions in a Mollweide projection, with right ascension to the left."""
    figure, raster = Figure((7.6, 4.3)), sky_map.rasterize()
    axes: Any = figure.add_axes((0.06, 0.02, 0.92, 0.88), projection="mollweide")
    longitudes = np.radians(180 - raster.right_ascensions)
    latitudes = np.radians(raster.declinations)
    regions = axes.contourf(
        longitudes, latitudes, raster.credible_levels, [0, *_CREDIBLE_LEVELS], colors=_COLORS
    )
    # Their segments are short already, and the default transform divides each into 75.
    regions.set_transform(axes.MollweideTransform(1) + axes.transAffine + axes.transAxes)
    # The peak is marked, since a small region may fall between the raster's points.
    right_ascension, declination = sky_map.find_most_probable_position()
    axes.plot(np.radians(180 - right_ascension), np.radians(declination), "k+", markersize=6)
    hours = np.arange(3, 24, 3)
    axes.set_xticks(np.radians(180 - 15 * hours), [f"{hour} h" for hour in hours])
    axes.set_yticks(np.radians([-60, -30, 0, 30, 60]))
    axes.grid(linewidth=0.4, alpha=0.6)
    areas = ", ".join(
        f"{level:.0%} in {sky_map.compute_area(level):,.0f}" for level in _CREDIBLE_LEVELS
    )
    axes.set_title(
        f"Sky map from {', '.join(sky_map.detectors)}: {areas} deg²;"
        f" distance {sky_map.distance_mean:,.0f} ± {sky_map.distance_std:,.0f} Mpc"
    )
    return figure
