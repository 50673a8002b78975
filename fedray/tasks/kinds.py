"""These are the tasks that `task.kind` chooses among."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedray.base.parts import Choice
from fedray.tasks.classification import Classification, Gamma, Tau
from fedray.tasks.language import Language
from fedray.tasks.regression import Regression
from fedray.tasks.segmentation import Segmentation
from fedray.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor

_BUILT_IN = (Classification, Segmentation, Regression, Language)


class Automatic(Task):
    """The task is what the data is. It stands for one of the others until the data has been read."""

    kind: str = "auto"
    gamma: Gamma = None
    tau: Tau = None

    loss_names = tuple(dict.fromkeys(name for task in _BUILT_IN for name in task.loss_names))

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise TypeError("The automatic task is replaced before anything trains.")


TASKS = Choice(Task, (Automatic, *_BUILT_IN))
