"""Each loss is worked by hand, on logits that give the probabilities 1/4 and 3/4."""

import math

import pytest
import torch

from fedray.tasks import losses

LOGITS = torch.tensor([[0, math.log(3)]] * 2)
LABELS = torch.tensor([0, 1])
PLAIN = [math.log(4), math.log(4 / 3)]


def test_the_focal_loss_discounts_easy_examples():
    assert losses.cross_entropy(LOGITS, LABELS).tolist() == pytest.approx(PLAIN)
    assert losses.cross_entropy(LOGITS, LABELS, gamma=2).tolist() == pytest.approx([PLAIN[0] * 9 / 16, PLAIN[1] / 16])
    several = losses.cross_entropy(LOGITS[:1], torch.tensor([[1, 0]]), gamma=2)
    assert several.item() == pytest.approx((math.log(2) / 4 + math.log(4) * 9 / 16) / 2)


def test_a_sure_answer_has_a_finite_focal_gradient():
    logits = torch.tensor([[90.0, 0]], requires_grad=True)
    losses.cross_entropy(logits, LABELS[:1], gamma=0.5).backward()
    assert logits.grad.isfinite().all()


def test_the_balanced_loss_weighs_by_the_clients_own_classes():
    counts = torch.tensor([[1.0, 9], [0, 5]])
    assert losses.balanced(LOGITS, LABELS, counts).tolist() == pytest.approx([5 * PLAIN[0], PLAIN[1]])


def test_the_calibrated_loss_lowers_the_logits_of_rare_classes():
    counts = torch.tensor([[1.0, 16], [0, 16]])
    wanted = [math.log(1 + 3 * math.e), 0]
    assert losses.calibrated(LOGITS, LABELS, counts, tau=2).tolist() == pytest.approx(wanted)
