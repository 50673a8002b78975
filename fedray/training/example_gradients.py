"""The sum of a batch's clipped gradients, in one pass, for models whose parameters lie in the usual layers.

The model runs under `vmap`, which keeps the examples apart whatever its code does. A layer's input and the gradient of
its output then give each example's norm, mostly without that example's gradient ever being built (Bu et al., 2023).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedray.training.departures import each_axis


class NeedsLoop(Exception):
    """This batch must be taken one example at a time."""


class _Gradients(ABC):
    """These are the examples' gradients of one parameter."""

    @abstractmethod
    def squared_norms(self) -> Tensor: ...

    @abstractmethod
    def add_to(self, total: Tensor, factors: Tensor) -> None:
        """Add their sum, with a factor for each example."""


class _Whole(_Gradients):
    def __init__(self, gradients: Tensor) -> None:
        self.gradients = gradients.flatten(1)

    def squared_norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.gradients, dim=1).square()

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.view(-1).addmv_(self.gradients.T, factors)


class _Factored(_Gradients):
    """An example's gradient is `outputsᵀ inputs`, of which each is places × features."""

    def __init__(self, outputs: Tensor, inputs: Tensor) -> None:
        self.outputs = outputs
        self.inputs = inputs

    def squared_norms(self) -> Tensor:
        return ((self.outputs @ self.outputs.mT) * (self.inputs @ self.inputs.mT)).sum((1, 2)).clamp_(min=0)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        weighted = (self.outputs * factors[:, None, None]).flatten(0, 1)
        total.view(len(total), -1).addmm_(weighted.T, self.inputs.flatten(0, 1))


def _product(outputs: Tensor, inputs: Tensor) -> _Gradients:
    """Keep the factors where their norms take fewer operations than their product does."""
    _, places, width = outputs.shape
    if places * (width + inputs.shape[2]) < width * inputs.shape[2] or places == 1:
        return _Factored(outputs, inputs)
    return _Whole(outputs.mT @ inputs)


# Each of these gives the gradients of a layer's weight and of its bias. The examples are on the first axis.
_Pair = tuple[Callable[[], _Gradients], Callable[[], _Gradients]]


def _linear(x: Tensor, g: Tensor, given: dict[str, Any]) -> _Pair:
    x, g = (tensor.reshape(len(tensor), -1, tensor.shape[-1]) for tensor in (x, g))
    return lambda: _product(g, x), lambda: _Whole(g.sum(1))


def _convolution(x: Tensor, g: Tensor, given: dict[str, Any]) -> _Pair:
    weight = given["weight"]
    if x.dim() != weight.dim() + 1 or x.shape[1] != 1 or isinstance(given.get("padding"), str):
        raise NeedsLoop
    x, g = x[:, 0], g[:, 0]
    stride, padding, dilation = (each_axis(given.get(key, usual), x) for key, usual in _CONVOLUTION_DEFAULTS)
    groups = given.get("groups", 1)

    def of_weight() -> _Gradients:
        padded = functional.pad(x, [side for margin in reversed(padding) for side in (margin, margin)])
        steps = padded.stride()
        taps = [step * gap for step, gap in zip(steps[2:], dilation)]
        places = [step * hop for step, hop in zip(steps[2:], stride)]
        patches = padded.as_strided((*x.shape[:2], *weight.shape[2:], *g.shape[2:]), (*steps[:2], *taps, *places))
        inputs = patches.reshape(len(x) * groups, weight[0].numel(), -1).mT
        outputs = g.reshape(len(x) * groups, len(weight) // groups, -1).mT
        return _product(outputs, inputs) if groups == 1 else _Whole((outputs.mT @ inputs).view(len(x), -1))

    return of_weight, lambda: _Whole(g.flatten(2).sum(2))


def _group_norm(x: Tensor, g: Tensor, given: dict[str, Any]) -> _Pair:
    def by_channel(values: Tensor) -> _Gradients:
        return _Whole(values.reshape(*g.shape[:3], -1).sum((1, 3)))

    def of_weight() -> _Gradients:
        normalised = functional.group_norm(x.flatten(0, 1), given["num_groups"], eps=given.get("eps", 1e-5))
        return by_channel(normalised.mul_(g.flatten(0, 1)))

    return of_weight, lambda: by_channel(g)


def _layer_norm(x: Tensor, g: Tensor, given: dict[str, Any]) -> _Pair:
    shape = given["normalized_shape"]

    def by_entry(values: Tensor) -> _Gradients:
        return _Whole(values.reshape(len(g), -1, *shape).sum(1))

    return lambda: by_entry(functional.layer_norm(x, shape, eps=given.get("eps", 1e-5)) * g), lambda: by_entry(g)


_CONVOLUTION_DEFAULTS = (("stride", 1), ("padding", 0), ("dilation", 1))
_CONVOLUTION = (_convolution, ("input", "weight", "bias", "stride", "padding", "dilation", "groups"))
_LAYERS: dict[Callable, tuple[Callable[[Tensor, Tensor, dict[str, Any]], _Pair], tuple[str, ...]]] = {
    functional.linear: (_linear, ("input", "weight", "bias")),
    functional.conv1d: _CONVOLUTION,
    functional.conv2d: _CONVOLUTION,
    functional.conv3d: _CONVOLUTION,
    functional.group_norm: (_group_norm, ("input", "num_groups", "weight", "bias", "eps")),
    functional.layer_norm: (_layer_norm, ("input", "normalized_shape", "weight", "bias", "eps")),
}


class _Recorder(TorchFunctionMode):
    """This notes each layer's call, and refuses any other use of a trained parameter, and any second one."""

    def __init__(self, trained: set[int]) -> None:
        super().__init__()
        self.trained = trained
        self.used: set[int] = set()
        self.calls: list[tuple[Callable, dict[str, Any]]] = []
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        read = [id(value) for value in tree_leaves((args, kwargs)) if id(value) in self.trained]
        if not read or not any(isinstance(value, Tensor) for value in tree_leaves(result)):
            return result
        if func not in _LAYERS or not self.used.isdisjoint(read):
            raise NeedsLoop
        gradients_of, names = _LAYERS[func]
        given = dict(zip(names, args)) | (kwargs or {})
        if id(given["input"]) in self.trained or len(set(read)) < len(read):
            raise NeedsLoop
        self.used.update(read)
        self.inputs.append(given.pop("input"))
        self.outputs.append(result)
        self.calls.append((gradients_of, given))
        return result.clone()  # The model may change it in place.


def add_clipped_sum(
    model: Callable[[Tensor], Tensor],
    inputs: Tensor,
    losses_of: Callable[[Tensor], Tensor],
    totals: dict[Tensor, Tensor],
    clip: float,
    factor: float,
) -> None:
    """Add `factor` times the sum of the clipped gradients to each parameter's total. `NeedsLoop` leaves them alone."""
    recorder = _Recorder(set(map(id, totals)))

    def on_one_example(example: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        with recorder:
            return model(example[None])[0], recorder.inputs, recorder.outputs

    try:
        logits, layer_inputs, layer_outputs = torch.vmap(on_one_example, randomness="different")(inputs)
        output_gradients = torch.autograd.grad(losses_of(logits).sum(), layer_outputs)
    except (RuntimeError, ValueError) as error:  # vmap cannot follow this model, or a layer's output is not used.
        raise NeedsLoop from error
    with torch.no_grad():
        gradients = {}
        for (gradients_of, given), x, g in zip(recorder.calls, layer_inputs, output_gradients):
            for name, make in zip(("weight", "bias"), gradients_of(x.float(), g.float(), given)):
                if id(given.get(name)) in recorder.trained:
                    gradients[given[name]] = make()
        norms = torch.stack([own.squared_norms() for own in gradients.values()]).sum(0).sqrt()
        if not norms.isfinite().all():
            raise NeedsLoop
        factors = clip_factors(norms, clip) * factor
        for parameter, own in gradients.items():
            own.add_to(totals[parameter], factors)


def clip_factors(norms: Tensor, clip: float) -> Tensor:
    return (clip / (norms + 1e-6)).clamp(max=1)
