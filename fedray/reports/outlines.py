"""A segmentation's report shows predicted and true outlines over some test cases, which are named only by row."""

from __future__ import annotations

import io
import zipfile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedray.base import files
from fedray.base.errors import InputError
from fedray.storage.folder import RunFolder

if TYPE_CHECKING:
    from fedray.reports.page import Page

FILE = "outlines.npz"
_COLOURS = ("#F0E442", "#56B4E9", "#E69F00", "#CC79A7", "#009E73", "#D55E00")
"""These are the colours of Okabe and Ito that stand out against a dark image."""


class Outlined(NamedTuple):
    row: int
    dice: float
    picture: np.ndarray
    true: np.ndarray
    predicted: np.ndarray


def save(folder: RunFolder, cases: list[Outlined]) -> None:
    named: dict[str, Any] = {
        f"{name} {place}": value for place, case in enumerate(cases) for name, value in case._asdict().items()
    }
    content = io.BytesIO()
    np.savez_compressed(content, **named)
    files.write(folder.path / FILE, content.getvalue())


def add_outlines(page: Page, folder: RunFolder) -> None:
    """Draw the cases that the run kept, if it is a finished segmentation."""
    if not (folder.result.exists() and (folder.path / FILE).exists()):
        return
    cases = _load(folder)
    classes = folder.about()["classes"]
    caption = (
        "These test cases run from the worst Dice to the best. The true outline is white and dashed, and the predicted "
        "one is in colour. A volume shows the slice through the middle of its object. Rows are as in predictions.csv."
    )
    with page.figure(
        "outlines", "Predicted outlines", caption, columns=len(cases), height=2.6, shows_data=True
    ) as axes:
        for ax, case in zip(axes, cases):
            height, width = case.true.shape
            extent = (-0.5, width - 0.5, height - 0.5, -0.5)
            ax.imshow(np.broadcast_to(case.picture, (*case.picture.shape[:2], 3)), extent=extent)
            _outline(ax, case.true, is_true=True)
            _outline(ax, case.predicted, is_true=False)
            ax.set(title=f"Row {case.row}: Dice {case.dice:.2f}", xlim=extent[:2], ylim=extent[2:])
            ax.set_axis_off()
        if 1 < len(classes) <= len(_COLOURS):
            lines = [axes[0].plot([], [], color=colour, label=name)[0] for name, colour in zip(classes, _COLOURS)]
            axes[0].figure.legend(handles=lines, loc="outside lower center", ncols=len(lines))


def _outline(ax: Any, numbers: np.ndarray, is_true: bool) -> None:
    """A border of background closes the outlines that reach the image's edge."""
    rows, columns = (np.arange(-1, side + 1) for side in numbers.shape)
    for number in np.unique(numbers[numbers > 0]).tolist():
        colour = "white" if is_true else _COLOURS[(number - 1) % len(_COLOURS)]
        style = "dashed" if is_true else "solid"
        ax.contour(columns, rows, np.pad(numbers == number, 1), [0.5], colors=colour, linestyles=style, linewidths=1.2)


def _load(folder: RunFolder) -> list[Outlined]:
    try:
        with np.load(folder.path / FILE) as saved:
            places = range(len(saved) // len(Outlined._fields))
            return [Outlined._make(saved[f"{name} {place}"][()] for name in Outlined._fields) for place in places]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{folder.path / FILE} is damaged. Delete it, and the report will have no outlines.") from None
