"""One self-contained page of figures and tables."""

import base64
import contextlib
import io
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from fedray.base import files
from fedray.reports.tables import Rows

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222", "#999999")
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9.5,
    "legend.frameon": False,
    "text.parse_math": False,
    "svg.hashsalt": "fedray",
    "pdf.fonttype": 42,
}
_drawing = threading.Lock()


class Page:
    def __init__(self, path: Path, title: str, headlines: dict[str, str], formats: tuple[str, ...] = ("svg",)) -> None:
        self.path, self.title, self.headlines = path, title, headlines
        self.formats = formats
        """Each figure is also saved under `figures/` in these."""
        self.parts: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def figure(
        self, name: str, heading: str, caption: str = "", columns: int = 1, height: float = 3.0, **options: Any
    ) -> Iterator[Any]:
        """Yields a row of axes to draw on."""
        with _drawing, matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            figure = Figure(figsize=(10.5, height), layout="constrained")
            yield figure.subplots(1, columns, squeeze=False, **options)[0]
            for suffix in {"svg", *self.formats}:
                figure.savefig(content := io.BytesIO(), format=suffix, dpi=150)
                if suffix in self.formats:
                    (self.path.parent / "figures").mkdir(exist_ok=True)
                    (self.path.parent / "figures" / f"{name}.{suffix}").write_bytes(content.getvalue())
                if suffix == "svg":
                    svg = base64.b64encode(content.getvalue()).decode()
                    self.parts.append({"heading": heading, "caption": caption, "svg": svg})

    def table(self, heading: str, header: Sequence[str], rows: Rows, caption: str = "") -> None:
        self.parts.append({"heading": heading, "caption": caption, "header": header, "rows": rows})

    def write(self) -> Path:
        template = jinja2.Template(Path(__file__).with_name("page.html").read_text(), autoescape=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        files.write(self.path, template.render(vars(self)))
        return self.path


def plain_log(axis: Any) -> None:
    """Ticks such as 0.01 on a logarithmic axis, whose usual ones are mathematical text."""
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_formatter(lambda value, _: "")


def short(text: str, length: int = 24) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
