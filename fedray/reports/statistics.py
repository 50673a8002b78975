"""Paired statistics over seeds."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fedray.reports.criteria import Criterion

LEVEL = 0.05
_ROUNDING = 1e-11
"""Numbers that differ by less than this share of their size differ only by rounding."""


def interval(values: np.ndarray, criterion: Criterion) -> tuple[Any, Any]:
    """Return Student's 95% interval for the mean along the first axis, cut to the values that the metric can take."""
    mean = values.mean(axis=0)
    half_width = stats.t.ppf(1 - LEVEL / 2, len(values) - 1) * values.std(axis=0, ddof=1) / np.sqrt(len(values))
    _, low, high = criterion
    return np.clip(mean - half_width, low, high), np.clip(mean + half_width, low, high)


def wilcoxon(method: pd.Series, baseline: pd.Series) -> float:
    """Return the p-value of the two-sided signed-rank test, over the seeds that both have."""
    ranks = _signed_dense_ranks(method, baseline)
    if not len(ranks):
        return np.nan
    if not ranks.any():
        return 1.0
    with warnings.catch_warnings(action="ignore"):
        return float(stats.wilcoxon(ranks).pvalue)


def ranks_better(method: pd.Series, rival: pd.Series, criterion: Criterion) -> bool:
    """Say whether the signed-rank test leans towards `method`. One wild seed can turn the means the other way."""
    ranks = _signed_dense_ranks(method, rival)
    ranks = ranks[ranks != 0]
    balance = np.sign(ranks) @ stats.rankdata(np.abs(ranks))
    return bool(balance < 0 if criterion.lower_is_better else balance > 0)


def _signed_dense_ranks(first: pd.Series, second: pd.Series) -> np.ndarray:
    """Replace the seeds' differences by whole numbers in the same order, so that 0.3 − 0.2 ties with 0.2 − 0.1."""
    pairs = pd.concat([first, second], axis=1).dropna().to_numpy(float)
    differences = pairs[:, 0] - pairs[:, 1]
    tolerances = _ROUNDING * np.abs(pairs).max(axis=1)
    order = np.argsort(np.abs(differences))
    is_larger = np.diff(np.abs(differences[order]), prepend=0) > tolerances[order]
    ranks = np.empty(len(differences))
    ranks[order] = np.cumsum(is_larger)
    return ranks * np.sign(differences)


def holm(p_values: np.ndarray) -> np.ndarray:
    """Apply Holm's step-down correction to the values that are not NaN."""
    count = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:count]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(count, 0, -1))
    return np.minimum(adjusted, 1)


def seeds_needed(comparisons: int) -> int:
    """Return the fewest seeds with which a method that wins on every one is significant after Holm's correction."""
    return int(np.floor(np.log2(2 * comparisons / LEVEL))) + 1


def summarise(runs: pd.DataFrame, metrics: Mapping[str, Criterion], baseline: str) -> pd.DataFrame:
    """Return a row for each metric and method, given the runs of one cell of the grid."""
    by_method = {method: own.set_index("seed") for method, own in runs.groupby("method", sort=False)}
    tables = []
    for metric, criterion in metrics.items():
        table = pd.DataFrame(
            {"method": method, **_describe(own, metric, criterion, None if method == baseline else by_method[baseline])}
            for method, own in by_method.items()
        )
        tables.append(table.assign(p_holm=holm(table["p_value"].to_numpy())))
    return pd.concat(tables, ignore_index=True)


def _describe(runs: pd.DataFrame, metric: str, criterion: Criterion, baseline: pd.DataFrame | None) -> dict[str, Any]:
    values = runs[metric].dropna().astype(float)
    failed = int((runs["status"] != "finished").sum())
    low, high = interval(values.to_numpy(), criterion) if len(values) > 1 else (np.nan, np.nan)
    return {
        "metric": metric,
        "n": len(values),
        "mean": values.mean(),
        "std": values.std(),
        "ci_low": low,
        "ci_high": high,
        "p_value": np.nan if baseline is None else wilcoxon(values, baseline[metric].astype(float)),
        "p_holm": np.nan,
        "failed": failed,
        "missing": len(runs) - failed - len(values),
    }
