"""Losses, metrics and transforms are taken as people write them."""

import functools

import pytest
import torch
from sklearn.metrics import f1_score, mean_squared_log_error
from torch import nn

from fedray import InputError, Task
from fedray.base.references import name_of
from fedray.data.split import Batch
from fedray.tasks.classification import Classification
from fedray.tasks.regression import Regression
from fedray.tasks.task import Labels
from fedray.training.transforms import Transform

TWO = Labels(("ill", "well"))


def transformed(function, images):
    transform = Transform.of(name_of(function), needs_labels=False)
    return transform(Batch(images, torch.zeros(len(images), dtype=torch.long)), 3, torch.device("cpu")).inputs


def test_pytorchs_binary_loss_takes_several_labels():
    loss = nn.BCEWithLogitsLoss(reduction="none")
    task = Classification(loss=name_of(loss)).bound(Labels(("ill", "well"), multi_label=True))
    outputs, targets = torch.tensor([[1.0, -2], [0, 3]]), torch.tensor([[1, 0], [0, 0]])
    torch.testing.assert_close(task.training_losses(outputs, targets), Classification().losses(outputs, targets))


def test_an_own_task_gets_numbers_as_precise_as_its_outputs():
    class Huber(Task):
        def losses(self, outputs, targets):
            return nn.functional.huber_loss(outputs[:, 0], targets, reduction="none")

    outputs = torch.zeros(2, 1, requires_grad=True)
    Huber().training_losses(outputs, torch.tensor([0.5, 3], dtype=torch.float64)).sum().backward()
    assert outputs.grad.tolist() == [[-0.5], [-1]]


def test_a_loss_that_cannot_work_says_why():
    with pytest.raises(InputError, match="an object such as"):
        Classification(loss="torch.nn:CrossEntropyLoss").bound(TWO)
    task = Classification(loss="torch.nn.functional:binary_cross_entropy_with_logits").bound(TWO)
    with pytest.raises(ValueError, match=r"outputs of shape \(3, 2\), and labels of shape \(3,\)"):
        task.training_losses(torch.zeros(3, 2), torch.tensor([0, 1, 1]))


def test_a_subclass_does_not_silently_lose_its_loss():
    class Doubled(Classification):
        def losses(self, outputs, targets):
            return 2 * super().losses(outputs, targets)

    with pytest.raises(InputError, match="would take the place"):
        Doubled(loss="balanced").bound(TWO)


def test_a_metric_is_tried_even_if_it_says_which_way_it_points():
    def score(labels, probabilities):
        return f1_score(labels, probabilities)

    score.lower_is_better = False
    with pytest.raises(InputError, match="argmax"):
        Classification(metrics=[name_of(score)]).bound(TWO)


def test_a_metric_of_positive_labels_is_tried_on_positive_ones():
    task = Regression(metrics=[name_of(mean_squared_log_error)]).bound(Labels(mean=4, std=9))
    assert task.directions()["mean_squared_log_error"] == "lower"


def test_torchvisions_changes_of_colour_keep_the_dark_half():
    from torchvision.transforms import v2

    images = torch.tensor([-1, -0.5, 0, 0.5]).view(1, 1, 2, 2)
    brighter = transformed(v2.Compose([v2.ColorJitter(brightness=(1.2, 1.2))]), images)
    assert brighter.flatten().tolist() == pytest.approx([-1, -0.4, 0.2, 0.8], abs=1e-6)


def test_a_transform_may_have_options_before_its_generator():
    def noisy(rows, scale=1.0, *, generator):
        return rows + scale * torch.rand(rows.shape, generator=generator)

    wanted = 2 * torch.rand(4, 2, generator=torch.Generator().manual_seed(3))
    assert torch.equal(transformed(functools.partial(noisy, scale=2), torch.zeros(4, 2)), wanted)
