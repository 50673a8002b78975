from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedray.reports import comparison, comparison_tables, tables
from fedray.reports.comparison_figures import mean_curve
from fedray.reports.criteria import Criteria
from fedray.reports.findings import Findings, cells
from fedray.reports.statistics import summarise
from fedray.tasks.classification import Classification
from fedray.tasks.regression import Regression

SPREAD = np.array([-0.01, 0.01] * 3)


def findings(scores, grid=(), metric="test_accuracy", task=Classification):
    """`scores` maps a method and the grid's values to a score for each seed, which is NaN if that run failed."""
    rows = [
        {"method": method, **dict(zip(grid, values)), "seed": seed, metric: score}
        for (method, *values), own in scores.items()
        for seed, score in enumerate(own)
    ]
    runs = pd.DataFrame(rows).assign(status=lambda runs: np.where(runs[metric].isna(), "failed", "finished"))
    baseline = runs["method"][0]
    criteria = Criteria.shared_by([task()])
    ranked = {metric: criteria.scores[metric]}
    summary = pd.concat([summarise(found, ranked, baseline).assign(**cell) for cell, found in cells(runs, grid)])
    return Findings(Path(), runs, summary, list(grid), baseline, criteria, metric, "", "", "")


def latex(found):
    return tables.as_latex(comparison_tables.paper_blocks(found), comparison_tables.paper_notes(found)).splitlines()


def test_the_latex_table_is_methods_by_grid_with_the_best_in_bold():
    scores = {
        ("FedAvg", 1.0): 0.9 + SPREAD,
        ("Top_Q", 1.0): 0.89 - SPREAD,
        ("FedAvg", 0.1): 0.6 + SPREAD,
        ("Top_Q", 0.1): 0.7 + SPREAD,
    }
    assert latex(findings(scores, ["partition.alpha"])) == [
        r"\begin{tabular}{lcc}",
        r"\toprule",
        r"\multicolumn{3}{l}{\emph{Test accuracy}} \\",
        r"Method & $\alpha$ = 1 & $\alpha$ = 0.1 \\",
        r"\midrule",
        r"FedAvg & \textbf{0.900 $\pm$ 0.011} & 0.600 $\pm$ 0.011 \\",
        r"Top\_Q & 0.890 $\pm$ 0.011 & \textbf{0.700 $\pm$ 0.011$^\dagger$} \\",
        r"\bottomrule",
        r"\multicolumn{3}{l}{\footnotesize Mean $\pm$ s.d. over 6 seeds. The best is in bold.} \\",
        r"\multicolumn{3}{l}{\footnotesize $^\dagger$ p \textless{} 0.05 against FedAvg (Wilcoxon, Holm).} \\",
        r"\end{tabular}",
    ]


def test_a_large_grid_is_set_in_blocks_that_fit_a_page_and_the_lowest_loss_is_best():
    scores = {
        (method, data, epochs): [loss]
        for data in ("bloodmnist", "dermamnist")
        for epochs in range(1, 6)
        for method, loss in (("A", 2.0), ("B", 1.0))
    }
    lines = latex(findings(scores, ["data.name", "local.epochs"], "test_loss"))
    assert lines[0] == r"\begin{tabular}{lcccc}"
    assert lines.count(r"\multicolumn{5}{l}{\emph{Test loss, dermamnist}} \\") == 2
    assert lines.count(r"B & \textbf{1.000} &  &  &  \\") == 2
    assert "".join(lines).count("textbf") == 10


@pytest.mark.parametrize(
    ("scores", "wanted"),
    [
        (
            {"A": 0.6 + SPREAD, "B": 0.7 + SPREAD},
            "B has the best test accuracy: 0.700, against 0.600 for A. The difference is significant (p = 0.031).",
        ),
        (
            {"A": 0.7 + SPREAD, "B": 0.5 + SPREAD, "C": 0.6 + SPREAD},
            "A has the best test accuracy: 0.700, against 0.600 for C. The difference is not significant (p = 0.062).",
        ),
        (
            {"A": [0.5], "B": [0.7], "C": [0.6]},
            "B has the best test accuracy: 0.700, against 0.500 for A. The difference is not significant (p = 1.000). "
            "Its lead over C, at 0.600, is not tested.",
        ),
        (
            {"A": [0.1] + [0.8] * 11, "B": [0.79] * 12},
            "B has the best test accuracy: 0.790, against 0.742 for A. "
            "Seed by seed, though, A is significantly better (p = 0.033).",
        ),
        ({"A": [0.5], "B": [0.5]}, "A and B tie for the best test accuracy, 0.500."),
        ({"A": [np.nan], "B": [0.5]}, "Only B has a result: a test accuracy of 0.500."),
        ({"A": [np.nan], "B": [np.nan]}, "No run has a test accuracy."),
    ],
)
def test_the_answer_says_who_wins_and_whether_that_is_significant(scores, wanted):
    assert comparison.answer(findings({(method,): own for method, own in scores.items()})) == [wanted]


def test_the_lowest_error_wins_and_a_small_one_keeps_its_digits():
    scores = {("A",): (0.7 + SPREAD) / 1000, ("B",): (0.6 + SPREAD) / 1000}
    found = findings(scores, metric="test_rmse", task=Regression)
    assert comparison.answer(found) == [
        "B has the best test RMSE: 0.0006, against 0.0007 for A. The difference is significant (p = 0.031)."
    ]
    assert comparison_tables.main_scores(found)["test RMSE"] == ["0.0007 ± 1.1e-05", "0.0006 ± 1.1e-05"]


def test_a_short_seed_does_not_cut_its_methods_curve():
    long = [{"round": number, "val_auc": number / 10} for number in (2, 4, 6)]
    short = [{"round": 1, "val_auc": 0.8}]
    undefined = [{"round": 2, "val_auc": None}]
    points, values = mean_curve([long, short, undefined], "round", "val_auc")
    assert points.tolist() == [2, 4, 6]
    assert values.tolist() == [[0.2, 0.4, 0.6], [0.8, 0.8, 0.8]]
