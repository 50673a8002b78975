"""Before the first round, a few passes on noise show whether a model suits the data, and what it is like."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedray.base.determinism import seeded
from fedray.base.errors import InputError
from fedray.base.layout import Layout
from fedray.base.randomness import stream
from fedray.models import building, lora, outputs
from fedray.models.anatomy import adapters_of, anatomy_of
from fedray.models.building import Preprocessing
from fedray.models.recipe import Recipe
from fedray.models.settings import OutputKind
from fedray.models.tensors import kept_layout, named_tensors, natural_layout
from fedray.training.departures import Departures, each_axis
from fedray.training.facts import ModelFacts
from fedray.training.network import Mode, Network

_USUAL_SIDES = (28, 32, 64, 96, 128, 224, 299)
_MOST_UNSEEN = 0.1
"""A model's first layer may leave this share of an image's side unread."""


@dataclass(frozen=True)
class BuiltModel:
    module: nn.Module
    preprocessing: Preprocessing
    recipe: Recipe
    device: torch.device
    first_values: dict[str, Tensor]
    """These are copies of the module's tensors as they were built. Constants are dropped once they are known."""

    @classmethod
    def of(cls, recipe: Recipe, device: torch.device) -> "BuiltModel":
        module, preprocessing = building.build(recipe)
        if recipe.lora:
            module = lora.adapt(module, recipe)
        module.to(device)
        first_values = {name: tensor.detach().clone() for name, tensor in named_tensors(module).items()}
        return cls(module, preprocessing, recipe, device, first_values)

    def network(self, facts: ModelFacts, mixed: bool = False) -> Network:
        for name in facts.layout.constants:
            self.first_values.pop(name, None)
        return Network(self.module, self.first_values, facts, self.recipe, mixed)

    def noise(self, samples: int, side: int | None = None) -> Tensor:
        """Make a batch of the shape that the model gets, or of the shape that it would get at another side."""
        if self.recipe.inputs == "text":
            length, vocabulary = self.recipe.shape
            return torch.randint(1, vocabulary, (samples, length)).to(self.device)
        channels, *size = self.preprocessing.about(self.recipe.shape)["input_shape"]
        return torch.randn(samples, channels, *(size if side is None else [side] * len(size))).to(self.device)


def inspect(model: BuiltModel, stored: Layout | None = None, stored_outputs: OutputKind | None = None) -> ModelFacts:
    """Find all but the form of acceleration. A run that is resumed keeps its stored layout and kind of outputs."""
    module = model.module
    frozen_base = model.recipe.lora is not None
    # Until it is known which frozen parameters move, each that still has a copy is taken to.
    layout = natural_layout(module, frozen_base, moving=model.first_values)
    is_text = model.recipe.inputs == "text"
    about = {} if is_text else model.preprocessing.about(model.recipe.shape)
    facts = ModelFacts(layout, 1, "logits", (), model.device.type, about)
    network = model.network(facts)
    with seeded(stream(0, "probe"), model.device), _leaving_no_trace(network):
        samples = 3 if is_text or math.prod(about["input_shape"]) > 3 * 64**2 else 8
        inputs = model.noise(samples)
        watch = _Watch(inputs.shape[2:])
        # A frozen copy that follows the trainable parameters only moves once they have.
        has_frozen = not all(parameter.requires_grad for parameter in module.parameters())
        trained = network.shaken_weights(stream(0, "probe weights")) if has_frozen else None
        with _naming_the_size(model, network):
            with network.in_mode(Mode.PREDICT), watch, torch.no_grad():
                _check_shape(outputs.called(module, inputs.clone()), inputs, model.recipe)
                last_uses = dict(watch.used)
                if model.recipe.task == "language":
                    _check_causal(module, inputs)
            with network.in_mode(Mode.TRAIN, trained):
                generators = _generator_states(model.device)
                with watch, Departures(network.batch_counters(), records_statistics=True):
                    output = outputs.called(module, inputs.clone())
                is_random = generators != _generator_states(model.device)
                self_changing = _self_changing(model)
                _check_shape(output, inputs, model.recipe)
                kind = outputs.kind_of(output) if model.recipe.gives_class_scores else "logits"
                unused = _unused(output, network)
                moving = _moved(model)
    _check_adapters(module, set(watch.used))
    bases = [adapter.base for adapter in adapters_of(module)] if model.recipe.moves_base else []
    layout = natural_layout(module, frozen_base, moving, bases)
    if stored is None:
        watch.check_whole_image_is_seen()
    else:
        layout = kept_layout(stored, layout, module)
    activations = watch.largest // samples + 1
    facts = replace(facts, layout=layout, activations=activations, outputs=stored_outputs or kind, unused=unused)
    return replace(facts, moving=self_changing, is_random=is_random, anatomy=anatomy_of(module, layout, last_uses))


@contextlib.contextmanager
def _leaving_no_trace(network: Network) -> Iterator[None]:
    """Passes on noise are no part of the run, so even what they did to the user's globals is undone."""
    outside = network.state.outside
    try:
        yield
    finally:
        outside.restore()


class _Watch(TorchFunctionMode):
    """This notes the largest tensor, the parameters that are used, and how much of the image convolutions read."""

    def __init__(self, image_size: torch.Size) -> None:
        super().__init__()
        self.image_size = image_size
        self.largest = 0
        self.calls = 0
        self.used: dict[int, int] = {}
        """Each parameter, by its identity, was last read in the call of this number."""
        self.unseen_pixels: list[int] = []
        """Each convolution of the whole image leaves this many pixels unread, along its worst axis."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            self.calls += 1
            read = [value for value in tree_leaves((args, kwargs)) if isinstance(value, nn.Parameter)]
            self.used |= dict.fromkeys(map(id, read), self.calls)
        if isinstance(result, Tensor) and result._base is None:
            self.largest = max(self.largest, result.numel())
        if func in (functional.conv2d, functional.conv3d) and len(args) >= 6 and args[0].shape[2:] == self.image_size:
            self._note_convolution(result, *args[:6])
        return result

    def _note_convolution(self, out: Tensor, x: Tensor, weight: Tensor, _: Any, *steps: Any) -> None:
        unseen = [0]
        if not isinstance(steps[1], str):
            axes = zip(x.shape[2:], out.shape[2:], weight.shape[2:], *(each_axis(value, x) for value in steps))
            for side, places, taps, stride, padding, dilation in axes:
                last_read = (places - 1) * stride + (taps - 1) * dilation - padding
                unseen.append(side - 1 - last_read)
        self.unseen_pixels.append(max(unseen))

    def check_whole_image_is_seen(self) -> None:
        unseen = min(self.unseen_pixels, default=0)
        side = min(self.image_size, default=0)
        if unseen > max(3, _MOST_UNSEEN * side):
            raise InputError(
                f"model.input_size: the model's patches leave {unseen} of an image's {side} rows or columns unseen. "
                "Set model.input_size to a multiple of the patch size, such as 32, 64 or 224."
            )


@contextlib.contextmanager
def _naming_the_size(model: BuiltModel, network: Network) -> Iterator[None]:
    """If a model fails on these images but takes those of a usual size, the size is named as the cause."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        size = model.preprocessing.size
        if not size or model.recipe.task == "segmentation":
            raise
        for side in _USUAL_SIDES if len(size) == 2 else _USUAL_SIDES[:3]:
            try:
                with network.in_mode(Mode.TRAIN):
                    model.module(model.noise(2, side))
            except Exception:  # This size does not suit it either.
                continue
            if size == (side,) * len(size):
                break
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"model.input_size: {model.recipe.model.name} cannot take images of {' × '.join(map(str, size))} "
                f"({cause}), but it takes {side} a side. Set model.input_size={side}."
            ) from None
        raise


def _check_shape(output: Tensor, inputs: Tensor, recipe: Recipe) -> None:
    samples = len(inputs)
    classes = recipe.classes
    if recipe.task == "language":  # A model's vocabulary may be rounded up.
        wanted = (*inputs.shape, classes)
        fits = output.shape[:-1] == inputs.shape and output.shape[-1] >= classes
    else:
        pixels = inputs.shape[2:] if recipe.task == "segmentation" else ()
        wanted = (samples, classes, *pixels)
        single = [(samples, 1, *pixels), *([] if pixels else [(samples,)])]
        fits = output.shape == wanted or (classes <= 2 and output.shape in single)
    if not fits:
        needs = f"the data has {classes} classes" if recipe.gives_class_scores else f"the task needs {classes} each"
        raise InputError(
            f"model.name: for {samples} examples the model gives {tuple(output.shape)}, but {needs}. "
            f"It must give a tensor of {wanted}."
        )


def _check_causal(module: nn.Module, tokens: Tensor) -> None:
    """A model that reads ahead would copy each next token, and seem nearly perfect."""
    other_ending = torch.cat([tokens[:, :-1], tokens[:, -1:].roll(1, 0)], dim=1)
    first, second = (outputs.called(module, texts)[:, :-1] for texts in (tokens, other_ending))
    if (first - second).abs().max() > 1e-4 * first.std():
        raise InputError(
            "model.name: the model's outputs depend on later tokens, as BERT's do. A language model must be causal."
        )


def _unused(output: Tensor, network: Network) -> tuple[str, ...]:
    """Name the trainable parameters that the output does not depend on."""
    if not output.requires_grad:
        raise InputError("model.name: the model's output depends on none of its trainable parameters.")
    output.sum().backward()
    names = [slot.name for slot in network.layout.parameters]
    unused = tuple(name for name in names if network.tensors[name].grad is None)
    for name in names:
        network.tensors[name].grad = None
    return unused


def _moved(model: BuiltModel) -> set[str]:
    """Name the frozen parameters that the model has changed itself, as a mean teacher does."""
    parameters = dict(model.module.named_parameters())
    frozen = [name for name in model.first_values if name in parameters and not parameters[name].requires_grad]
    return {name for name in frozen if not parameters[name].equal(model.first_values[name])}


def _self_changing(model: BuiltModel) -> tuple[str, ...]:
    """Name the tensors that a forward pass has changed, and any BatchNorm that keeps no record."""
    kept = {
        name: now for name, now in named_tensors(model.module).items() if not now.requires_grad and not now.is_sparse
    }
    changed = [
        name for name, now in kept.items() if name in model.first_values and not now.equal(model.first_values[name])
    ]
    layers = model.module.named_modules()
    unrecorded = [name for name, layer in layers if isinstance(layer, _BatchNorm) and layer.running_mean is None]
    return (*changed, *unrecorded)


def _generator_states(device: torch.device) -> tuple:
    on_gpu = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return torch.get_rng_state().tolist(), on_gpu, random.getstate(), repr(np.random.get_state(legacy=False))


def _check_adapters(module: nn.Module, used: set[int]) -> None:
    adapted: dict[str, Any] = {name: layer for name, layer in module.named_modules() if hasattr(layer, "lora_B")}
    for name, layer in adapted.items():
        if id(layer.base_layer.weight) in used and used.isdisjoint(map(id, layer.lora_B.parameters())):
            raise InputError(f"lora.targets: the model bypasses the adapter of {name}. Name the other layers.")
