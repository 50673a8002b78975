"""Training, evaluation and the server know a task only through this base class.

The server holds a task too, so a task's file imports PyTorch only inside the methods that workers call.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import Field, PrivateAttr, field_validator

from fedray.base import references
from fedray.base.errors import InputError, suggest
from fedray.base.parts import Need, Part
from fedray.base.vectors import finite
from fedray.data.settings import TaskKind
from fedray.data.split import Batch, Split
from fedray.data.store import Roster
from fedray.tasks import own_code
from fedray.tasks.metrics import FunctionMetric, Mean, Metric
from fedray.tasks.own_code import Probe

if TYPE_CHECKING:
    import torch
    from torch import Tensor

BY_CLIENT = "client_"
"""A metric with this before its name pools the clients' own rows, each scored by the model that its client uses."""
WORST_TENTH = "worst_tenth_"
"""The main metric with this before its name is the mean of the worst tenth of the clients' own test scores."""
Statistics = dict[str, Any]
"""This holds each metric's statistic, under the metric's name."""
Column = tuple[str, Any]
"""This is a title, and a value for each row. Titles may repeat, since a class can have any name."""


def with_client_forms[T](by_metric: Mapping[str, T]) -> dict[str, T]:
    """Add each metric again, under the name that it has on the clients' own rows."""
    return {**by_metric, **{BY_CLIENT + name: value for name, value in by_metric.items()}}


@dataclass(frozen=True)
class Labels:
    """A task knows this of the data's labels."""

    classes: tuple[str, ...] = ()
    multi_label: bool = False
    mean: float = 0.0
    std: float = 1.0
    """The mean and the deviation are those of a regression's training labels."""
    axes: int = 2
    """A segmentation's masks have this many."""

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> Labels:
        """Read them from the contents of `model.json`."""
        scale = (about.get("target_mean", 0.0), about.get("target_std", 1.0))
        axes = 3 if len(about.get("image_shape", ())) == 4 else 2
        return cls(tuple(about["classes"]), about["multi_label"], *scale, axes)


@dataclass(frozen=True)
class Pass:
    """A task is lent these to observe a model on some rows."""

    examples: Split
    batch: Callable[[np.ndarray], Batch]
    """This takes some rows of the examples, as the model gets them."""
    model: Callable[[Tensor], Tensor]
    device: torch.device | str = "cpu"
    scanned: Callable[[Tensor, np.ndarray], Tensor] = lambda images, rows: images
    """This gives some rows' images as their clients' simulated scanners show them. `batch` does so by itself."""


@dataclass(frozen=True)
class _Binding:
    labels: Labels = field(default_factory=Labels)
    loss: Callable[..., Tensor] | None = None
    metrics: dict[str, own_code.OwnMetric] = field(default_factory=dict)


class Task(Part):
    """A task says what the loss is, and what is measured. A subclass of your own needs only `losses`."""

    loss: str | None = Field(None, description="The task's own choices, or `module:function(outputs, labels)`.")
    metrics: tuple[str, ...] = Field((), description="Further metrics, each a `module:function(labels, predictions)`.")

    reads: ClassVar[TaskKind | None] = None
    """The labels are read as for this task. None leaves that to the data."""
    loss_names: ClassVar[tuple[str, ...]] = ()
    gives_class_scores: ClassVar[bool] = False
    """Whether the outputs are logits. A model's final sigmoid or softmax is then undone."""
    _binding: _Binding = PrivateAttr(_Binding())

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Give each example's loss. It must not depend on the batch's other examples, which may be another client's."""

    def output_count(self) -> int:
        """A model is built with this many outputs."""
        return 1 if self.reads == "regression" else len(self.labels.classes)

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Turn what was observed of some rows into what users and their metrics are given."""
        return outputs

    def measures(self) -> dict[str, Metric]:
        """Give the metrics by name. The first is the main one, and `loss` must be among them."""
        return {"loss": _MeanLoss(self)}

    def columns(self, predictions: np.ndarray) -> list[Column]:
        """Lay predictions out as a table."""
        if predictions.ndim == 1:
            return [("prediction", predictions)]
        return [(f"output {number}", column) for number, column in enumerate(predictions.T)]

    def weights(self, targets: Tensor) -> Tensor | None:
        """Give each example's weight in a batch's loss, or None if all count alike."""
        return None

    def observe(self, lent: Pass, rows: np.ndarray) -> np.ndarray:
        """Give a few numbers for each row, from which all metrics follow. Nothing else leaves the worker."""
        return lent.model(lent.batch(rows).inputs).cpu().numpy()

    def baseline(self, statistics: Statistics, roster: Roster) -> dict[str, float]:
        """Give what a model that always gives one answer would score on the measured examples."""
        return {}

    def details(self, statistics: Statistics, roster: Roster) -> dict[str, Any]:
        """Give what the test split's statistics add to `details.json`."""
        return {}

    def probe(self) -> Probe | None:
        """Make up predictions on which to try a user's metric."""
        return None

    def bound(self, labels: Labels) -> Self:
        """Give a copy that knows the data's labels, and holds the user's functions, so that they travel with it."""
        task = self.model_copy()
        task._binding = _Binding(labels)
        if "loss" not in task.measures():
            raise InputError(f"task.kind: the measures of {self.kind} must include loss. Add to super().measures().")
        loss = own_code.loss(self.loss) if self.loss and references.is_reference(self.loss) else None
        metrics = own_code.metrics(self.metrics, task.measures().keys(), task.probe()) if self.metrics else {}
        task._binding = _Binding(labels, loss, metrics)
        if taken := [name for name in task.all_metrics() if name.startswith(BY_CLIENT)]:
            raise InputError(f"task.metrics: rename {taken[0]}, since {BY_CLIENT} marks the clients' own scores.")
        return task

    @property
    def labels(self) -> Labels:
        return self._binding.labels

    @property
    def own_metrics(self) -> dict[str, own_code.OwnMetric]:
        return self._binding.metrics

    @property
    def reads_class_counts(self) -> bool:
        """Whether `training_losses` needs each example's client's class counts."""
        return False

    @property
    def has_own_loss(self) -> bool:
        """A user's loss might read a batch's other examples, so it is never given a stack of clients."""
        return not self.is_built_in or self._binding.loss is not None

    def needs(self) -> set[Need]:
        return {Need.UNNOISED} if self.reads_class_counts else set()

    def is_finite(self, observed: np.ndarray) -> bool:
        """Say whether the model's outputs were, given what was observed of them."""
        return finite(observed)

    def training_losses(self, outputs: Tensor, targets: Tensor, class_counts: Tensor | None = None) -> Tensor:
        """Give each example's loss as the settings choose it."""
        if targets.is_floating_point():
            targets = targets.to(outputs.dtype)
        name = str(self.loss) if self._binding.loss else self.kind
        return own_code.losses_by(self._binding.loss or self.losses, outputs, targets, name)

    def all_metrics(self) -> dict[str, Metric]:
        own = {
            name: FunctionMetric(metric.function, self.predictions, metric.lower_is_better)
            for name, metric in self.own_metrics.items()
        }
        measures = self.measures()
        return {**measures, **{name: metric for name, metric in own.items() if name not in measures}}

    def directions(self) -> dict[str, str]:
        """Say for each metric, the main one first, whether `higher` or `lower` is better."""
        return {name: "lower" if metric.lower_is_better else "higher" for name, metric in self.all_metrics().items()}

    @property
    def main_metric(self) -> str:
        return next(iter(self.all_metrics()))

    def measure(self, outputs: np.ndarray, targets: np.ndarray, only: Collection[str] | None = None) -> Statistics:
        metrics = self.all_metrics()
        return {name: metrics[name].measure(outputs, targets) for name in metrics if only is None or name in only}

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        metrics = self.all_metrics()
        return {name: metrics[name].merge(first[name], second[name]) for name in first}

    def results(self, statistics: Statistics) -> dict[str, float | None]:
        metrics = self.all_metrics()
        return {name: metrics[name].result(statistic) for name, statistic in statistics.items()}

    def check_metric(self, key: str, name: str) -> None:
        if name not in with_client_forms(self.all_metrics()):
            raise InputError(f"{key}: {self.kind} has no metric {name}. {suggest(name, self.all_metrics())}")

    @field_validator("loss")
    @classmethod
    def _is_known(cls, loss: str | None) -> str | None:
        if loss is None or loss in cls.loss_names or references.is_reference(loss):
            return loss
        raise ValueError(f"this task has no loss {loss!r}. {suggest(loss, [*cls.loss_names, 'module:function'])}")

    @field_validator("metrics", mode="before")
    @classmethod
    def _are_functions(cls, given: Any) -> Any:
        names = [given] if isinstance(given, str) else given or ()
        for name in names if isinstance(names, list | tuple) else ():
            if not references.is_reference(str(name)):
                raise ValueError(f"{name!r} is not a module:function. The task's own metrics are always measured.")
        return names


@dataclass(frozen=True)
class _MeanLoss(Mean):
    task: Task
    lower_is_better: bool = True

    def measure(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        import torch

        losses = self.task.training_losses(torch.tensor(outputs), torch.tensor(targets))
        return np.array([losses.double().sum().item(), len(losses)])
