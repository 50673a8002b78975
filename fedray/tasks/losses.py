"""Each loss takes a batch's outputs and targets, and gives one number for each example.

Where a loss takes `class_counts`, each example has a row there, with its client's training examples of each class.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fedray.base.monai_loading import monai

_ABSENT_COUNT = 1e-8


def cross_entropy(logits: Tensor, labels: Tensor, gamma: float = 0.0) -> Tensor:
    """With a `gamma`, this is the focal loss (Lin et al., 2017). Under several labels it is a mean over classes."""
    if labels.dim() == 1:
        losses = functional.cross_entropy(logits, labels, reduction="none")
    else:
        losses = functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
    if gamma:
        # Below 1, a power of zero has no finite slope.
        losses = losses * (-torch.expm1(-losses)).clamp(min=1e-20) ** gamma
    return losses if labels.dim() == 1 else losses.mean(1)


def balanced(logits: Tensor, labels: Tensor, class_counts: Tensor) -> Tensor:
    """Each class that a client has gets the same total weight, and the weights have a mean of 1."""
    own = class_counts.gather(1, labels[:, None])[:, 0]
    return cross_entropy(logits, labels) * class_counts.sum(1) / ((class_counts > 0).sum(1) * own)


def calibrated(logits: Tensor, labels: Tensor, class_counts: Tensor, tau: float) -> Tensor:
    """FedLC (Zhang et al., 2022) asks for a wider margin on a client's rare classes."""
    return cross_entropy(logits - tau * class_counts.clamp(min=_ABSENT_COUNT) ** -0.25, labels)


def pixel_cross_entropy(logits: Tensor, masks: Tensor, gamma: float = 0.0) -> Tensor:
    """Give the mean over each case's pixels. The logits are cases × classes × sides."""
    return cross_entropy(logits.movedim(1, -1).flatten(0, -2), masks.flatten(), gamma).view(len(masks), -1).mean(1)


def dice_ce(logits: Tensor, masks: Tensor) -> Tensor:
    """This is MONAI's `DiceCELoss` over the foreground classes, taken for each case by itself."""
    dice = monai().losses.DiceLoss(include_background=False, to_onehot_y=True, softmax=True, reduction="none")
    return dice(logits, masks[:, None]).flatten(1).mean(1) + pixel_cross_entropy(logits, masks)


def next_token(logits: Tensor, tokens: Tensor) -> Tensor:
    """Give the loss of each position, as texts × positions. It is 0 where there is no token to predict."""
    return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none").view_as(tokens)
