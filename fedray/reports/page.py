"""One self-contained page: an answer in words, then figures and tables."""

import base64
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from fedray.base import files
from fedray.reports import drawing
from fedray.reports.tables import Rows

SCREEN_INCHES = 10.5
PAPER_INCHES = 7.0
"""A figure of this width fills two columns of a paper, with its text at about the size of a caption's."""
_PAGE_PIXELS = 1060
_MAX_PIXELS_PER_INCH = 125


@dataclass(frozen=True)
class _Paragraph:
    text: str
    is_warning: bool


@dataclass(frozen=True)
class _Figure:
    heading: str
    caption: str
    svg: str
    pixels: int
    shows_data: bool
    """Such a figure stays in the run folder: `tracking/uploads.py` cuts it out of the page that it sends."""


@dataclass(frozen=True)
class _Table:
    heading: str
    caption: str
    header: Sequence[str]
    rows: Rows


class Page:
    """A page is filled from top to bottom, and then written.

    Args:
        conditions: The data set and the budget, in words.
        headlines: The numbers that stand in boxes below the answer.
        formats: Each figure is also saved under `figures/` in these.
        inches: The width of a figure.
    """

    def __init__(
        self,
        path: Path,
        title: str,
        conditions: str,
        headlines: dict[str, str],
        formats: Sequence[str] = ("svg",),
        inches: float = SCREEN_INCHES,
    ) -> None:
        self.path = path
        self.title = title
        self.conditions = conditions
        self.headlines = headlines
        self.formats = formats
        self.inches = inches
        self.paragraphs: list[_Paragraph] = []
        self.parts: list[_Figure | _Table] = []

    def say(self, text: str) -> None:
        """Add a paragraph to the answer that the page opens with."""
        self.paragraphs.append(_Paragraph(text, is_warning=False))

    def warn(self, text: str) -> None:
        """Add a paragraph to the answer, and make it stand out."""
        self.paragraphs.append(_Paragraph(text, is_warning=True))

    @contextlib.contextmanager
    def figure(
        self,
        name: str,
        heading: str,
        caption: str = "",
        columns: int = 1,
        height: float = 3.0,
        shows_data: bool = False,
        **options: Any,
    ) -> Iterator[Any]:
        """Yield a row of axes to draw on. The options go to Matplotlib's `subplots`."""
        with drawing.new_figure(self.inches, height) as figure:
            yield figure.subplots(1, columns, squeeze=False, **options)[0]
            contents = drawing.render(figure, {"svg", *self.formats})
        for suffix in self.formats:
            path = self.path.parent / "figures" / f"{name}.{suffix}"
            with files.naming_disk_errors(path):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(contents[suffix])
        pixels = min(_PAGE_PIXELS, round(self.inches * _MAX_PIXELS_PER_INCH))
        self.parts.append(_Figure(heading, caption, base64.b64encode(contents["svg"]).decode(), pixels, shows_data))

    def table(self, heading: str, header: Sequence[str], rows: Rows, caption: str = "") -> None:
        self.parts.append(_Table(heading, caption, header, rows))

    def write(self) -> Path:
        source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        with files.naming_disk_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        files.write(self.path, jinja2.Template(source, autoescape=True).render(vars(self)))
        return self.path
