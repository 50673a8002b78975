"""A network is a module with all that the trainers need to know of it."""

import contextlib
import enum
import operator
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedray.base.determinism import borrow
from fedray.base.layout import TensorRole
from fedray.base.vectors import Weights
from fedray.models import outputs
from fedray.models.python_state import PythonState
from fedray.models.recipe import Recipe
from fedray.models.tensors import hooks_of, named_tensors
from fedray.training.facts import ModelFacts


class Mode(enum.Enum):
    TRAIN = "Dropout is on, and BatchNorm moves its running statistics."
    SCORE = "Dropout is off, and BatchNorm uses each batch's statistics without recording them."
    PREDICT = "The module is in eval mode."


class Network:
    """Whatever a pass does to the module is undone afterwards, so no job can reach the next."""

    def __init__(
        self,
        module: nn.Module,
        first_values: dict[str, Tensor],
        facts: ModelFacts,
        recipe: Recipe,
        mixed: bool,
    ) -> None:
        """`first_values` has a copy of every tensor that is not constant, as the module was built."""
        self.module = module
        self.first_values = first_values
        self.facts = facts
        self.layout = facts.layout
        self.device = torch.device(facts.device)
        self.recipe = recipe
        self.frozen_base = recipe.lora is not None
        """Under LoRA, normalisation layers keep the statistics that they came with."""
        self.mixed = mixed
        self.tensors = named_tensors(module)
        with torch.no_grad():
            for name, values in first_values.items():
                if not values.is_sparse:
                    self.tensors[name].copy_(values)
        module.train()
        self.walks = 0
        """The Python state is walked again whenever it is found changed between jobs. This counts how often."""
        self.state = PythonState(module)
        self.unshared: list[Tensor] = []
        """These are all the tensors that the model can reach, but for the shared ones and views of them."""
        self._local_values: list[tuple[Tensor, Tensor]] = []
        self._sort_tensors()

    def _sort_tensors(self) -> None:
        roles = {id(tensor): self.layout.role(name) for name, tensor in self.tensors.items()}
        shared = {_memory(tensor) for tensor in self.tensors.values() if roles[id(tensor)] is TensorRole.SHARED}
        inside = [tensor for tensor in self.state.inside.tensors if _memory(tensor) not in shared]
        outside = [tensor for tensor in self.state.outside.tensors if _memory(tensor) not in shared]
        self.unshared = inside + outside
        local = [tensor for tensor in inside if roles.get(id(tensor)) is not TensorRole.CONSTANT]
        self._local_values = [(tensor, tensor.detach().clone()) for tensor in local if not tensor.is_sparse]

    @contextlib.contextmanager
    def in_mode(self, mode: Mode, weights: Weights | None = None) -> Iterator[None]:
        """Lend the module for one job or one pass over data, with these weights in its own tensors."""
        if self.state.has_changed():
            self.walks += 1
            self.state = PythonState(self.module)
            self._sort_tensors()
        try:
            with contextlib.ExitStack() as settings:
                settings.enter_context(_keeping_autograd_settings(self.tensors.values()))
                # cuDNN refuses to run a recurrent layer backward in eval mode.
                if mode is Mode.SCORE and self.device.type == "cuda" and self._layers(nn.RNNBase):
                    settings.enter_context(torch.backends.cudnn.flags(enabled=False))
                if weights is not None:
                    self.load(weights, self.tensors)  # First, since a layer's own `eval` may read them.
                self._set_mode(mode)
                yield
        finally:
            self.state.inside.restore()
            for tensor, values in self._local_values:
                if tensor.shape != values.shape:
                    tensor.data = values.clone()
                elif not tensor.equal(values):
                    tensor.data.copy_(values)

    def _set_mode(self, mode: Mode) -> None:
        if mode is not Mode.TRAIN:
            self.module.eval()
        if self.frozen_base:
            for layer in self._layers(_NormBase):
                layer.eval()
        elif mode is Mode.SCORE:
            for layer in self._layers(_BatchNorm):
                layer.train()

    def _layers(self, kind: type) -> list[nn.Module]:
        return [layer for layer in self.module.modules() if isinstance(layer, kind)]

    @property
    def has_batch_norm(self) -> bool:
        return bool(self._layers(_BatchNorm)) and not self.frozen_base

    def batch_counters(self) -> dict[int, Tensor]:
        """Give each BatchNorm's `num_batches_tracked`, by the identity of its running mean."""
        tracking = [layer._buffers for layer in self._layers(_BatchNorm) if layer.track_running_stats]
        pairs = map(operator.itemgetter("running_mean", "num_batches_tracked"), tracking)
        return {id(mean): counter for mean, counter in pairs if counter is not None}

    def autocast(self) -> contextlib.AbstractContextManager:
        return torch.autocast(self.device.type, torch.bfloat16) if self.mixed else contextlib.nullcontext()

    def logits(self, output: Tensor, samples: int, clients: int) -> Tensor:
        """Read the model's main output as samples × clients × outputs. A map or a sequence is one client's."""
        if self.recipe.task in ("segmentation", "language"):
            return outputs.read(output, self.recipe, self.facts.outputs)[:, None]
        return outputs.as_logits(output.reshape(samples, clients, -1), self.recipe.classes, self.facts.outputs)

    def first_weights(self) -> Weights:
        return self._weights(self.first_values)

    def shaken_weights(self, rng: np.random.Generator) -> Weights:
        """Add noise to the first weights, which may hide what a model does by being zero or all alike."""
        first = self.first_weights()
        generator = torch.Generator().manual_seed(int(rng.integers(2**32)))
        noise = torch.randn(len(first.parameters), generator=generator).numpy()
        for segment in self.layout.segments:
            noise[segment] *= 0.3 * max(float(np.abs(first.parameters[segment]).mean()), 0.05)
        return Weights(first.parameters + noise, first.buffers)

    def weights(self) -> Weights:
        """Read the module's shared tensors. The model may have replaced some rather than changed them in place."""
        return self._weights(named_tensors(self.module))

    def load(self, weights: Weights, tensors: dict[str, Tensor]) -> None:
        """Write a model into the module's own tensors, or into those of a copy of it."""
        with torch.no_grad():
            for name, values in self.layout.named(weights.parameters, self._idle_values()).items():
                tensors[name].copy_(borrow(values, self.device))
            buffers = borrow(weights.buffers, self.device)
            for slot, segment in zip(self.layout.buffers, self.layout.buffer_segments):
                tensors[slot.name].copy_(self.as_buffer(slot.name, buffers[segment]).view(slot.shape))

    def as_buffer(self, name: str, values: Tensor) -> Tensor:
        """Give a buffer its own type back. Entries that never changed get back the digits that float32 lacks."""
        first = self.first_values[name].flatten()
        if first.dtype is torch.float32:
            return values
        converted = (values if first.is_floating_point() else values.round()).to(first.dtype)
        return torch.where(values == first.float(), first, converted)

    def _idle_values(self) -> dict[str, np.ndarray]:
        return {slot.name: self.first_values[slot.name].cpu().numpy() for slot in self.layout.parameters if slot.idle}

    def _weights(self, tensors: dict[str, Tensor]) -> Weights:
        parameters = {slot.name: tensors[slot.name].detach().cpu().numpy() for slot in self.layout.parameters}
        buffers = [tensors[slot.name].detach().flatten().float().cpu() for slot in self.layout.buffers]
        return Weights(self.layout.flatten(parameters), torch.cat([torch.empty(0), *buffers]).numpy())


@contextlib.contextmanager
def _keeping_autograd_settings(tensors: Iterable[Tensor]) -> Iterator[None]:
    """A model may freeze a parameter or put a hook on it in the middle of a job."""
    saved = [(tensor, tensor.requires_grad, [dict(hooks or {}) for hooks in hooks_of(tensor)]) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, requires_grad, saved_hooks in saved:
            if tensor.is_leaf:
                tensor.requires_grad = requires_grad
            for hooks, before in zip(hooks_of(tensor), saved_hooks):
                if hooks is not None and hooks != before:
                    hooks.clear()
                    hooks.update(before)


def _memory(tensor: Tensor) -> int:
    """Tensors with the same memory are views of one another."""
    dense = tensor.layout is torch.strided and tensor.numel()
    return tensor.untyped_storage().data_ptr() if dense else id(tensor)
