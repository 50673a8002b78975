import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, log_loss

from fedray.data.class_counts import ClassCounts
from fedray.tasks import class_metrics as metrics
from fedray.tasks.classification import Classification, worst_tenth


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


def test_a_clients_accuracy_follows_its_class_mix():
    counts = ClassCounts.from_json([[3, 1, 9], [0, 2, 0]], 3)
    assert counts.client_means(np.array([1, 0.5, np.nan])).tolist() == [0.875, 0.5]
    assert worst_tenth(np.arange(20.0)) == 0.5
