"""Finding the fastest way to run a model that still gives the model's own results."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedray.accel import kernels
from fedray.accel.folding.convolutions import Layer
from fedray.accel.replay.check import replays_alike, shake
from fedray.accel.stack import Mode, Network, copy_of, named_tensors, set_mode
from fedray.base.determinism import CPU, seeded
from fedray.base.errors import InputError
from fedray.base.layout import Layout, Slot, Window
from fedray.base.randomness import stream
from fedray.federation.stacks import STACK_LIMITS
from fedray.models.packing import pack

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


def plain_layout(module: nn.Module, frozen_statistics: bool) -> Layout:
    """What trains and what travels, with no rewriting."""
    parameters = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    if not parameters or any(tensor.dtype != torch.float32 for tensor in parameters.values()):
        raise InputError("model.name: the model needs trainable parameters, all of them float32.")
    saved = module.state_dict().keys()
    for name, tensor in module.named_buffers():
        if tensor.layout != torch.strided and (name in saved or not tensor.is_sparse):
            raise InputError(f"model.name: the buffer {name} is sparse. Make it dense, or COO with persistent=False.")
    buffers = [
        Slot(name, tuple(tensor.shape))
        for name, tensor in module.named_buffers()
        if name in saved and not frozen_statistics and (tensor.is_floating_point() or tensor.numel() == 1)
    ]
    blocks = _blocks(list(parameters))
    return Layout(tuple(Slot(name, tuple(t.shape), blocks[name]) for name, t in parameters.items()), tuple(buffers))


def check_layout(module: nn.Module, layout: Layout, frozen_statistics: bool) -> None:
    """A resumed run keeps its layout, so its model's code must not have changed shape since."""
    plain = plain_layout(module, frozen_statistics)
    now, then = ({(slot.name, slot.shape) for slot in one.parameters + one.buffers} for one in (plain, layout))
    if changed := now ^ then:
        raise InputError(f"model.name: the tensor {min(changed)[0]} has changed since the run began. Put it back.")


def probe(
    module: nn.Module, image: tuple[int, ...], classes: int, frozen_statistics: bool, mixed: bool, on_cpu: bool = True
) -> Layout:
    layout = _fastest_form(module, image, classes, frozen_statistics, mixed, on_cpu)
    return replace(layout, replayable=replays_alike(module, layout, image, frozen_statistics, mixed, on_cpu))


def _fastest_form(
    module: nn.Module, image: tuple[int, ...], classes: int, frozen_statistics: bool, mixed: bool, on_cpu: bool
) -> Layout:
    """Try the model as a stack and then alone, with the kernels and without; else leave it as it is."""
    plain = plain_layout(module, frozen_statistics)
    with seeded(stream(0, "probe")):
        trial = _Trial(copy_of(module), plain, image, classes, frozen_statistics)
        plain = replace(plain, activations=trial.watch.largest // len(trial.images) + 1)
        if trial.replaces_weights:
            return plain
        slots = tuple(trial.watch.refine(slot, trial.tensors[slot.name], mixed) for slot in plain.parameters)
        all_train = all(parameter.requires_grad for parameter in module.parameters())
        alone = None
        may_compile = on_cpu and not mixed and not trial.watch.second_order and kernels.suit()
        for compiled in (True, False) if may_compile else (False,):
            layout = replace(plain, parameters=slots, rewritten=True, compiled=compiled)
            if not trial.agrees(layout, 1):
                continue
            if not all_train or 2 * layout.size > STACK_LIMITS["cpu" if on_cpu else "cuda"].parameters:
                return layout
            if trial.agrees(layout, 2):
                return replace(layout, stackable=True)
            alone = alone or layout
        return alone or plain


class _Watch(TorchFunctionMode):
    """Turns dropout off, and notes the largest tensor and how each parameter is used."""

    def __init__(self, samples: int = 0) -> None:
        super().__init__()
        self.samples, self.largest = samples, 0
        self.second_order = False
        """Whether it differentiates a gradient. Kernels cannot, and a larger batch may reach one that these do not."""
        self.uses: dict[int, list[Window | str]] = defaultdict(list)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _DROPOUTS:
            return args[0]
        result = func(*args, **(kwargs or {}))
        call = {**dict(zip(("input", "weight"), args)), **(kwargs or {})}
        self.second_order |= bool(call.get("create_graph"))
        use: Window | str = "other"
        if func in (functional.conv2d, functional.conv3d):
            layer = Layer.of(*args, **(kwargs or {}))
            plan = layer.plan(layer.weight.shape) if layer else None
            use = (plan and plan.window) or "convolution"
        elif func is functional.linear and call["input"].shape[:-1] == (self.samples,):
            use = "linear"
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, nn.Parameter) and not isinstance(
                result, int | torch.Size | torch.dtype | torch.device
            ):
                self.uses[id(value)].append(use if value is call.get("weight") else "other")
        if isinstance(result, Tensor) and result._base is None:
            self.largest = max(self.largest, result.numel())
        return result

    def refine(self, slot: Slot, tensor: Tensor, mixed: bool) -> Slot:
        """The slot with the faster form that its uses, in one pass of each mode, allow."""
        uses = self.uses[id(tensor)]
        if uses == ["linear", "linear"] and len(slot.shape) == 2:
            return replace(slot, plain_linear=not mixed)
        if not uses or {"other", "linear"} & set(uses):
            return slot
        window = uses[0] if len(set(uses)) == 1 and isinstance(uses[0], tuple) and not mixed else None
        return replace(slot, channels_last=True, window=window)


class _Trial:
    """Two made-up clients with their own weights and unequal batches, and what the plain module makes of them."""

    def __init__(self, module: nn.Module, layout: Layout, image: tuple[int, ...], classes: int, frozen: bool) -> None:
        self.module, self.plain, self.classes, self.frozen = module, layout, classes, frozen
        self.tensors = named_tensors(module)
        self.counts = [8, 6] if math.prod(image) <= 3 * 64**2 else [3, 2]
        self.images = torch.randn(self.counts[0], 2, *image)
        self.targets = torch.randn(self.counts[0], 2, classes)
        self.targets[self.counts[1] :, 1] = 0
        self.watch = _Watch(self.counts[0])
        storages = [parameter.untyped_storage() for parameter in module.parameters()]
        self.expected = [self._run_plain(0)]
        self.replaces_weights = any(p.untyped_storage() is not old for p, old in zip(module.parameters(), storages))

    def agrees(self, layout: Layout, clients: int) -> bool:
        network = Network(self.module, layout, CPU, self.frozen, mixed=False)
        try:
            while len(self.expected) < clients:
                self.expected.append(self._run_plain(len(self.expected)))
            expected, counts = self.expected[:clients], self.counts[:clients]
            uneven = torch.tensor(counts) if clients > 1 else None
            # A checkpointed block would be run again in backward, where nothing is redirected.
            unhooked = torch.autograd.graph.disable_saved_tensors_hooks("The model is checkpointed.")
            with network.stack([pack(one["before"], layout) for one in expected], "train") as stack, _Watch(), unhooked:
                outputs = stack.forward(self.images[:, :clients], uneven)
                gradients = stack.backward((outputs * self.targets[:, :clients]).sum())
                flat = torch.cat([g.value(like) for g, like in zip(gradients, stack.parameters)], dim=1)
                buffers = torch.from_numpy(stack.buffer_values())
            if clients > 1:  # However faintly one client's images reach the other's outputs, some bit will show it.
                others = self.images * torch.tensor([1.0, -30.0]).view(2, *(1,) * (self.images.dim() - 2))
                with network.stack([pack(one["before"], layout) for one in expected], "train") as stack, _Watch():
                    if not stack.forward(others, uneven)[:, 0].equal(outputs[:, 0]):
                        return False
            with network.stack([pack(expected[0]["before"], layout)], "predict") as stack, torch.no_grad(), _Watch():
                checks = [(stack.forward(self.images[:, :1])[:, 0], expected[0]["predict"], 1e-3)]
        except Exception:  # Whatever the model cannot do in this form, it will do in a plainer one.
            return False
        for client, one in enumerate(expected):
            wanted = pack(one["after"], layout)
            checks.append((outputs[: counts[client], client], one["train"], 1e-3))
            # One ReLU that falls the other way by rounding moves a small batch's gradient by several percent.
            checks.append((flat[client], torch.from_numpy(wanted.parameters), 0.1))
            checks.append((buffers[client], torch.from_numpy(wanted.buffers), 1e-3))
        return all((found - wanted).norm() <= tolerance * wanted.norm() for found, wanted, tolerance in checks)

    def _run_plain(self, client: int) -> dict[str, Any]:
        for slot in self.plain.parameters:
            shake(self.tensors[slot.name])
        run: dict[str, Any] = {"before": {name: tensor.detach().clone() for name, tensor in self.tensors.items()}}
        images = self.images[: self.counts[client], client].contiguous()
        modes: tuple[Mode, ...] = ("predict", "train")
        for mode in modes:
            set_mode(self.module, mode, self.frozen)
            with self.watch, torch.set_grad_enabled(mode == "train"):
                run[mode] = self.module(images.clone())
            if not isinstance(run[mode], Tensor) or run[mode].shape != (len(images), self.classes):
                found = tuple(run[mode].shape) if isinstance(run[mode], Tensor) else f"a {type(run[mode]).__name__}"
                raise InputError(
                    f"model.name: for {len(images)} images the model gives {found}, but the data has {self.classes} "
                    f"classes. It must give a tensor of logits, ({len(images)}, {self.classes})."
                )
        names = [slot.name for slot in self.plain.parameters]
        loss = (run["train"] * self.targets[: len(images), client]).sum()
        gradients = torch.autograd.grad(loss, [self.tensors[name] for name in names], allow_unused=True)
        if unused := [name for name, gradient in zip(names, gradients) if gradient is None and ".lora_B." in name]:
            raise InputError(f"lora.targets: the model bypasses the adapter {unused[0]}. Name the other layers.")
        run["after"] = {name: tensor.detach().clone() for name, tensor in self.module.named_buffers()} | {
            name: torch.zeros_like(self.tensors[name]) if gradient is None else gradient
            for name, gradient in zip(names, gradients)
        }
        return run


def _blocks(names: list[str]) -> dict[str, str]:
    """Each tensor's top-level stage, or its block where a top-level list holds the blocks of a transformer."""
    paths = [name.removeprefix("base_model.model.") for name in names]
    numbered = r"(.*?\b(blocks|layers|stages)\.[^.]+|[^.]+)"
    return {name: match[0] for name, path in zip(names, paths) if (match := re.match(numbered, path))}
