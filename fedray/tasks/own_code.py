"""Users' own losses and metrics are plain functions, which are checked here."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedray.base import references
from fedray.base.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


class Probe(NamedTuple):
    """These are made-up targets, with good predictions of them and with poor ones."""

    targets: np.ndarray
    good: np.ndarray
    poor: np.ndarray

    @classmethod
    def of_classes(cls, shape: tuple[int, ...], classes: int, class_axis: int = -1) -> Probe:
        """The predictions are probabilities. The good ones are not perfect, which some metrics could not take."""
        from scipy.special import softmax

        rng = np.random.default_rng(0)
        targets = rng.permuted(np.arange(np.prod(shape)) % classes).reshape(shape)
        noise = rng.normal(size=(*shape, classes))
        lead = (2 + np.log(classes)) * (targets[..., None] == np.arange(classes))
        return cls(targets, *(np.moveaxis(softmax(logits, -1), -1, class_axis) for logits in (noise + lead, noise)))


class OwnMetric(NamedTuple):
    function: Callable[[np.ndarray, np.ndarray], float]
    lower_is_better: bool


def loss(reference: str) -> Callable[..., Tensor]:
    function = references.resolve(reference)
    if not callable(function) or isinstance(function, type):
        raise InputError(
            f"task.loss: {reference} must be a function, or an object such as CrossEntropyLoss(reduction='none')."
        )
    return function


def losses_by(function: Callable[..., Tensor], outputs: Tensor, targets: Tensor, name: str) -> Tensor:
    """Call a loss, and give one for each example. An error in it also says what it was given."""
    try:
        losses = function(outputs, targets)
    except Exception as error:
        error.add_note(
            f"task.loss: {name} was given outputs of shape {tuple(outputs.shape)}, and labels of shape "
            f"{tuple(targets.shape)} as {targets.dtype}."
        )
        raise
    return by_example(losses, targets, name)


def metric_name(reference: str) -> str:
    return re.sub(r"#\d+$", "", reference.rpartition(":")[2].rpartition(".")[2])


def metrics(named: Sequence[str], taken: Collection[str], probe: Probe | None) -> dict[str, OwnMetric]:
    """Resolve users' metrics, each under its function's name."""
    found: dict[str, OwnMetric] = {}
    for reference in named:
        name = metric_name(reference)
        if not name.isidentifier() or name in found or name in taken:
            raise InputError(f"task.metrics: {reference} needs a name of its own, under which it is recorded.")
        function = references.resolve(reference)
        found[name] = OwnMetric(function, _is_lower_better(function, name, probe))
    return found


def _is_lower_better(function: Any, name: str, probe: Probe | None) -> bool:
    """Go by the function's own attribute, or else by whether good predictions score lower than poor ones."""
    tried = None if probe is None else _tried(function, name, probe)
    if hasattr(function, "lower_is_better"):
        return bool(function.lower_is_better)
    advice = f"Set {name}.lower_is_better to True or False below its definition."
    if tried is None:
        raise InputError(f"task.metrics: a task of your own must be told which way {name} points. {advice}")
    good, poor = tried
    if not (good < poor or good > poor):
        raise InputError(f"task.metrics: {name} gives {good} for good predictions, and {poor} for poor ones. {advice}")
    return good < poor


def _tried(function: Any, name: str, probe: Probe) -> list[float]:
    """Give a metric of the good and the poor predictions. In a run, one that always failed would only stay empty."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return [float(function(probe.targets, given)) for given in (probe.good, probe.poor)]
    except Exception as error:
        advice = " For classes, take predictions.argmax(1); for the second class's probability, predictions[:, 1]."
        raise InputError(
            f"task.metrics: {name} must give one number for NumPy labels of shape {probe.targets.shape} and "
            f"predictions of shape {probe.good.shape}, but it raised {type(error).__name__}: {str(error).rstrip('.')}."
            + (advice if probe.good.ndim > probe.targets.ndim else "")
        ) from error


def by_example(losses: Any, targets: Tensor, name: str) -> Tensor:
    """Take a loss for each example, or for each of its targets, which are then averaged. Those below 0 are padding."""
    shape = getattr(losses, "shape", None)
    if shape in ((len(targets),), (len(targets), 1)) and (targets.dim() == 1 or shape != targets.shape):
        return losses.flatten()
    if shape == targets.shape:
        counted = (targets >= 0).flatten(1)
        return (losses.flatten(1) * counted).sum(1) / counted.sum(1).clamp(min=1)
    found = type(losses).__name__ if shape is None else f"shape {tuple(shape)}"
    raise InputError(
        f"task.loss: {name} must give a tensor with a loss for each of the {len(targets)} examples, but it gave "
        f"{found}. PyTorch's losses do that with reduction='none'."
    )
