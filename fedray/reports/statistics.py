"""Paired statistics over seeds."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

LEVEL = 0.05


def interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Student's 95% interval for the mean along the first axis."""
    half = stats.t.ppf(1 - LEVEL / 2, len(values) - 1) * values.std(axis=0, ddof=1) / np.sqrt(len(values))
    return values.mean(axis=0) - half, values.mean(axis=0) + half


def wilcoxon(method: pd.Series, baseline: pd.Series) -> float:
    """The two-sided signed-rank test, over the seeds that both have."""
    differences = (method - baseline).dropna()
    if not differences.any():
        return 1.0 if len(differences) else np.nan
    with warnings.catch_warnings(action="ignore"):
        return float(stats.wilcoxon(differences).pvalue)


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's step-down correction, over the values that are not NaN."""
    count, order = np.count_nonzero(~np.isnan(p_values)), np.argsort(p_values)
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order[:count]] = np.maximum.accumulate(p_values[order[:count]] * np.arange(count, 0, -1))
    return np.minimum(adjusted, 1)


def seeds_needed(comparisons: int) -> int:
    """The fewest seeds with which a method that wins on every one is significant after Holm's correction."""
    return int(np.floor(np.log2(2 * comparisons / LEVEL))) + 1


def summarise(runs: pd.DataFrame, metrics: Sequence[str], baseline: str) -> pd.DataFrame:
    """A row for each metric and method of one cell of the grid."""
    tables = []
    for metric in metrics:
        by_method = {name: own.set_index("seed") for name, own in runs.groupby("method", sort=False)}
        rows = []
        for name, own in by_method.items():
            values, failed = own[metric].dropna().astype(float), int((own["status"] != "finished").sum())
            low, high = interval(values.to_numpy()) if len(values) > 1 else (np.nan, np.nan)
            p_value = np.nan if name == baseline else wilcoxon(values, by_method[baseline][metric].astype(float))
            spread = {"mean": values.mean(), "std": values.std(), "ci_low": low, "ci_high": high, "p_value": p_value}
            gaps = {"p_holm": np.nan, "failed": failed, "missing": len(own) - failed - len(values)}
            rows.append({"method": name, "metric": metric, "n": len(values), **spread, **gaps})
        tables.append(pd.DataFrame(rows).assign(p_holm=lambda table: holm(table["p_value"].to_numpy())))
    return pd.concat(tables, ignore_index=True)
