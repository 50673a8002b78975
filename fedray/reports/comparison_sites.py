"""A comparison's results at each site, as the mean over seeds."""

import pandas as pd

from fedray.reports.clients import ROWS_SHOWN
from fedray.reports.findings import Findings, cells
from fedray.reports.page import Page
from fedray.reports.tables import Best
from fedray.reports.wording import capitalised, cell_name, metric_name, score_text
from fedray.tasks.task import BY_CLIENT, WORST_TENTH


def add_site_tables(page: Page, findings: Findings) -> None:
    """Add a table of sites × methods for each cell of the grid. Cells that test on different sites share one."""
    sites = findings.sites
    if sites.empty:
        return
    name = findings.metric.removeprefix("best_").removeprefix(WORST_TENTH)
    name = name.removeprefix("test_").removeprefix("val_").removeprefix(BY_CLIENT)
    lower_is_better = findings.criteria.metrics[name].lower_is_better
    grid = [key for key in findings.grid if key not in ("data.test_sites", "data.fold")]
    for cell, rows in cells(sites, grid):
        scores = rows.assign(score=rows[f"test_{name}"].astype(float)).groupby(["site", "method"])["score"].mean()
        means = scores.unstack("method").reindex(columns=findings.methods).head(ROWS_SHOWN)
        heading = f"{capitalised(metric_name(f'test_{name}'))} by site, {cell_name(cell)}".removesuffix(", ")
        body = [[str(site), *_marked(row, lower_is_better)] for site, row in means.iterrows()]
        caption = "The last round's mean over runs, with the model that each site would use. sites.csv has every run."
        page.table(heading, ["Site", *findings.methods], body, caption)


def _marked(scores: pd.Series, lower_is_better: bool) -> list[str]:
    best = scores.min() if lower_is_better else scores.max()
    return [Best(score_text(score)) if score == best and len(scores) > 1 else score_text(score) for score in scores]
