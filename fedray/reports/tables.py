"""Tables in which a user's text stays text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

Rows = Sequence[Sequence[str]]
_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"},
    **{"α": r"$\alpha$", "μ": r"$\mu$", "ρ": r"$\rho$", "τ": r"$\tau$", "β": r"$\beta$"},
}


def as_csv(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return (
            f"'{cell}"
            if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"-\d+", cell)
            else cell
        )

    frame = frame.set_axis([inert(name) for name in frame.columns], axis=1)
    for place, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufc":
            frame.isetitem(place, frame.iloc[:, place].map(inert))
    return frame.to_csv(index=False, lineterminator="\n")


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def as_markdown(header: Sequence[str], rows: Rows) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(markdown_text, cells)) + " |\n"

    return line(header) + "|" + "---|" * len(header) + "\n" + "".join(map(line, rows))


def as_latex(header: Sequence[str], rows: Rows) -> str:
    """A `tabular` for the booktabs package."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(" ".join(cell.split()).translate(str.maketrans(_LATEX)) for cell in cells) + " \\\\\n"

    top = f"\\begin{{tabular}}{{{'l' * len(header)}}}\n\\toprule\n{line(header)}\\midrule\n"
    return top + "".join(map(line, rows)) + "\\bottomrule\n\\end{tabular}\n"
