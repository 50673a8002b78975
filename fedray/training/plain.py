"""The plain trainer loads values into the module's own parameters, and steps them with `torch.optim`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedray.base.determinism import borrow
from fedray.base.errors import RunError
from fedray.base.vectors import Weights
from fedray.methods.algorithms import Correction
from fedray.models.outputs import called
from fedray.training.departures import Departures
from fedray.training.feed import Feed
from fedray.training.network import Mode, Network
from fedray.training.settings import Local
from fedray.training.trainer import LoadedModels, LocalJob, Trained, Trainer


class PlainTrainer(Trainer):
    def __init__(self, network: Network) -> None:
        super().__init__(network, stacks=False)

    def train(self, jobs: list[LocalJob], feed: Feed, local: Local, lr: float, wanted: Callable[[], bool]) -> Trained:
        [job] = jobs
        with self.loaded([job.start], Mode.TRAIN) as model:
            parameters = model.parameters
            optimiser = _optimiser(parameters, local, lr)
            correct = self._corrector(parameters, job.correction)
            loss_sum = torch.zeros((), device=self.network.device)
            samples = 0
            steps = feed.steps([job.rows], [job.rng], local)
            for step in itertools.takewhile(lambda _: wanted(), steps):
                optimiser.zero_grad()
                loss, count = feed.mean_loss(model.forward, step)
                model.backward(loss)
                if local.clip:
                    nn.utils.clip_grad_norm_(parameters, local.clip)
                correct()
                optimiser.step()
                loss_sum += loss.detach() * count
                samples += count
            self._check_vectors_hold_the_model()
            end = self.network.weights()
        return _OneJob(float(loss_sum) / max(samples, 1), job.start, end)

    @contextlib.contextmanager
    def loaded(self, models: list[Weights], mode: Mode) -> Iterator["_OwnModule"]:
        [weights] = models
        with self.network.in_mode(mode, weights):
            model = _OwnModule(self, mode)
            try:
                yield model
            finally:
                for parameter in model.parameters:
                    parameter.grad = None

    def _corrector(self, parameters: list[Tensor], correction: Correction) -> Callable[[], None]:
        """Give a function that adds `pull * (w - x) + offset - minus` to each parameter's gradient."""
        if correction.is_zero:
            return lambda: None
        layout = self.network.layout
        starts = [parameter.detach().clone() for parameter in parameters] if correction.pull else []
        offsets = []
        if correction.offset is not None:
            vector = np.broadcast_to(np.subtract(correction.offset, correction.minus, dtype=np.float32), layout.size)
            offsets = [borrow(offset, self.network.device) for offset in layout.named(vector).values()]

        @torch.no_grad()
        def correct() -> None:
            for index, parameter in enumerate(parameters):
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                if starts:
                    gradient.add_(parameter - starts[index], alpha=correction.pull)
                if offsets:
                    gradient.add_(offsets[index])
                parameter.grad = gradient

        return correct

    def _check_vectors_hold_the_model(self) -> None:
        """The layout was fixed before the first round. What no longer fits in it must not be lost in silence."""
        network = self.network
        for slot in network.layout.buffers:
            owner, _, name = slot.name.rpartition(".")
            shape = getattr(getattr(network.module.get_submodule(owner), name), "shape", None)
            if shape != slot.shape:
                raise RunError(f"The model changed the shape of {slot.name}. Keep it, or set persistent=False.")
        for slot in () if network.layout.keeps_idle else network.layout.parameters:
            if slot.idle:
                moved = (network.tensors[slot.name] != network.first_values[slot.name]).cpu().numpy()
                if moved[:, :, slot.idle_taps].any() and network.tensors[slot.name].isfinite().all():
                    raise RunError(
                        f"{slot.name} got an image of another size than before the first round. "
                        "Start the run again with runtime.accelerate=false."
                    )


class _OwnModule(LoadedModels):
    def __init__(self, trainer: PlainTrainer, mode: Mode) -> None:
        self.trainer = trainer
        self.network = trainer.network
        self.parameters = [self.network.tensors[slot.name] for slot in self.network.layout.parameters]
        self.departures: contextlib.AbstractContextManager = contextlib.nullcontext()
        may_normalise = any(isinstance(layer, _NormBase) or layer._buffers for layer in self.network.module.modules())
        if may_normalise or self.network.device.type == "cuda":
            self.departures = Departures(self.network.batch_counters(), records_statistics=mode is Mode.TRAIN)

    def forward(self, inputs: Tensor, counts: Tensor | None = None) -> Tensor:
        own = inputs[:, 0].clone(memory_format=torch.contiguous_format)
        with self.network.autocast(), self.departures:
            output = called(self.network.module, own)
        self.trainer.steps_taken += 1
        return self.network.logits(output, len(own), clients=1)

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()

    def take_gradients(self) -> Tensor:
        gradients = {}
        for slot, parameter in zip(self.network.layout.parameters, self.parameters):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients[slot.name] = gradient.detach().cpu().numpy()
            parameter.grad = None
        return torch.from_numpy(self.network.layout.flatten(gradients))[None]


class _OneJob(Trained):
    def __init__(self, loss: float, start: Weights, end: Weights) -> None:
        self.losses = np.array([loss])
        self.start = start
        self.end = end

    def changes(self) -> np.ndarray:
        return (self.end.parameters - self.start.parameters)[None]

    def buffers(self) -> np.ndarray:
        return self.end.buffers[None]


def _optimiser(parameters: list[Tensor], local: Local, lr: float) -> torch.optim.Optimizer:
    if local.optimizer == "adamw":
        # The fused form takes one pass over memory in place of ten. It reads each tensor in its stored order.
        fused = all(parameter.is_contiguous() for parameter in parameters)
        return torch.optim.AdamW(parameters, lr, weight_decay=local.weight_decay, fused=fused)
    return torch.optim.SGD(parameters, lr, momentum=local.momentum, weight_decay=local.weight_decay)
