"""Every task, and every metric of it, keeps these promises."""

import functools
import pickle

import numpy as np
import pytest
import torch
from implementations import implementations

from fedray.tasks.classification import Classification
from fedray.tasks.task import Metric, Task

ROWS = 40


def cases():
    """Give each task with outputs and targets of its own form."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(ROWS, 4)).round(1).astype(np.float32)
    return {
        "single label": (Classification(), logits, rng.integers(4, size=ROWS)),
        "multi-label": (Classification(multi_label=True), logits, rng.integers(2, size=(ROWS, 4))),
    }


every_case = pytest.mark.parametrize(("task", "outputs", "targets"), cases().values(), ids=cases())


def test_every_task_and_metric_has_a_case():
    tasks = [task for task, _, _ in cases().values()]
    assert set(implementations(Task)) == set(map(type, tasks))
    assert set(implementations(Metric)) == {type(metric) for task in tasks for metric in task.metrics.values()}


@every_case
@pytest.mark.parametrize("size", [1, 7, 39])
def test_statistics_of_parts_merge_to_the_result_of_the_whole(task, outputs, targets, size):
    parts = [task.measure(outputs[at : at + size], targets[at : at + size]) for at in range(0, ROWS, size)]
    merged = functools.reduce(task.merge, pickle.loads(pickle.dumps(parts)))
    assert task.results(merged) == pytest.approx(task.results(task.measure(outputs, targets)))


@every_case
def test_an_examples_loss_depends_on_it_alone(task, outputs, targets):
    outputs = torch.tensor(outputs, requires_grad=True)
    losses = task.losses(outputs, torch.tensor(targets))
    [gradient] = torch.autograd.grad(losses[3], outputs)
    assert losses.shape == (ROWS,)
    assert gradient.flatten(1).any(dim=1).nonzero().flatten().tolist() == [3]


@every_case
def test_the_loss_that_is_measured_is_the_loss_that_is_trained_on(task, outputs, targets):
    trained_on = task.losses(torch.tensor(outputs), torch.tensor(targets)).mean().item()
    assert task.results(task.measure(outputs, targets))["loss"] == pytest.approx(trained_on, rel=1e-5)
