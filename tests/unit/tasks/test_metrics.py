import numpy as np
import pytest
from sklearn import metrics as reference
from sklearn.metrics import balanced_accuracy_score, log_loss

from fedray.tasks import class_metrics as metrics
from fedray.tasks.classification import Classification
from fedray.tasks.metrics import worst_tenth
from fedray.tasks.regression import Regression
from fedray.tasks.task import Labels


def measure(logits, labels):
    task = Classification()
    return task.results(task.measure(logits, labels))


def test_metrics_with_ties_and_an_absent_class():
    logits = np.random.default_rng(0).integers(3, size=(200, 4)).astype(np.float32)
    labels = np.arange(200) % 3
    found = measure(logits, labels)
    with pytest.warns(UserWarning):
        assert found["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, logits.argmax(axis=1)))
    assert found["loss"] == pytest.approx(log_loss(labels, metrics.probabilities(logits, False), labels=range(4)))
    assert measure(np.array([[0, 0], [0, 0], [0, 1.0]]), np.array([0, 1, 1]))["auc"] == 0.75
    assert measure(logits, labels * 0)["auc"] is None


def test_the_worst_tenth_leaves_out_clients_with_no_score():
    assert worst_tenth([*range(20), None]) == 0.5 and worst_tenth(range(20), lower_is_better=True) == 18.5
    assert worst_tenth([None]) is None


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("classes", "multi_label"), [(2, False), (5, False), (2, True), (5, True)])
def test_f1_and_auprc_are_scikit_learns(classes, multi_label, seed):
    rng = np.random.default_rng(seed)
    logits = rng.integers(-3, 4, (90, classes)).astype(np.float32)
    labels = rng.integers(2, size=logits.shape) if multi_label else rng.integers(classes, size=90)
    chances = metrics.probabilities(logits, multi_label)
    predicted = logits > 0 if multi_label else logits.argmax(axis=1)
    is_binary = classes == 2 and not multi_label
    found = measure(logits, labels)
    assert found["f1"] == pytest.approx(
        reference.f1_score(labels, predicted, average="binary" if is_binary else "macro")
    )
    wanted = reference.average_precision_score(labels, chances[:, 1] if is_binary else chances)
    assert found["auprc"] == pytest.approx(wanted, abs=2e-3)  # Rounding splits a few ties in the probabilities.


def test_f1_and_auprc_by_hand():
    logits = np.array([[0, 3], [0, 2], [0, 2], [0, -1.0]])
    found = measure(logits, np.array([1, 0, 1, 1]))
    assert (found["f1"], found["auprc"]) == pytest.approx((4 / 6, (1 + 2 / 3 + 3 / 4) / 3))


def test_a_regression_is_scored_in_its_labels_own_units():
    task = Regression().bound(Labels(mean=10, std=2))
    targets = np.array([8.0, 12, 16])
    statistics = task.measure(np.array([[-1], [0], [1]], np.float32), targets)
    wanted = {"rmse": (20 / 3) ** 0.5, "mae": 2, "r2": 1 - 20 / 32, "loss": 5 / 3}
    assert task.results(statistics) == pytest.approx(wanted)
    assert task.baseline(statistics, None) == pytest.approx({"rmse": (44 / 3) ** 0.5})
    assert task.results(task.measure(np.zeros((2, 1)), np.array([3.0, 3])))["r2"] is None
