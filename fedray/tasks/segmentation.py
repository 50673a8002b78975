"""Each pixel of an image or a volume has a class. Every case is scored whole, at its own size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, model_validator

from fedray.base.monai_loading import monai
from fedray.base.parts import BadKey
from fedray.data.case_data import CaseSplit
from fedray.data.store import Roster
from fedray.tasks.classification import Gamma
from fedray.tasks.metrics import NOT_NEGATIVE, SHARE, ColumnMean, Metric, mean_of_known, value_of
from fedray.tasks.own_code import Probe
from fedray.tasks.task import Column, Pass, Statistics, Task

if TYPE_CHECKING:
    import torch
    from torch import Tensor

LOSS, IOU, DICE, _FIRST_CLASS = range(4)
"""Each case is observed as these columns, then as each class's Dice, and then as each of the user's metrics."""
_OVERLAP = 0.25
_PROBED_SIDE = 16


def whole_logits(
    model: Callable[[Tensor], Tensor],
    image: Tensor,
    patch: tuple[int, ...],
    own_size: tuple[int, ...],
    device: torch.device | str = "cpu",
) -> Tensor:
    """Give a case's logits, as 1 × outputs × its own size. Only one window at a time is on the model's device."""
    from torch.nn import functional

    if image.shape[1:] == patch:
        logits = model(image[None].to(device)).cpu()
    else:
        in_windows = monai().inferers.sliding_window_inference
        logits = in_windows(image[None], patch, 1, model, _OVERLAP, "gaussian", sw_device=device)
    if logits.shape[2:] == own_size:
        return logits
    return functional.interpolate(logits, own_size, mode="bilinear")


def classes_of(logits: Tensor) -> np.ndarray:
    """Give one case's predicted class numbers."""
    return logits[0].max(dim=0).indices.byte().numpy()


def overlaps(predicted: np.ndarray, true: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Give each foreground class's Dice and IoU, which are NaN for a class that is in neither mask."""
    shared, *sizes = (
        np.bincount(numbers[numbers > 0], minlength=classes + 1)[1:]
        for numbers in (true[true == predicted], true, predicted)
    )
    total = sum(sizes)
    with np.errstate(invalid="ignore"):
        return 2 * shared / total, shared / (total - shared)


@dataclass(frozen=True)
class Dice(Metric):
    """The statistic has a sum and a count for the cases' Dice, and then for each class's."""

    classes: int
    bounds = SHARE

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        columns = range(DICE, _FIRST_CLASS + self.classes)
        return np.array([ColumnMean(column).measure(outputs, targets) for column in columns])

    def result(self, statistic: np.ndarray) -> float | None:
        return ColumnMean(DICE).result(statistic[0])


class Segmentation(Task):
    """Predict each pixel's class. A metric is each case's mean over foreground classes, and then the mean of cases."""

    kind: str = "segmentation"
    loss: str = Field("dice_ce", description="Or `cross_entropy`, `focal`, or `module:function(outputs, labels)`.")
    gamma: Gamma = None

    reads = "segmentation"
    loss_names = ("dice_ce", "cross_entropy", "focal")
    gives_class_scores = True

    @model_validator(mode="after")
    def _gamma_applies(self) -> Self:
        if self.gamma is not None and self.loss != "focal":
            raise BadKey("gamma", "only the loss focal reads this key. Remove it, or choose that loss.")
        return self

    def output_count(self) -> int:
        return 1 + len(self.labels.classes)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        from fedray.tasks.losses import dice_ce, pixel_cross_entropy

        if self.loss == "dice_ce":
            return dice_ce(outputs, targets)
        return pixel_cross_entropy(outputs, targets, gamma=(self.gamma or 2) if self.loss == "focal" else 0)

    def observe(self, lent: Pass, rows: np.ndarray) -> np.ndarray:
        cases = lent.examples
        assert isinstance(cases, CaseSplit)
        observed = []
        for row in rows:
            image, mask = cases.whole(row)
            [image] = lent.scanned(image[None], np.array([row]))
            logits = whole_logits(lent.model, image, cases.preparation.patch, mask.shape, lent.device)
            observed.append(self.observe_case(logits, mask))
        return np.stack(observed)

    def observe_case(self, logits: Tensor, mask: np.ndarray) -> np.ndarray:
        """A class that is in neither mask is left out, and a case that rightly has no foreground at all scores 1.

        The loss is `dice_ce`, whatever is trained on, so that runs can be compared.
        """
        import torch

        from fedray.tasks.losses import dice_ce

        labels = mask[None].astype(np.int64)
        dice, iou = overlaps(classes_of(logits), mask, len(self.labels.classes))
        means = [1.0 if mean is None else mean for mean in map(mean_of_known, (iou, dice))]
        loss = dice_ce(logits, torch.from_numpy(labels)).item()
        own = [value_of(function, labels, logits.softmax(1).numpy()) for function, _ in self.own_metrics.values()]
        return np.array([loss, *means, *dice, *(value if np.isfinite(value) else np.nan for value in own)])

    def is_finite(self, observed: np.ndarray) -> bool:
        return super().is_finite(observed[:, LOSS])

    def measures(self) -> dict[str, Metric]:
        classes = len(self.labels.classes)
        own = {
            name: ColumnMean(column, metric.lower_is_better)
            for column, (name, metric) in enumerate(self.own_metrics.items(), _FIRST_CLASS + classes)
        }
        loss = ColumnMean(LOSS, lower_is_better=True, bounds=NOT_NEGATIVE)
        return {"dice": Dice(classes), "iou": ColumnMean(IOU, bounds=SHARE), "loss": loss, **own}

    def columns(self, predictions: np.ndarray) -> list[Column]:
        classes = self.labels.classes
        titles = {DICE: "dice", IOU: "iou", LOSS: "loss"}
        if len(classes) > 1:
            titles |= {column: f"dice {name}" for column, name in enumerate(classes, _FIRST_CLASS)}
        titles |= dict(enumerate(self.own_metrics, _FIRST_CLASS + len(classes)))
        return [(title, predictions[:, column]) for column, title in titles.items()]

    def details(self, statistics: Statistics, roster: Roster) -> dict[str, Any]:
        by_class = map(ColumnMean(DICE).result, statistics["dice"][1:])
        return {"test_dice": dict(zip(roster.classes, by_class))}

    def probe(self) -> Probe:
        return Probe.of_classes((1, *(_PROBED_SIDE,) * self.labels.axes), self.output_count(), class_axis=1)
