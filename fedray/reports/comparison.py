"""The page of a comparison, and the files that go into a paper."""

from collections import Counter

import pandas as pd

from fedray.base import files
from fedray.reports import comparison_figures, tables, verdicts
from fedray.reports import comparison_tables as columns
from fedray.reports.comparison_sites import add_site_tables
from fedray.reports.findings import Findings, cells
from fedray.reports.page import PAPER_INCHES, Page
from fedray.reports.statistics import LEVEL, ranks_better, seeds_needed
from fedray.reports.wording import NAMES_LISTED, cell_name, counted, listing, metric_name, score_text


def write_comparison(findings: Findings) -> None:
    """Write `summary.md`, `summary.tex`, `report.html` and the figures."""
    labels = columns.labels(findings)
    scores = columns.main_scores(findings) | columns.other_scores(findings)
    costs = columns.costs(findings)
    blocks = columns.paper_blocks(findings)
    notes = columns.paper_notes(findings)
    files.write(findings.folder / "summary.tex", tables.as_latex(blocks, notes))

    markdown = tables.as_markdown(*columns.header_and_rows(labels | scores | costs))
    below = f"{columns.scores_note(findings)} {columns.costs_note(findings)} {findings.conditions}"
    files.write(findings.folder / "summary.md", f"{markdown}\n{tables.markdown_text(below)}\n")

    page = _opening(findings)
    for block in blocks:
        page.table(block.title or "Results", block.header, block.rows, " ".join(notes))
    add_site_tables(page, findings)
    comparison_figures.add_final_scores(page, findings)
    comparison_figures.add_curves(page, findings)
    page.table("Statistics", *columns.header_and_rows(labels | scores), columns.scores_note(findings))
    page.table("Costs", *columns.header_and_rows(labels | costs), columns.costs_note(findings))
    if len(findings.failed):
        failed = findings.failed[["method", *findings.grid, "seed", "error"]]
        page.table("Failed runs", list(failed.columns), failed.map(str).to_numpy().tolist())
    page.write()


def _opening(findings: Findings) -> Page:
    counts = {
        "methods": len(findings.methods),
        "seeds": findings.seeds,
        "runs": len(findings.runs),
        "failed": len(findings.failed),
    }
    headlines = {name: f"{count:,}" for name, count in counts.items()}
    title = f"Comparison {findings.folder.name}"
    page = Page(findings.folder / "report.html", title, findings.conditions, headlines, ("svg", "pdf"), PAPER_INCHES)
    for text in answer(findings):
        page.say(text)
    for text in warnings(findings):
        page.warn(text)
    return page


def answer(findings: Findings) -> list[str]:
    """Say which method wins, and whether that is significant."""
    by_cell = cells(findings.main, findings.grid)
    texts = []
    if len(by_cell) > 1 and len(findings.methods) > 1:
        texts.append(_answer_over_grid([findings.leaders(rows) for _, rows in by_cell], findings.metric))
    for (cell, rows), (_, runs) in zip(by_cell[:NAMES_LISTED], cells(findings.runs, findings.grid)):
        text = _answer_in_cell(findings, rows, runs)
        texts.append(f"With {cell_name(cell)}: {text}" if cell else text)
    if len(by_cell) > NAMES_LISTED:
        texts.append(f"The tables have the other {counted(len(by_cell) - NAMES_LISTED, 'cell')}.")
    return texts


def _answer_over_grid(leaders_by_cell: list[list[str]], metric: str) -> str:
    wins = Counter(best[0] for best in leaders_by_cell if len(best) == 1)
    if not wins:
        return f"No method alone has the best {metric_name(metric)} in any cell of the grid."
    (winner, count), *others = wins.most_common()
    parts = [f"{winner} has the best {metric_name(metric)} in {count} of the grid's {len(leaders_by_cell)} cells"]
    parts += [f"{method} in {count}" for method, count in others]
    return f"{listing(parts)}."


def _answer_in_cell(findings: Findings, rows: pd.DataFrame, runs: pd.DataFrame) -> str:
    """`rows` are the cell's part of the summary, and `runs` are its runs."""
    metric = findings.metric
    baseline = findings.baseline
    criterion = findings.criterion(metric)
    ranked = (
        rows[rows["n"] > 0].set_index("method").sort_values("mean", ascending=criterion.lower_is_better, kind="stable")
    )
    if ranked.empty:
        return f"No run has a {metric_name(metric)}."
    winner = ranked.index[0]
    score = score_text(ranked.loc[winner, "mean"])
    if len(ranked) == 1:
        return f"Only {winner} has a result: a {metric_name(metric)} of {score}."
    if len(tied := findings.leaders(rows)) > 1:
        return f"{listing(tied)} tie for the best {metric_name(metric)}, {score}."

    # Methods are tested against the baseline only, so a baseline that wins is measured against the runner-up.
    rival = baseline if winner != baseline and baseline in ranked.index else ranked.index[1]
    text = f"{winner} has the best {metric_name(metric)}: {score}, against {score_text(ranked.loc[rival, 'mean'])} for "
    p_value = ranked.loc[rival if winner == baseline else winner, "p_holm"]
    by_seed = runs.pivot(index="seed", columns="method", values=metric)
    if p_value < LEVEL and ranks_better(by_seed[rival], by_seed[winner], criterion):
        text += f"{rival}. Seed by seed, though, {rival} is significantly better (p = {columns.p_text(p_value)})."
    else:
        text += f"{rival}. {_significance(p_value)}"
    if rival != ranked.index[1]:
        text += f" Its lead over {ranked.index[1]}, at {score_text(ranked['mean'].iloc[1])}, is not tested."
    return text


def _significance(p_value: float) -> str:
    if pd.isna(p_value):
        return "The difference cannot be tested, since too many runs failed."
    verdict = "significant" if p_value < LEVEL else "not significant"
    return f"The difference is {verdict} (p = {columns.p_text(p_value)})."


def warnings(findings: Findings) -> list[str]:
    """Return the reasons to read the answer with care."""
    texts = []
    if shortage := too_few_seeds(len(findings.methods), findings.seeds):
        texts.append(shortage)
    if len(findings.failed):
        texts.append(f"Failed runs are left out of the means: {_runs_by_method(findings.failed)}.")
    results = findings.runs.astype(object).where(findings.runs.notna(), None).to_dict("records")
    chosen = findings.curve_metric.removeprefix("val_")
    outcomes = [verdicts.Outcome(result, findings.criteria.directions, chosen) for result in results]
    doubts = {
        "no better than a constant": verdicts.no_better_than_constant,
        "far worse than their best round": verdicts.far_below_best,
    }
    for doubt, applies in doubts.items():
        doubted = findings.runs[[applies(outcome) is not None for outcome in outcomes]]
        if len(doubted):
            texts.append(f"Some runs end {doubt}: {_runs_by_method(doubted)}.")
    return texts


def too_few_seeds(methods: int, seeds: int) -> str | None:
    if methods < 2 or seeds >= (needed := seeds_needed(methods - 1)):
        return None
    return f"No difference can be significant at {LEVEL:.0%}: {methods} methods need {needed} seeds, not {seeds}."


def _runs_by_method(runs: pd.DataFrame) -> str:
    return listing([f"{count} of {method}" for method, count in Counter(runs["method"]).items()])
