"""A comparison's tables: methods × grid for a paper, and all the statistics and costs for a closer look."""

import itertools
from collections.abc import Iterator, Sequence

import pandas as pd

from fedray.reports.findings import Findings, cells
from fedray.reports.statistics import LEVEL
from fedray.reports.tables import Best, Block
from fedray.reports.wording import (
    capitalised,
    cell_name,
    cost_text,
    counted,
    headline_metrics,
    listing,
    metric_name,
    score_text,
    setting_name,
)

_COSTS = {
    "rounds_to_target": "rounds to target",
    "sim_seconds_to_target": "sim. s to target",
    "bytes_to_target": "bytes to target",
    "bytes_up": "uploaded",
}
_PAPER_METRICS = 3
_PAPER_COLUMNS = 4
"""A table with this many columns of scores fits the width of a page."""

Columns = dict[str, list[str]]
"""A table is held as the cells below each heading."""


def paper_blocks(findings: Findings) -> list[Block]:
    """Return the table for a paper, which has a row for each method.

    Its columns are the values of the grid's last key, and the other keys make blocks. With no grid, they are metrics.
    """
    if not findings.grid:
        summary = findings.summary
        metrics = _metrics(findings)[:_PAPER_METRICS]
        by_metric = [(metric_name(metric), summary[summary["metric"] == metric]) for metric in metrics]
        return list(_blocks(findings, "", by_metric))
    *outer, across = findings.grid
    blocks: list[Block] = []
    for cell, rows in cells(findings.main, outer):
        by_value = [(setting_name(across, value[across]), found) for value, found in cells(rows, [across])]
        title = f"{capitalised(metric_name(findings.metric))}, {cell_name(cell)}".removesuffix(", ")
        blocks += _blocks(findings, title, by_value)
    return blocks


def _blocks(findings: Findings, title: str, columns: Sequence[tuple[str, pd.DataFrame]]) -> Iterator[Block]:
    for start in range(0, len(columns), _PAPER_COLUMNS):
        headings, frames = zip(*columns[start : start + _PAPER_COLUMNS])
        header = ["Method", *(heading if title else capitalised(heading) for heading in headings)]
        yield Block(title, header, list(zip(findings.methods, *(_marked_scores(findings, rows) for rows in frames))))


def _marked_scores(findings: Findings, rows: pd.DataFrame) -> list[str]:
    best = findings.leaders(rows) if len(rows) > 1 else []
    texts = []
    for _, row in rows.iterrows():
        text = _mean_and_spread(row)
        if row["p_holm"] < LEVEL:
            text += "†"
        if row["n"] and row["failed"]:
            text += "‡"
        texts.append(Best(text) if row["method"] in best else text)
    return texts


def paper_notes(findings: Findings) -> list[str]:
    """Return the short lines that explain the paper's table."""
    marks = "".join(itertools.chain(*(row[1:] for block in paper_blocks(findings) for row in block.rows)))
    notes = [f"Mean ± s.d. over {findings.seeds} seeds." if findings.seeds > 1 else "One seed."]
    if len(findings.methods) > 1:
        notes[0] += " The best is in bold."
    if "†" in marks:
        notes.append(f"† p < {LEVEL} against {findings.baseline} (Wilcoxon, Holm).")
    if "‡" in marks:
        notes.append("‡ Failed runs are left out.")
    return notes


def labels(findings: Findings) -> Columns:
    """Return the columns that say which cell and method each row of the longer tables is."""
    main = findings.main
    return {
        **{key: [str(value) for value in main[key]] for key in findings.grid},
        "method": main["method"].tolist(),
    }


def main_scores(findings: Findings) -> Columns:
    rows = [row for _, row in findings.main.iterrows()]
    return {
        "n": [f"{row['n']} ({row['failed']} failed)" if row["failed"] else str(row["n"]) for row in rows],
        metric_name(findings.metric): [_mean_and_spread(row) for row in rows],
        "95% CI": [
            f"{score_text(row['ci_low'])} to {score_text(row['ci_high'])}" if row["n"] > 1 else "" for row in rows
        ],
        "p (Holm)": ["" if pd.isna(row["p_holm"]) else p_text(row["p_holm"]) for row in rows],
    }


def other_scores(findings: Findings) -> Columns:
    return {metric_name(name): list(map(_mean_and_spread, _rows(findings, name))) for name in _metrics(findings)[1:]}


def costs(findings: Findings) -> Columns:
    return {heading: list(map(_cost, _rows(findings, name))) for name, heading in _COSTS.items()}


def header_and_rows(columns: Columns) -> tuple[list[str], list[tuple[str, ...]]]:
    return list(columns), list(zip(*columns.values()))


def scores_note(findings: Findings) -> str:
    return (
        f"Mean ± standard deviation over {counted(findings.seeds, 'seed')}. "
        f"p: paired Wilcoxon test against {findings.baseline}, Holm-corrected."
    )


def costs_note(findings: Findings) -> str:
    targets = []
    for cell, runs in cells(findings.runs, findings.grid):
        target = score_text(runs["target"].iloc[0])
        targets.append(f"{target} ({cell_name(cell)})" if findings.runs["target"].nunique(dropna=False) > 1 else target)
    side = "at most" if findings.criterion(findings.target_metric).lower_is_better else "at least"
    return (
        f"The target is a {metric_name(findings.target_metric)} of {side} {listing(list(dict.fromkeys(targets)))}. "
        "(k of n) marks a mean over only the k runs that reached it."
    )


def p_text(p_value: float) -> str:
    return f"{p_value:.3f}" if p_value >= 0.001 else f"{p_value:.1e}"


def _metrics(findings: Findings) -> list[str]:
    on_test = [f"test_{name}" for name in headline_metrics(findings.criteria.metrics)]
    return list(dict.fromkeys([findings.metric, *on_test]))


def _rows(findings: Findings, metric: str) -> list[pd.Series]:
    return [row for _, row in findings.summary[findings.summary["metric"] == metric].iterrows()]


def _mean_and_spread(row: pd.Series) -> str:
    if not row["n"]:
        return "n/a" if row["missing"] else "failed"
    if row["n"] == 1:
        return score_text(row["mean"])
    return f"{score_text(row['mean'])} ± {score_text(row['std'], like=row['mean'])}"


def _cost(row: pd.Series) -> str:
    if not row["n"]:
        return "not reached" if row["missing"] else "n/a"
    text = cost_text(row["metric"], row["mean"])
    return f"{text} ({row['n']} of {row['n'] + row['missing']})" if row["missing"] else text
