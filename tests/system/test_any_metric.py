"""Plans, comparisons, studies and pages follow a run's own task and metrics."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, train
from page_text import answer_of, figure_texts, table_of
from segmentation_files import write_cases
from task_files import pairs, patients, saved, short_run, stays

import fedray
from fedray.settings import yaml_files

REPORTED = {"tracking.report": True, "output": "run"}
PAGE = Path("run/report.html")
OWN_CODE = """
import numpy as np

def latest_miss(labels, predictions):
    return np.abs(labels - predictions).max()

def closeness(labels, predictions):
    return -np.abs(labels - predictions).mean()

def absolute(outputs, labels):
    return (outputs - labels).abs()

def same(inputs, labels, generator):
    return inputs, labels
"""
RATES = {"Slow": {"local.lr": 0.002}, "Fast": {"local.lr": 0.05}}


class Median(fedray.Task):
    reads = "regression"

    def losses(self, outputs, targets):
        return torch.abs(outputs[:, 0] - targets.float())


@pytest.fixture
def regression():
    return {**QUICK, **short_run("regression"), "model": "linear", "rounds": 5}


def test_a_regression_is_told_against_a_constant_with_its_predictions_and_its_largest_sites(regression, capsys):
    frame = stays(500).assign(site=[f"site {min(row % 30, 24):02}" for row in range(500)])
    run = fedray.run(regression, {**REPORTED, "data": saved(frame)})
    sites = run.details["sites"]
    printed = capsys.readouterr().out
    assert printed.count("test at site") == 20 and "test at site 24" in printed
    assert f"details.json has all {len(sites)}" in printed
    assert answer_of(PAGE).startswith(
        f"The model learnt. After 5 rounds, its test RMSE is {run['test_rmse']:.3f} "
        f"(a constant gets {run['constant_test_rmse']:.3f}), MAE is"
    )
    figures = figure_texts(PAGE)
    assert list(figures)[:4] == ["RMSE", "Loss, MAE and R²", "Predicted against true", "Who holds what"]
    assert {"decile", "rows"} <= set(figures["Who holds what"])
    header, *rows = table_of(PAGE, "Test results by site")
    assert header[:3] == ["site", "test rows", "test RMSE"] and len(rows) == len(sites)


@pytest.mark.parametrize(
    ("task", "main", "noun", "headings"),
    [
        ("language", "perplexity", "texts", ["Perplexity", "Loss and accuracy", "Timeline"]),
        ("segmentation", "dice", "cases", ["Dice", "Loss and IoU", "Timeline"]),
    ],
)
def test_with_no_constant_a_page_goes_by_the_first_evaluation_and_has_no_mix_of_classes(
    task, main, noun, headings, capsys
):
    settings = {**short_run(task), **REPORTED}
    first, last = train(settings).history[f"val_{main}"]
    assert f"went from {first:.3f} in round 1 to {last:.3f}." in answer_of(PAGE)
    figures = figure_texts(PAGE)
    assert set(headings) <= figures.keys() and "Who holds what" not in figures
    assert table_of(PAGE, "Clients")[0][:3] == ["client", noun, "job seconds"]
    plan = fedray.plan(QUICK, settings)
    plan.show()
    assert "main classes" not in capsys.readouterr().out
    rows = table_of(plan.write_page(Path("plan.html")), "Clients")[1:]
    assert sum(int(row[1]) for row in rows) == len(plan.dataset.train)


def test_a_segmentation_of_two_classes_shows_the_dice_of_each_and_counts_each_case_once():
    run = train({**REPORTED, "data": write_cases("cases", 24, values=(0, 1, 2)), "clients": 2, "rounds": 1})
    shares = {f"{dice:.1%}" for dice in run.details["test_dice"].values()}
    assert shares <= set(figure_texts(PAGE)["Test results by class"])
    sizes = [int(row[1]) for row in table_of(PAGE, "Clients")[1:]]
    assert sum(sizes) == (run.folder / "splits.csv").read_text().count(",train,")


def test_a_task_with_only_a_loss_is_tuned_and_has_its_pages(regression):
    base = {**regression, "task": Median()}
    study = fedray.tune({"output": "out", "base": base, "space": {"local.lr": {"low": 0.01, "high": 0.1}}, "trials": 2})
    assert study.winner["val_loss"] == study.trials["val_loss"].min() < study.trials["val_loss"].max()
    assert f"test loss {study.winner['test_loss']:.3f}" in answer_of("out/report.html")
    page = study.winner.folder / "report.html"
    assert answer_of(page).startswith("The model learnt. After 5 rounds, its test loss is")
    assert list(figure_texts(page))[:2] == ["Loss", "Who holds what"]


def test_a_comparison_is_led_by_the_tasks_metric_or_by_a_users_own(regression):
    Path("project").mkdir()
    Path("project/compared.py").write_text(OWN_CODE)
    grid = {"task.loss": ["compared.py:absolute"], "task.metrics": [["compared.py:closeness"]]}
    methods = {**RATES, "Slow": {**RATES["Slow"], "local.transform": "compared.py:same"}}
    plan = {"base": {**regression, "data": str(regression["data"])}, "methods": methods, "grid": grid}
    Path("project/plan.yaml").write_text(yaml_files.dumps(plan))

    runs = fedray.compare("project/plan.yaml", {"output": "out"}).runs.set_index("method")
    assert f"Fast has the best test RMSE: {runs['test_rmse'].min():.3f}" in answer_of("out/report.html")
    assert runs["target"].tolist() == pytest.approx([1.05 * runs.loc["Slow", "val_rmse"]] * 2)
    assert f"textbf{{{runs['test_rmse'].min():.3f}}}" in Path("out/summary.tex").read_text()
    assert "project" not in Path("out/summary.md").read_text()

    runs = fedray.compare("project/plan.yaml", {"output": "out", "metric": "test_closeness"}).runs.set_index("method")
    assert f"Fast has the best test closeness: {runs['test_closeness'].max():.3f}" in answer_of("out/report.html")
    target = 1.05 * runs.loc["Slow", "val_closeness"]  # The score is below 0, so this is a little worse than it.
    history = fedray.Run(Path("out", runs.loc["Slow", "folder"])).history
    assert runs.loc["Slow", "rounds_to_target"] == history.loc[history["val_closeness"] >= target, "round"].iloc[0]


def test_a_study_prunes_by_a_users_own_error_and_hands_its_loss_on(regression):
    Path("tuned.py").write_text(OWN_CODE)
    base = {**regression, "task.metrics": ["tuned.py:latest_miss"], "stop.target": 0}
    space = {"local.lr": {"low": 1e-4, "high": 0.05, "log": True}, "task.loss": {"choices": ["tuned.py:absolute"]}}
    keys = {"base": base, "space": space, "objectives": ["val_latest_miss"], "trials": 10, "parallel": 1}
    result = fedray.tune({"output": "out", **keys}, quiet=True)
    assert result.winner["val_latest_miss"] == result.trials["val_latest_miss"].min()
    pruned = [trial for trial in result.study.trials if trial.state.name == "PRUNED"]
    assert pruned and all(trial.params["local.lr"] < result.best["local.lr"] for trial in pruned)
    assert "task.loss = tuned:absolute" in answer_of("out/report.html")
    assert json.loads(Path("out/headlines.json").read_text())["test_rmse"] == result.winner["test_rmse"]

    plan = {"output": "next", "base": base, "methods": {"Tuned": {"from": "out/best.yaml"}}}
    runs = fedray.compare({**plan, "metric": "test_latest_miss"}, quiet=True).runs
    np.testing.assert_allclose(runs["test_latest_miss"], result.winner["test_latest_miss"])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"metric": "test_rsme"}, "metric: 'test_rsme' is not measured in every run. Did you mean test_rmse"),
        ({"metric": "worst_tenth_accuracy"}, "is not measured"),
        ({"target_accuracy": 0.9}, "has no accuracy"),
        ({"target": -1}, "val_rmse is at least 0"),
        ({"metric": "test_r2", "target": 90}, "val_r2 is at most 1"),
        ({"grid": {"data": ["ill.csv", "pairs.csv"]}}, "classification for Slow, name=ill.csv, seed 0, but language"),
        ({"objectives": ["val_accuracy"]}, "objectives: val_accuracy is not measured in every trial"),
        ({"objectives": ["test_rmse"]}, "test split"),
    ],
)
def test_what_the_task_lacks_is_refused_before_anything_trains(keys, cause, regression):
    saved(patients(), "ill.csv")
    saved(pairs(40), "pairs.csv")
    file = {"output": "out", "base": {key: value for key, value in regression.items() if key != "model"}, **keys}
    with pytest.raises(fedray.InputError, match=cause):
        if "objectives" in keys:
            fedray.tune({**file, "space": {"local.lr": {"low": 0.01, "high": 0.1}}})
        else:
            fedray.compare({**file, "methods": RATES})
    assert not Path("out").exists()


def test_the_report_that_mlflow_gets_has_no_patients_image():
    train({**short_run("segmentation"), **REPORTED, "rounds": 1, "tracking.enabled": True, "tracking.model": False})
    [sent] = Path("runs").rglob("report.html")
    assert figure_texts(PAGE).keys() - figure_texts(sent).keys() == {"Predicted outlines"}
