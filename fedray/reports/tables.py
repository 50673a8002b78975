"""Tables for spreadsheets, Markdown and LaTeX, in which a user's text stays text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

Rows = Sequence[Sequence[str]]
SITE_SIZE = "test_images"
"""A site in `details.json` has its count of test examples under this key, whatever they are."""

_GREEK = {"α": "alpha", "β": "beta", "γ": "gamma", "ε": "epsilon", "η": "eta", "λ": "lambda", "μ": "mu"}
_GREEK |= {"ρ": "rho", "σ": "sigma", "τ": "tau"}
_LATEX_ESCAPES = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        **{mark: f"{{{mark}}}" for mark in "[]*"},
        **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "±": r"$\pm$",
        "²": r"$^2$",
        "†": r"$^\dagger$",
        "‡": r"$^\ddagger$",
    }
)


class Best(str):
    """This is the text of a cell that is set in bold."""

    is_best = True


@dataclass(frozen=True)
class Block:
    """A table is made of blocks, which stand one below the other and each have a header of their own."""

    title: str
    header: Sequence[str]
    rows: Rows


def largest_sites(sites: Mapping[str, Mapping[str, Any]], most: int) -> dict[str, Mapping[str, Any]]:
    """Keep, in their order, the sites of `details.json` that have the most test examples."""
    kept = set(sorted(sites, key=lambda site: -sites[site][SITE_SIZE])[:most])
    return {site: scores for site, scores in sites.items() if site in kept}


def frame_of(columns: Sequence[tuple[str, Any]]) -> pd.DataFrame:
    """Make a table of titles, which may repeat, and their values."""
    import pandas as pd

    return pd.DataFrame(dict(enumerate(values for _, values in columns))).set_axis(
        [title for title, _ in columns], axis=1
    )


def as_csv(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    frame = frame.set_axis([_inert(name) for name in frame.columns], axis=1)
    for place, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufc":
            frame.isetitem(place, frame.iloc[:, place].map(_inert))
    return frame.to_csv(index=False, lineterminator="\n")


def _inert(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"-\d+", cell)
    return f"'{cell}" if is_formula else cell


def markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _on_one_line(text))
    return f"**{escaped}**" if isinstance(text, Best) else escaped


def as_markdown(header: Sequence[str], rows: Rows) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(markdown_text, cells)) + " |\n"

    return line(header) + "|" + "---|" * len(header) + "\n" + "".join(map(line, rows))


def latex_text(text: str) -> str:
    escaped = _on_one_line(text).translate(_LATEX_ESCAPES)
    return f"\\textbf{{{escaped}}}" if isinstance(text, Best) else escaped


def as_latex(blocks: Sequence[Block], notes: Sequence[str]) -> str:
    """Return a `tabular` for the booktabs package. Each note is a short line below it."""
    width = max(len(block.header) for block in blocks)

    def line(cells: Sequence[str]) -> str:
        padded = [*cells, *[""] * (width - len(cells))]
        return " & ".join(map(latex_text, padded)) + r" \\"

    def across(latex: str) -> str:
        return rf"\multicolumn{{{width}}}{{l}}{{{latex}}} \\"

    lines = [rf"\begin{{tabular}}{{l{'c' * (width - 1)}}}"]
    for number, block in enumerate(blocks):
        lines.append(r"\toprule" if number == 0 else r"\midrule")
        if block.title:
            lines.append(across(rf"\emph{{{latex_text(block.title)}}}"))
        lines += [line(block.header), r"\midrule", *map(line, block.rows)]
    lines.append(r"\bottomrule")
    lines += [across(rf"\footnotesize {latex_text(note)}") for note in notes]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _on_one_line(text: str) -> str:
    return " ".join(text.split())
