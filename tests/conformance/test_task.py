"""Every task, and every metric of it, keeps these promises."""

import functools
import pickle

import numpy as np
import pytest
import torch
from implementations import implementations

from fedray.base import references
from fedray.data.split import Batch
from fedray.tasks.classification import Classification
from fedray.tasks.kinds import Automatic
from fedray.tasks.language import Language
from fedray.tasks.metrics import Metric
from fedray.tasks.regression import Regression
from fedray.tasks.segmentation import Segmentation
from fedray.tasks.task import Labels, Pass, Task

ROWS = 40
FOUR = Labels(tuple("abcd"))


class Huber(Task):
    """A user's task has only a loss."""

    reads = "regression"

    def losses(self, outputs, targets):
        return torch.nn.functional.huber_loss(outputs[:, 0], targets.float(), reduction="none")


def top_score(labels, probabilities):
    return np.take_along_axis(probabilities, labels[:, None], axis=1).mean()


def cases():
    """Give each task with a model's outputs and targets of its own form."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(ROWS, 4)).round(1).astype(np.float32)
    labels = rng.integers(4, size=ROWS)
    numbers = rng.normal(50, 9, ROWS)
    tokens = np.where(np.arange(6) < rng.integers(1, 7, (ROWS, 1)), rng.integers(4, size=(ROWS, 6)), -100)
    own = [references.name_of(top_score)]
    maps = rng.normal(size=(ROWS, 5, 3, 4)).astype(np.float32)
    return {
        "single label": (Classification(metrics=own).bound(FOUR), logits, labels),
        "multi-label": (Classification().bound(Labels(FOUR.classes, True)), logits, rng.integers(2, size=(ROWS, 4))),
        "regression": (Regression().bound(Labels(mean=48, std=10)), logits[:, :1], numbers),
        "language": (Language(metrics=own).bound(Labels()), rng.normal(size=(ROWS, 6, 4)).astype(np.float32), tokens),
        "segmentation": (Segmentation(metrics=own).bound(FOUR), maps, rng.integers(5, size=(ROWS, 3, 4))),
        "own": (Huber().bound(Labels()), logits[:, :1], numbers),
    }


def observed(task, outputs, targets, rows):
    """The model is given each row's number, and answers with that row's outputs."""
    outputs, targets = torch.tensor(outputs), torch.tensor(targets)
    if isinstance(task, Segmentation):
        return np.stack([task.observe_case(outputs[row, None], targets[row].numpy()) for row in rows])
    return task.observe(Pass(None, lambda some: Batch(torch.tensor(some), targets[some]), outputs.__getitem__), rows)


def statistics(task, outputs, targets, rows):
    return task.measure(observed(task, outputs, targets, rows), targets[rows])


every_case = pytest.mark.parametrize(("task", "outputs", "targets"), cases().values(), ids=cases())


def test_every_task_and_metric_has_a_case():
    tasks = [task for task, _, _ in cases().values()]
    assert set(implementations(Task)) - {Automatic} <= set(map(type, tasks))
    assert set(implementations(Metric)) == {type(metric) for task in tasks for metric in task.all_metrics().values()}


@every_case
@pytest.mark.parametrize("size", [1, 7, 39])
def test_statistics_of_parts_merge_to_the_result_of_the_whole(task, outputs, targets, size):
    parts = [statistics(task, outputs, targets, rows) for rows in np.split(np.arange(ROWS), range(size, ROWS, size))]
    merged = functools.reduce(task.merge, pickle.loads(pickle.dumps(parts)))
    assert task.results(merged) == pytest.approx(task.results(statistics(task, outputs, targets, np.arange(ROWS))))


@every_case
def test_an_examples_loss_depends_on_it_alone(task, outputs, targets):
    outputs = torch.tensor(outputs, requires_grad=True)
    losses = task.training_losses(outputs, torch.tensor(targets))
    [gradient] = torch.autograd.grad(losses[3], outputs)
    assert losses.shape == (ROWS,)
    assert gradient.flatten(1).any(dim=1).nonzero().flatten().tolist() == [3]


@every_case
def test_the_loss_that_is_measured_is_the_default_one_that_is_trained_on(task, outputs, targets):
    losses = task.training_losses(torch.tensor(outputs), torch.tensor(targets))
    trained_on = np.average(losses, weights=task.weights(torch.tensor(targets)))
    measured = task.results(statistics(task, outputs, targets, np.arange(ROWS)))["loss"]
    assert measured == pytest.approx(trained_on, rel=1e-5) and task.directions()["loss"] == "lower"


@every_case
def test_predictions_make_a_table_with_a_row_for_each_example(task, outputs, targets):
    columns = task.columns(task.predictions(observed(task, outputs, targets, np.arange(ROWS))))
    assert {len(values) for _, values in columns} == {ROWS}
