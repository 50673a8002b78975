import subprocess
import sys

import pytest

from fedray.reports import verdicts
from fedray.reports.wording import conditions

CLASSES = {**dict.fromkeys(verdicts.CLASS_SCORES, "higher"), "loss": "lower"}


def result(last, best=None, constant=0.73):
    """The scores are accuracy, balanced accuracy and AUC."""
    scores = {f"test_{name}": value for name, value in zip(verdicts.CLASS_SCORES, last)}
    scores |= {f"best_test_{name}": value for name, value in zip(verdicts.CLASS_SCORES, best or last)}
    baseline = {} if constant is None else {"constant_test_accuracy": constant}
    return verdicts.Outcome({"rounds": 30, "best_round": 12, **scores, **baseline}, CLASSES, "accuracy")


def test_a_good_run_has_no_warning():
    assert verdicts.warnings(result((0.85, 0.8, 0.9), best=(0.87, 0.83, 0.91))) == []


def test_a_collapsed_model_is_called_both_things():
    assert verdicts.warnings(result((0.42, 0.5, 0.6), best=(0.8, 0.7, 0.8))) == [
        "The last model is far below the best: its test accuracy is 0.420, where round 12 had 0.800. "
        "That round's model is in best.safetensors, and `fedray predict --best` uses it.",
        "The last model is no better than a constant: its test accuracy is 0.420, "
        "and always answering the commonest class gets 0.730.",
    ]


def test_a_drop_that_accuracy_hides_is_noticed():
    [text] = verdicts.warnings(result((0.9, 0.6, 0.9), best=(0.91, 0.85, 0.9)), best_is_saved=False)
    assert "test balanced accuracy is 0.600" in text
    assert "best.safetensors" not in text


def test_one_more_image_than_a_constant_is_hardly_better():
    [text] = verdicts.warnings(result((115 / 156, 0.51, None), constant=114 / 156))
    assert "hardly better than a constant" in text


def test_a_model_that_finds_a_rare_class_is_given_credit_for_it():
    [text] = verdicts.warnings(result((0.9, 0.88, 0.95), constant=0.95))
    assert text.endswith("Its balanced accuracy is 0.880, though, so it does find the rarer classes.")


def test_a_trial_is_judged_on_validation():
    trial = {"val_accuracy": 0.5, "constant_val_accuracy": 0.5, "val_auc": 0.9}
    [text] = verdicts.warnings(verdicts.Outcome(trial, CLASSES, "accuracy"))
    assert "validation accuracy is 0.500" in text
    assert "Its AUC is 0.900" in text


@pytest.mark.parametrize(
    ("found", "classes", "opening"),
    [
        (result((0.85, 0.8, 0.9)), 2, "The model learnt. After 30 rounds, its test accuracy is 0.850 (a constant"),
        (result((0.04, 0.04, 0.8), constant=0.001), 1000, "The model learnt. "),
        (result((0.8, 0.7, 0.8), best=(0.9, 0.9, 0.9)), 2, "The model learnt, and then lost ground."),
        (result((0.42, 0.5, 0.6), best=(0.8, 0.7, 0.8)), 2, "The model learnt, and then collapsed."),
        (result((0.73, 0.5, 0.85)), 2, "The model learnt to rank the classes, but"),
        (result((0.9, 0.88, 0.95), constant=0.95), 2, "The model learnt to tell the classes apart, but"),
        (result((0.73, 0.5, 0.5)), 2, "The model did not learn."),
        (result((0.73, 0.5, 0.5), constant=None), 2, "The model did not learn."),
        (result((0.37, 0.54, 0.56), best=(0.73, 0.5, 0.5), constant=None), 2, "The model did not learn."),
    ],
)
def test_the_opening_says_whether_the_run_learnt(found, classes, opening):
    assert verdicts.learning(found, [], classes, multi_label=False).startswith(opening)


def curve(metric, direction, values, constant=None):
    """Give the outcome and the history of a run that scores alike on validation and test."""
    best = min(values) if direction == "lower" else max(values)
    scores = {f"val_{metric}": values[-1], f"test_{metric}": values[-1], f"best_test_{metric}": best}
    found = {"rounds": len(values), "best_round": values.index(best) + 1, f"constant_test_{metric}": constant, **scores}
    history = [{"round": number, f"val_{metric}": value} for number, value in enumerate(values, 1)]
    return verdicts.Outcome(found, {metric: direction}, metric), history


@pytest.mark.parametrize(
    ("run", "opening"),
    [
        (curve("rmse", "lower", [9, 4], 10), "The model learnt. After 2 rounds, its test RMSE is 4.000 (a constant"),
        (curve("rmse", "lower", [40, 20, 9.9], 10), "The model did not learn."),
        (curve("rmse", "lower", [4, 5], 10), "The model learnt, and then lost ground."),
        (curve("rmse", "lower", [4, 12], 10), "The model learnt, and then collapsed."),
        (curve("perplexity", "lower", [200, 30]), "The model learnt. After 2 rounds, its test perplexity is 30.000."),
        (curve("perplexity", "lower", [200, 30, 300]), "The model learnt, and then collapsed."),
        (curve("perplexity", "lower", [200, 199]), "The model is hardly better than at its first evaluation."),
        (curve("dice", "higher", [0.001, 0.003]), "The model is hardly better than at its first evaluation."),
        (curve("dice", "higher", [0.9, 0.89]), "The model is no better than at its first evaluation."),
        (curve("dice", "higher", [0.2, 0.9, 0.8]), "The model learnt, and then lost ground."),
        (curve("loss", "lower", [-1, -3]), "The model learnt."),
        (curve("loss", "lower", [0.5]), "It takes two evaluations"),
    ],
)
def test_any_metric_is_judged_against_a_constant_or_else_its_first_evaluation(run, opening):
    assert verdicts.learning(*run, classes=1, multi_label=False).startswith(opening)


def test_an_error_that_has_risen_is_warned_of():
    assert verdicts.warnings(curve("rmse", "lower", [4, 12], 10)[0], best_is_saved=False) == [
        "The last model is far worse than the best: its test RMSE is 12.000, where round 1 had 4.000.",
        "The last model is no better than a constant: its test RMSE is 12.000, "
        "and always giving one answer gets 10.000.",
    ]


def test_the_data_sets_and_the_budget_are_named():
    config = {"model.name": "cnn", "clients": 1000, "clients_per_round": 10, "rounds": 50, "stop.sim_seconds": 60.0}
    assert conditions([{**config, "data.name": "/data/chest.csv"}, {**config, "data.name": "bloodmnist"}]) == (
        "Data: chest.csv or bloodmnist. Model: cnn. Clients: 1,000, with 10 in a round. "
        "Budget: 50 rounds or 60 simulated seconds, whichever comes first."
    )


def test_budgets_that_differ_are_given_as_a_range():
    config = {"data.name": "digits", "model.name": "cnn"}
    configs = [{**config, "rounds": 1000}, {**config, "rounds": 5, "stop.patience": 1}, {**config, "rounds": 20}]
    assert conditions(configs).endswith(
        "Budget: 5 to 1,000 rounds or in some runs 1 evaluation with no gain, whichever comes first."
    )


def test_the_terminal_can_have_verdicts_without_matplotlib():
    program = "import sys, fedray.reports.verdicts; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
