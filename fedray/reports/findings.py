"""What a comparison found, as its page, tables and figures read it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedray.reports.criteria import Criteria, Criterion

Cell = dict[str, Any]
"""A cell has one value for each key of the grid."""


def cells(frame: pd.DataFrame, grid: Sequence[str]) -> list[tuple[Cell, pd.DataFrame]]:
    """Split rows by the values of some keys of the grid, in the plan's order."""
    if not grid:
        return [({}, frame)]
    return [(dict(zip(grid, values)), rows) for values, rows in frame.groupby(list(grid), sort=False, dropna=False)]


@dataclass(frozen=True)
class Findings:
    folder: Path
    runs: pd.DataFrame
    """These are the rows of `runs.csv`."""
    summary: pd.DataFrame
    """These are the rows of `summary.csv`."""
    grid: list[str]
    baseline: str
    criteria: Criteria
    metric: str
    """Methods are ranked by this metric."""
    curve_metric: str
    """Curves show this metric, which is measured on validation as a run goes."""
    target_metric: str
    """Costs are counted until this metric reaches its target."""
    conditions: str
    """This names the data sets and the budget."""
    sites: pd.DataFrame = field(default_factory=pd.DataFrame)
    """These are the rows of `sites.csv`."""

    @property
    def methods(self) -> list[str]:
        return list(self.runs["method"].unique())

    @property
    def seeds(self) -> int:
        return self.runs["seed"].nunique()

    @property
    def main(self) -> pd.DataFrame:
        """These are the summary's rows for the main metric."""
        return self.summary[self.summary["metric"] == self.metric]

    @property
    def failed(self) -> pd.DataFrame:
        return self.runs[self.runs["status"] != "finished"]

    def criterion(self, metric: str) -> Criterion:
        return self.criteria.scores[metric]

    def leaders(self, rows: pd.DataFrame) -> list[str]:
        """Return the methods with the best mean, given the summary's rows for one cell and one metric."""
        means = rows["mean"]
        best = means.min() if self.criterion(rows["metric"].iloc[0]).lower_is_better else means.max()
        return rows.loc[np.isclose(means, best, rtol=1e-12, atol=0), "method"].tolist()
