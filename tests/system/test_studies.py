import contextlib
import itertools
import json
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
from helpers import FEDRAY, MODELS, QUICK, background, cli, kill_tree, model_bytes, train, wait_for
from mlflow import MlflowClient
from page_text import answer_of, figure_texts
from scipy import stats

import fedray
from fedray.settings import yaml_files

ODD = "=<b>a_b</b> & c"
SPACE = {"algorithm.mu": {"low": 1e-4, "high": 1, "log": True}, "local.lr": {"low": 1e-3, "high": 0.2, "log": True}}


def compare(**plan):
    return fedray.compare({"output": "out", "base": QUICK, **plan}, quiet=True)


def tune(base=None, **study):
    base = {**QUICK, "algorithm.kind": "fedprox", **(base or {})}
    return fedray.tune({"output": "out", "base": base, "space": SPACE, "trials": 3, **study}, quiet=True)


def test_the_statistics_equal_scipys_and_names_stay_text():
    methods = {"FedAvg": {}, ODD: {"local.lr": 0.01}, "Own": {"weighting": f"{MODELS}:Closeness"}}
    compare(methods=methods, grid={"partition.alpha": [1, 0.1]}, seeds=range(5), target_accuracy=0.2)
    runs, summary = pd.read_csv("out/runs.csv"), pd.read_csv("out/summary.csv")
    assert len(runs) == 30 and f"'{ODD}" in set(runs["method"])
    for alpha, cell in runs.groupby("partition.alpha"):
        scores = cell.pivot(index="seed", columns="method", values="test_loss")
        rows = summary[(summary["partition.alpha"] == alpha) & (summary["metric"] == "test_loss")].set_index("method")
        for method, values in scores.items():
            wanted = [5, values.mean(), stats.tstd(values), *stats.ttest_1samp(values, 0).confidence_interval()]
            assert rows.loc[method, ["n", "mean", "std", "ci_low", "ci_high"]].tolist() == pytest.approx(wanted)
        tested = rows.drop("FedAvg").sort_values("p_value")
        low, high = (stats.wilcoxon(scores[method], scores["FedAvg"]).pvalue for method in tested.index)
        assert tested["p_value"].tolist() == pytest.approx([low, high])
        assert tested["p_holm"].tolist() == pytest.approx([min(1, 2 * low), min(1, max(2 * low, high))])
    reached = runs.dropna(subset="rounds_to_target").iloc[0]
    history = fedray.Run(Path("out", reached["folder"])).history.query("val_accuracy >= 0.2").iloc[0]
    assert reached["bytes_to_target"] == history["bytes_up"] + history["bytes_down"]
    assert "<b>" not in Path("out/report.html").read_text()
    assert r"=\textless{}b\textgreater{}a\_b" in Path("out/summary.tex").read_text()
    assert r"a\_b\</b\> \& c" in Path("out/summary.md").read_text() and Path("out/figures/final-1.pdf").exists()


def test_costs_and_curves_follow_the_metric_and_name_their_cell():
    base = {**QUICK, "model": "mlp", "rounds": 15}
    methods = {"FedAvg": {}, "Fast": {"local.lr": 0.2}}
    result = compare(base=base, methods=methods, grid={"partition.alpha": [0.5]}, metric="test_loss")
    runs = result.runs.set_index("method")
    target = 1.05 * runs.loc["FedAvg", "val_loss"]
    for method, run in runs.iterrows():
        history = fedray.Run(Path("out", run["folder"])).history
        assert run["rounds_to_target"] == history.loc[history["val_loss"] <= target, "round"].iloc[0], method
    assert runs.loc["Fast", "rounds_to_target"] < runs.loc["FedAvg", "rounds_to_target"]
    assert {"α = 0.5", "validation loss", "FedAvg", "Fast"} <= set(figure_texts("out/report.html")["Curves: α = 0.5"])
    answer = answer_of("out/report.html")
    assert answer.startswith("With α = 0.5: Fast has the best test loss")
    assert answer.endswith("Data: digits. Model: mlp. Clients: 20, with 10 in a round. Budget: 15 rounds.")
    assert json.loads(Path("out/headlines.json").read_text()) == {
        "runs": 2,
        "failed_runs": 0,
        **{f"test_loss.{method}.alpha_0.5": loss for method, loss in runs["test_loss"].items()},
    }


def test_a_failed_run_shows_as_failed_and_nothing_is_run_twice(capsys):
    wild = {"local.lr": 1e12, "model": "mlp", "clients": 6, "clients_per_round": 3}
    plan = {"methods": {"FedAvg": {}, "Wild": wild}, "seeds": [0, 1]}
    result = compare(**plan)
    warnings = capsys.readouterr().err
    assert "No difference can be significant" in warnings and "Wild, seed 1: Round " in warnings
    assert result.failed == 2 and "0 (2 failed)" in Path("out/summary.md").read_text()
    stamps = {path: path.stat().st_mtime_ns for path in Path("out/runs").rglob("history.jsonl")}
    assert compare(**{**plan, "seeds": [0, 1, 2]}).failed == 3
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    with pytest.raises(fedray.InputError, match="rounds = 2"):
        compare(**plan, base={**QUICK, "rounds": 3})
    with pytest.raises(fedray.InputError, match="in FedAvg"):
        compare(methods={"FedAvg": {"local.epochs": 2}})


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (lambda: compare(methods={"A": {}, "B": {"algorithm.mu": 1}}), "Method B: algorithm.mu"),
        (lambda: compare(methods={"A": {}}, grid={"clients": [2, 99999]}), "clients: 99999"),
        (
            lambda: compare(methods={"A": {}, "B": {"schedule": {"kind": "timeout", "seconds": 1e-3}}}),
            "B, seed 0: schedule.seconds",
        ),
        (lambda: compare(methods={"A": {}}, baseline="a"), "baseline"),
        (lambda: compare(methods={"A": {"local.lr": 1}}, grid={"local.lr": [2]}), "would be ignored"),
        (lambda: compare(methods={"A": {"weighting": "fedvg"}}, grid={"weighting": ["size"]}), "would be ignored"),
        (lambda: fedray.tune({"space": SPACE}, {"local.lr": 1}), "would be ignored"),
        (lambda: tune(objectives=["test_auc"]), "test split"),
        (lambda: tune(space={"compression.q": {"low": 0.1, "high": 1}}), "no trial's kind"),
        (lambda: tune(space={"local.momentum": {"low": 0, "high": 2}}), "local.momentum"),
        (lambda: tune(space={"local.lr": {"low": 0, "high": 1, "log": True}}), "above 0"),
        (lambda: tune(space={"local.epochs": {"low": 1, "high": 2.5}}), "local.epochs"),
        (lambda: tune(space={"local.epochs": {"low": 1, "high": 3, "step": 0.5}}), "local.epochs.step"),
        (lambda: compare(methods={"A": {}}, target=90), "at most 1"),
        (lambda: compare(methods={"A": {}}, target=0.9, target_accuracy=0.9), "Keep one"),
    ],
)
def test_everything_is_checked_before_anything_starts(start, cause):
    with pytest.raises(fedray.InputError, match=cause):
        start()
    assert not Path("out").exists()


def test_a_study_prunes_extends_and_hands_its_winner_on():
    first = tune({"rounds": 10}, trials=6)
    result = tune({"rounds": 10}, trials=14)
    trials = pd.read_csv("out/trials.csv")
    assert trials["number"].tolist() == list(range(14)) and trials["local.lr"].nunique() == 14
    assert trials[:6]["val_accuracy"].tolist() == pytest.approx(first.trials["val_accuracy"].tolist(), nan_ok=True)
    pruned = [
        trial
        for trial in optuna.load_study(study_name=None, storage="sqlite:///out/study.db").trials
        if trial.state.name == "PRUNED"
    ]
    assert pruned and all(3 <= trial.last_step < 10 for trial in pruned)
    assert not any("test_loss" in path.read_text() for path in Path("out/trials").rglob("*.json*"))
    again = fedray.run("out/best.yaml", quiet=True)
    assert again["val_accuracy"] == result.study.best_value and model_bytes(again) == model_bytes(result.winner)
    runs = compare(output="next", methods={"Tuned": {"from": "out/best.yaml"}}).runs
    assert model_bytes(Path("next", runs["folder"][0])) == model_bytes(
        train({"algorithm.kind": "fedprox", **result.best})
    )


def test_a_study_of_twelve_trials_names_the_one_key_that_matters():
    space = {"algorithm.mu": {"low": 1e-5, "high": 1e-3, "log": True}, "local.lr": SPACE["local.lr"]}
    result = tune({"model": "mlp", "rounds": 10}, space=space, trials=12, objectives=["val_loss"])
    states = result.trials["state"].value_counts()
    answer = answer_of("out/report.html")
    assert "local.lr matters most for validation loss" in answer
    assert f"This rests on 12 trials ({states['COMPLETE']} complete and {states['PRUNED']} pruned)." in answer
    assert f"test loss {result.winner['test_loss']:.3f}" in answer
    assert "Data: digits." in answer and "Budget: 10 rounds. Search: 12 trials" in answer
    headlines = json.loads(Path("out/headlines.json").read_text())
    assert headlines["val_loss"] == result.study.best_value
    assert headlines["test_accuracy"] == result.winner["test_accuracy"]


def test_a_study_that_is_interrupted_again_and_again_is_the_same_search(monkeypatch):
    base = {"model": "mlp", "rounds": 10, "clients_per_round": 3, "runtime.checkpoint_seconds": 0}
    whole = tune(base, trials=13, parallel=1, output="whole")
    calls = itertools.count(1)
    judge = optuna.Trial.should_prune

    def interrupt_some_verdicts(trial):
        if next(calls) % 11 == 0:
            raise KeyboardInterrupt
        return judge(trial)

    monkeypatch.setattr(optuna.Trial, "should_prune", interrupt_some_verdicts)
    resumed = None
    while resumed is None:
        with contextlib.suppress(KeyboardInterrupt):
            resumed = tune(base, trials=13, parallel=1)
    assert next(calls) > 50 and "PRUNED" in set(whole.trials["state"])
    assert Path("out/trials.csv").read_text() == Path("whole/trials.csv").read_text()
    reports = [[trial.intermediate_values for trial in result.study.trials] for result in (whole, resumed)]
    assert reports[0] == reports[1]
    assert model_bytes(resumed.winner) == model_bytes(whole.winner)


def test_a_damaged_or_lost_database_is_named():
    tune({"model": "mlp"}, trials=1)
    Path("out/study.db").write_bytes(b"x" * 5000)
    with pytest.raises(fedray.RunError, match=r"study\.db: file is not a database\. "):
        tune({"model": "mlp"})
    Path("out/study.db").unlink()
    with pytest.raises(fedray.InputError, match=r"has trials that its study\.db has lost"):
        tune({"model": "mlp"})


def test_a_trial_that_runs_out_of_patience_is_complete():
    base = {"model": "mlp", "rounds": 50, "stop.patience": 2}
    result = tune(base, space={"local.lr": {"low": 1e-9, "high": 1e-8}}, trials=2)
    assert result.trials["state"].tolist() == ["COMPLETE", "COMPLETE"]
    assert result.winner["rounds"] == 3
    assert "It ties with trial 1" in answer_of("out/report.html") and "too few trials" in answer_of("out/report.html")


def test_kinds_can_be_searched_seeds_averaged_and_a_diverging_trial_fails_alone():
    space = {
        "algorithm.kind": {"choices": ["fedavg", "fedprox"]},
        "algorithm.mu": {"low": 0, "high": 1},
        "local.lr": {"choices": [0.05, 0.1, 1e12]},
    }
    trials = tune({"model": "mlp"}, space=space, trials=10, seeds=[3, 4], objectives=["val_loss", "bytes_up"]).trials
    assert (trials["algorithm.mu"].isna() == (trials["algorithm.kind"] == "fedavg")).all()
    assert ((trials["state"] == "FAIL") == (trials["local.lr"] == 1e12)).all() and trials["state"].nunique() == 2
    best = trials[trials["pareto"]].iloc[0]
    losses = [fedray.Run(path)["val_loss"] for path in Path("out/trials").glob(f"{best['number']:04}-*")]
    assert len(losses) == 2 and best["val_loss"] == pytest.approx(np.mean(losses))


@pytest.mark.parametrize(
    ("verb", "file", "children"),
    [
        ("compare", {"methods": {"A": {}, "B": {"schedule": "fedasync"}}, "seeds": [0, 1, 2, 3]}, 8),
        ("tune", {"space": {"local.lr": SPACE["local.lr"]}, "trials": 8, "pruning": False}, 9),
    ],
)
def test_killed_half_way_and_run_again_nothing_is_repeated_mixed_or_left_running(verb, file, children):
    base = {"rounds": 20, "runtime": {"actors": 2, "gpus_per_actor": 0, "checkpoint_seconds": 0.2}}
    Path("file.yaml").write_text(yaml_files.dumps({"output": "out", "base": base, **file}))
    with background([*FEDRAY, verb, "file.yaml"]) as process:
        wait_for(
            lambda: (
                len(list(Path("out").glob("*/*/result.json"))) >= 3
                and len(list(Path("out").glob("*/*/history.jsonl"))) >= 5
            )
        )
        kill_tree(process)
    done = {path.with_name("history.jsonl"): None for path in Path("out").glob("*/*/result.json")}
    done = {path: path.read_bytes() for path in done}
    assert len(done) < 8
    cli(verb, "file.yaml")
    assert all(path.read_bytes() == content for path, content in done.items())
    client = MlflowClient(f"sqlite:///{Path('runs/mlflow.db').absolute()}")
    runs = client.search_runs(["1"])
    [parent] = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert len(runs) == children + 1 == len({run.info.run_name for run in runs})
    assert {run.info.status for run in runs} == {"FINISHED"}
    for run in runs:
        if run is not parent:
            history = [
                json.loads(line)
                for line in Path(run.data.tags["fedray.folder"], "history.jsonl").read_text().splitlines()
            ]
            assert [m.value for m in client.get_metric_history(run.info.run_id, "val_loss")] == [
                r["val_loss"] for r in history
            ]
            assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id and len(history) == 20
    assert len(client.search_logged_models(["1"])) == (verb == "tune")
