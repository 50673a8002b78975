"""The plain trainer loads values into the module's own parameters, and steps them with `torch.optim`."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from fedray.base.determinism import borrow
from fedray.base.errors import InputError, RunError
from fedray.base.vectors import Weights
from fedray.methods.algorithms import Correction, FedAvg
from fedray.methods.local_step import LocalStep, descend_sharpness_aware
from fedray.models.outputs import called
from fedray.training.departures import Departures
from fedray.training.feed import BatchScoring, Feed
from fedray.training.network import Mode, Network
from fedray.training.private import PrivateGradients
from fedray.training.settings import Local
from fedray.training.step_runner import StepRunner
from fedray.training.trainer import LoadedModels, LocalJob, Trained, Trainer


class PlainTrainer(Trainer):
    def __init__(self, network: Network) -> None:
        super().__init__(network, stacks=False)

    def train(self, jobs: list[LocalJob], feed: Feed, local: Local, lr: float, wanted: Callable[[], bool]) -> Trained:
        [job] = jobs
        with self.loaded([job.start], Mode.TRAIN) as model:
            optimiser = self._optimiser(job, local, lr)
            meter = _LossMeter(self.network.device)
            steps = (self._private_steps if job.noising else self._steps)(job, model, optimiser, feed, local, meter)
            stepped: list[bool] = []
            optimiser.register_step_post_hook(lambda *_: stepped.append(True))
            while wanted() and next(steps, False):
                self.steps_taken += 1
            relies_on_it = local.clip or local.momentum or local.weight_decay or not job.correction.is_zero
            if meter.examples and not stepped and (relies_on_it or local.optimizer != "sgd"):
                raise InputError(
                    "algorithm: its step never calls step.optimizer.step(), and so would ignore the optimiser's keys "
                    "in local, local.clip and any correction. Call it, or remove those."
                )
            self._check_vectors_hold_the_model()
            end = self.network.weights()
        return _OneJob(meter, job.start, end)

    def _steps(
        self, job: LocalJob, model: "_OwnModule", optimiser: Optimizer, feed: Feed, local: Local, meter: "_LossMeter"
    ) -> Iterator[bool]:
        algorithm, client = job.hooks or (FedAvg(), None)
        runner = StepRunner(self.network, job.start, model.outputs, watches_head=job.hooks is not None)
        for number, rows in enumerate(feed.steps([job.rows], [job.rng], local)):
            inputs, targets = feed.batch(rows)
            scoring = BatchScoring(feed, rows, targets)
            batch = (inputs[:, 0].contiguous(), targets[:, 0])
            step = LocalStep(self.network.module, *batch, optimiser, number, scoring, runner, client)
            # A user's hooks may call the model themselves.
            with contextlib.nullcontext() if algorithm.is_built_in else model.departures:
                loss = descend_sharpness_aware(step, algorithm.loss, local.sam) if local.sam else algorithm.step(step)
            meter.add(step, loss, scoring.count)
            yield True
        algorithm.end(step)

    def _private_steps(
        self, job: LocalJob, model: "_OwnModule", optimiser: Optimizer, feed: Feed, local: Local, meter: "_LossMeter"
    ) -> Iterator[bool]:
        """No loss is noted, since it would have no noise."""
        assert job.noising
        outputs = functools.partial(model.outputs, self.network.module)
        gradients = PrivateGradients(outputs, model.parameters, feed, job.noising)
        for number in range(local.step_count(len(job.rows))):
            gradients.set_for_step(number, job.rows, job.rng, local)
            optimiser.step()
            yield True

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

    def _optimiser(self, job: LocalJob, local: Local, lr: float) -> Optimizer:
        """Its `step` first clips the gradient, and then corrects it."""
        tensors = self.network.tensors
        for name in job.frozen:
            tensors[name].requires_grad = False
        trained = {slot.name: tensors[slot.name] for slot in self.network.layout.parameters}
        trained = {name: parameter for name, parameter in trained.items() if name not in job.frozen}
        parameters = list(trained.values())
        correct = self._corrector(trained, job.correction)

        def before_step(*_: object) -> None:
            _make_dense(parameters)
            if local.clip:
                nn.utils.clip_grad_norm_(parameters, local.clip)
            correct()

        optimiser = _optimiser(parameters, local, lr)
        optimiser.register_step_pre_hook(before_step)
        return optimiser

    def _corrector(self, parameters: dict[str, Tensor], correction: Correction) -> Callable[[], None]:
        """Give a function that adds `pull * (w - x) + offset - minus` to each parameter's gradient."""
        if correction.is_zero:
            return lambda: None
        layout = self.network.layout
        starts = {name: parameter.detach().clone() for name, parameter in parameters.items() if correction.pull}
        offsets = {}
        if correction.offset is not None:
            vector = np.broadcast_to(np.subtract(correction.offset, correction.minus, dtype=np.float32), layout.size)
            offsets = {name: borrow(offset, self.network.device) for name, offset in layout.named(vector).items()}

        @torch.no_grad()
        def correct() -> None:
            for name, parameter in parameters.items():
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                if starts:
                    gradient.add_(parameter - starts[name], alpha=correction.pull)
                if offsets:
                    gradient.add_(offsets[name])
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
        self.trainer.steps_taken += 1
        return self.outputs(self.network.module, inputs[:, 0])[:, None]

    def outputs(self, module: nn.Module, inputs: Tensor) -> Tensor:
        """Call the network's module, or a copy of it, on one client's inputs."""
        own = inputs.clone(memory_format=torch.contiguous_format)
        with self.network.autocast(), self.departures:
            output = called(module, own)
        return self.network.logits(output, len(own), clients=1)[:, 0]

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        _make_dense(self.parameters)

    def take_gradients(self) -> Tensor:
        gradients = {}
        for slot, parameter in zip(self.network.layout.parameters, self.parameters):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients[slot.name] = gradient.detach().cpu().numpy()
            parameter.grad = None
        return torch.from_numpy(self.network.layout.flatten(gradients))[None]


class _LossMeter:
    """A job reports the task's own loss. If its steps never work that out, it reports what they return."""

    def __init__(self, device: torch.device) -> None:
        self.total = torch.zeros((), device=device)
        self.count = 0
        self.squares = torch.zeros((), device=device)
        self.examples = 0

    def add(self, step: LocalStep, returned: Tensor | float | None, count: int) -> None:
        if step.was_scored:
            loss, losses = step.task_loss.detach(), step.losses.detach()
        elif returned is None:
            raise InputError("algorithm: step(step) must return the batch's loss.")
        else:
            loss = losses = torch.as_tensor(returned).detach().to(self.total).mean()
        self.total += loss * count
        self.count += count
        self.squares += losses.square().mean() * len(step.inputs)
        self.examples += len(step.inputs)


class _OneJob(Trained):
    def __init__(self, meter: _LossMeter, start: Weights, end: Weights) -> None:
        self.losses = np.array([float(meter.total) / max(meter.count, 1)])
        self.rms_losses = np.sqrt([float(meter.squares) / max(meter.examples, 1)])
        self.start = start
        self.end = end

    def changes(self) -> np.ndarray:
        return (self.end.parameters - self.start.parameters)[None]

    def buffers(self) -> np.ndarray:
        return self.end.buffers[None]


def _make_dense(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()


def _optimiser(parameters: list[Tensor], local: Local, lr: float) -> Optimizer:
    if local.optimizer == "adamw":
        # The fused form takes one pass over memory in place of ten. It reads each tensor in its stored order.
        fused = all(parameter.is_contiguous() for parameter in parameters)
        return torch.optim.AdamW(parameters, lr, weight_decay=local.weight_decay, fused=fused)
    return torch.optim.SGD(parameters, lr, momentum=local.momentum, weight_decay=local.weight_decay)
