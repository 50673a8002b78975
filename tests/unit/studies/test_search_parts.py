import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState, create_trial

from fedray import InputError
from fedray.reports.criteria import Criterion
from fedray.settings import loading
from fedray.studies import sampling
from fedray.studies.comparison_file import ComparisonFile
from fedray.studies.comparison_results import costs_to_target
from fedray.studies.headlines import write_headlines
from fedray.studies.pruning import Watcher, median_pruner
from fedray.studies.space import StudyFile

SPACE = {"local.lr": {"low": 0.001, "high": 1, "log": True}, "local.momentum": {"low": 0, "high": 0.9}}


def study_file(**keys):
    return StudyFile.load({"output": "out", "space": SPACE, **keys}, None)


@pytest.mark.parametrize("key", ["local.epochs", "clients", "rounds", "lora.rank"])
@pytest.mark.parametrize("step", [0.5, 1.5])
def test_a_fractional_step_on_a_whole_key_is_refused_by_name(key, step):
    with pytest.raises(InputError, match=f"space.{key}.step: {key} takes whole numbers"):
        list(study_file(space={key: {"low": 1, "high": 4, "step": step}}).corners())


def test_a_whole_key_may_be_written_with_a_point_and_another_may_step_by_halves():
    space = {"rounds": {"low": 2.0, "high": 8.0, "step": 2.0}, "local.lr": {"low": 1, "high": 2, "step": 0.5}}
    study = optuna.create_study()
    drawn = [sampling.draw(study.ask(), study_file(space=space)) for _ in range(20)]
    assert {repr(trial["rounds"]) for trial in drawn} == {"2", "4", "6", "8"}
    assert {trial["local.lr"] for trial in drawn} == {1, 1.5, 2}


def test_a_kill_between_two_keys_changes_no_draw():
    def search(killed):
        file = study_file()
        study = optuna.create_study()
        for _ in range(13):
            trial = study.ask()
            if killed:
                sampling.draw(trial, study_file(space={"local.lr": SPACE["local.lr"]}))
                trial = optuna.Trial(study, trial._trial_id)
            study.tell(trial, sum(sampling.draw(trial, file).values()))
        return [trial.params for trial in study.trials]

    whole = search(killed=False)
    assert search(killed=True) == whole
    assert len({value for params in whole for value in params.values()}) == 26


def test_with_sixteen_at_once_only_ten_trials_are_drawn_without_results():
    study = optuna.create_study()
    lock = threading.Condition()
    admission = sampling.Admission(study, lock)
    first_wave = threading.Barrier(10, timeout=20)

    def run_trial(_):
        with admission.turn():
            with lock:
                results = len(study.get_trials(states=[TrialState.COMPLETE]))
                trial = study.ask()
            if trial.number < 10:
                first_wave.wait()
            with lock:
                study.tell(trial, 0)
        return results

    with ThreadPoolExecutor(16) as threads:
        assert sum(results < 10 for results in threads.map(run_trial, range(30))) == 10


def test_the_default_parallelism_leaves_room_to_learn():
    assert [study_file(trials=trials).trials_at_once for trials in (8, 12, 30, 200)] == [8, 2, 5, 16]
    assert study_file(parallel=16).trials_at_once == 16


def test_a_trial_is_pruned_at_the_same_round_whenever_it_is_killed():
    settings = loading.load({"rounds": 20})
    history = [{"round": number, "val_accuracy": 0.3} for number in range(1, 21)]
    for heard in range(8):
        study = optuna.create_study(direction="maximize", pruner=median_pruner())
        study.add_trials([create_trial(value=0.5, intermediate_values=dict.fromkeys(range(1, 11), 0.5))] * 5)
        trial = study.ask()
        for record in history[:heard]:
            Watcher(trial, "val_accuracy", settings, threading.Condition())(record)
        watcher = Watcher(optuna.Trial(study, trial._trial_id), "val_accuracy", settings, threading.Condition())
        assert next(filter(watcher, history))["round"] == 6
        assert study.trials[-1].intermediate_values == {1: 0.3, 2: 0.3, 3: 0.3}


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({"metric": "best_test_auc"}, "val_auc"),
        ({"metric": "val_latest_gain"}, "val_latest_gain"),
        ({"metric": "val_loss", "target": 2}, "val_loss"),
        ({"metric": "test_auc", "target_accuracy": 0.7}, "val_accuracy"),
    ],
)
def test_the_target_is_on_the_metrics_own_curve(keys, wanted):
    assert ComparisonFile.load({"methods": {"A": {}}, **keys}, None).target_metric == wanted


def test_a_loss_meets_its_target_from_above_and_an_auc_from_below():
    history = [
        {"round": number, "sim_seconds": 2.0 * number, "bytes_up": number, "bytes_down": 10 * number, **scores}
        for number, scores in enumerate([{}, {"val_loss": 0.9, "val_auc": 0.8}, {"val_loss": 0.4, "val_auc": None}], 1)
    ]
    assert costs_to_target(history, "val_loss", Criterion(lower_is_better=True), 0.5) == [3, 6.0, 33]
    assert costs_to_target(history, "val_auc", Criterion(lower_is_better=False), 0.5) == [2, 4.0, 22]
    assert costs_to_target(history, "val_auc", Criterion(lower_is_better=False), 0.9) is None


def test_a_grids_references_are_anchored_and_its_folders_do_not_depend_on_where_the_project_is():
    def planned(project):
        Path(project).mkdir()
        Path(project, "mine.py").touch()
        grid = "{task.metrics: [[mine.py:score]], task.loss: [mine.py:loss], local: [{transform: mine.py:noise}]}"
        Path(project, "plan.yaml").write_text(f"methods: {{A: null}}\ngrid: {grid}")
        [run] = ComparisonFile.load(f"{project}/plan.yaml", None).planned_runs()
        return run

    here, there = planned("here"), planned("there")
    named = [*here.settings.task.metrics, here.settings.task.loss, here.settings.local.transform]
    assert {Path(reference).parent for reference in named} == {Path("here").resolve()}
    assert (here.path, here.name) == (there.path, there.name)


def test_headlines_have_names_that_mlflow_takes():
    names = ["auc.Top-Q (1%)", "auc.Top-Q [1%]", "auc.../빠른", "auc." + "x" * 300]
    write_headlines(Path(), [*zip(names, range(4)), ("failed", float("nan")), ("undefined", None)])
    headlines = json.loads(Path("headlines.json").read_text())
    assert headlines == {"auc.Top-Q_1": 0, "auc.Top-Q_1_2": 1, "auc..._빠른": 2, "auc." + "x" * 236: 3}
