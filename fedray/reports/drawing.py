"""The look that all figures share, and how they become files."""

import contextlib
import functools
import io
import textwrap
import threading
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from fedray.base.terminal import warn
from fedray.reports.wording import metric_name

# These are Okabe and Ito's colours, which people with any common colour blindness can tell apart.
BLUE = "#0072B2"
RED = "#D55E00"
PINK = "#CC79A7"
BLACK = "#222222"
GREY = "#999999"
PALE_GREY = "#C4C9D1"
COLOURS = (BLUE, RED, "#009E73", PINK, "#E69F00", "#56B4E9", BLACK, GREY)
COSTS = ("round", "sim_seconds", "bytes_up")
"""Curves are drawn against each of these keys of the history."""

# Matplotlib's own font lacks these scripts, so a PDF takes them from the first of these that is installed.
_FONTS_FOR_OTHER_SCRIPTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK KR", "NanumGothic", "WenQuanYi Zen Hei", "Droid Sans Fallback"),
    *("Malgun Gothic", "Microsoft YaHei", "Nirmala UI", "Apple SD Gothic Neo", "Arial Unicode MS"),
    *("Noto Sans Devanagari", "Noto Sans Thai"),
)
_INSTALLED_FONTS = set(font_manager.fontManager.get_font_names())
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "figure.titlesize": "medium",
    "font.family": ["DejaVu Sans", *(name for name in _FONTS_FOR_OTHER_SCRIPTS if name in _INSTALLED_FONTS), "sans"],
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "text.parse_math": False,
    "svg.fonttype": "none",  # Text stays text, so a browser draws any script with its own fonts.
    "svg.hashsalt": "fedray",
    "pdf.fonttype": 42,
}
_style_lock = threading.Lock()


@contextlib.contextmanager
def new_figure(width: float, height: float) -> Iterator[Figure]:
    """Matplotlib's style is global, so only one thread draws at a time."""
    with _style_lock, matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield Figure(figsize=(width, height), layout="constrained")


def render(figure: Figure, formats: Collection[str]) -> dict[str, bytes]:
    """Return the figure's file in each format."""
    # Left to itself, each save would lay the figure out again and draw it twice.
    layout = figure.get_layout_engine()
    assert layout
    layout.execute(figure)
    figure.set_layout_engine(None)
    contents = {}
    for suffix in formats:
        content = io.BytesIO()
        with warnings.catch_warnings(record=True, action="always") as caught:
            figure.savefig(content, format=suffix, dpi=150)
        if suffix == "pdf" and any("missing from font" in str(warning.message) for warning in caught):
            _warn_of_missing_letters()
        contents[suffix] = content.getvalue()
    return contents


@functools.cache
def _warn_of_missing_letters() -> None:
    warn(
        "Some letters are boxes in the PDF figures, since Matplotlib knows no font that has them. Use the SVG figures, "
        f"or install a font such as Noto Sans CJK and delete the font list in {matplotlib.get_cachedir()}."
    )


def metric_label(metric: str) -> str:
    """Name a metric on a vertical axis, in lines that fit beside a small figure."""
    return textwrap.fill(metric_name(metric), 24)


def label_cost_axis(ax: Any, cost: str) -> None:
    """Label the horizontal axis with something that a run spends."""
    ax.set_xlabel(metric_name(cost))
    ax.grid(axis="y")
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=cost == "round", steps=[1, 2, 5, 10], min_n_ticks=1))
    if cost.startswith("bytes"):
        ax.xaxis.set_major_formatter(EngFormatter("B"))


def use_log_scale(axis: Any, in_bytes: bool = False) -> None:
    """Make an axis logarithmic, with plain ticks such as 0.01 in place of mathematical text."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.axes.autoscale_view()
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 30 * low else (1, 3), numticks=5))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(EngFormatter("B") if in_bytes else "{x:g}")


def short(text: str, length: int = 24) -> str:
    """Fit a user's text into a label. An SVG with a control character in it would not open."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= length else text[: length - 1] + "…"
