"""The style of the report's figures, and their encoding as data URLs."""

import base64
import io
from collections.abc import Callable
from functools import wraps
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

TEXT_COLOR, MUTED_COLOR, ACCENT_COLOR = "#1c2430", "#9aa3af", "#6d4bb8"
_DETECTOR_COLORS = {"H1": "#d9342b", "L1": "#1f7fd1"}
_STYLE: dict[str, Any] = {
    "figure.dpi": 180,
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.titlelocation": "left",
    "axes.titlepad": 4,
    "axes.titley": 1,  # Automatic placement measures every tick label.
    "axes.edgecolor": MUTED_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "legend.frameon": False,
    "legend.handlelength": 1.2,
    "legend.columnspacing": 1.0,
    "legend.borderaxespad": 0,
    "text.hinting": "no_hinting",  # Hinting is slow, and the page scales the images anyway.
    # Labels come from files, and a dollar sign in them must not start a formula.
    "text.parse_math": False,
} | dict.fromkeys(
    ("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), TEXT_COLOR
)


def get_detector_color(detector: str) -> str:
    """Return the color of a detector's curves."""
    return _DETECTOR_COLORS.get(detector, ACCENT_COLOR)


def render_as_data_url[**Arguments](draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    """Make `draw` use the report's style, regardless of matplotlibrc, and return a data URL."""

    @wraps(draw)
    def render(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        image = io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]):
            draw(*args, **kwargs).savefig(image, format="webp", pil_kwargs={"method": 2})
        return f"data:image/webp;base64,{base64.b64encode(image.getvalue()).decode()}"

    return render


def add_legend(axes: Axes) -> None:
    """Add a legend of one row above the right end of `axes`."""
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4)
