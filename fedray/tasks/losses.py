"""Each loss takes a batch's outputs and targets, and gives one number for each example."""

from torch import Tensor
from torch.nn import functional


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none")


def binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """An example's loss is the mean over its classes, each of which is present or absent."""
    return functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").mean(1)
