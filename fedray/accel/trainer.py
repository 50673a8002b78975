"""The stacked trainer takes the plain one's steps for several clients at once, or else raises `Unsupported`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedray.accel.optimiser import Optimiser
from fedray.accel.replay.recordings import STEPS_BEFORE_RECORDING, Recordings
from fedray.accel.stack import Lender, Stack
from fedray.accel.unsupported import Unsupported
from fedray.base.vectors import Vector, Weights
from fedray.training.batches import client_means
from fedray.training.facts import STACK_LIMITS, Acceleration
from fedray.training.feed import Feed
from fedray.training.network import Mode, Network
from fedray.training.settings import Local
from fedray.training.trainer import LoadedModels, LocalJob, Trained, Trainer

_NOT_IN_A_RECORDING = {"epochs", "steps", "lr", "lr_schedule", "lr_decay"}
"""The trials of a study often differ only in these keys of `local`, and then share their recordings."""


class StackedTrainer(Trainer):
    def __init__(self, network: Network, form: Acceleration, steps_before_recording: int = STEPS_BEFORE_RECORDING):
        super().__init__(network, form.stacks)
        self.lender = Lender(network, form)
        self.steps_before_recording = steps_before_recording
        self._loop: _Loop | None = None
        """This is kept from one stack to the next, and made anew when it is too small or has other settings."""

    def begin_run(self) -> None:
        if self._loop:
            self._loop.recordings.begin_run()

    def train(self, jobs: list[LocalJob], feed: Feed, local: Local, lr: float, wanted: Callable[[], bool]) -> Trained:
        purpose = (local.model_dump(exclude=_NOT_IN_A_RECORDING), feed.task)
        if self._loop is None or self._loop.purpose != purpose or self._loop.stack.capacity < len(jobs):
            self._loop = None  # Its memory is free for the next.
            self._loop = _Loop(self, local, len(jobs), purpose)
        return self._loop.train(jobs, feed, local, lr, wanted)

    @contextlib.contextmanager
    def loaded(self, models: list[Weights], mode: Mode) -> Iterator[LoadedModels]:
        with Stack(self.lender, mode, len(models)).holding(models) as stack:
            yield _LoadedStack(self, stack)


class _Loop:
    """One stack after another trains in the same memory, so that a step recorded for one serves them all."""

    def __init__(self, trainer: StackedTrainer, local: Local, capacity: int, purpose: tuple) -> None:
        facts = trainer.network.facts
        self.trainer = trainer
        self.purpose = purpose
        self.stack = Stack(trainer.lender, Mode.TRAIN, capacity)
        self.optimiser = Optimiser(self.stack, local)
        self.loss_sums = torch.zeros(capacity, device=trainer.network.device)
        self.square_sums = torch.zeros_like(self.loss_sums)
        self.recordings = Recordings(self.stack, trainer.steps_before_recording)
        replayed = STACK_LIMITS[facts.device].replayed_activations if trainer.lender.form.replays else 0
        self.most_replayed_samples = replayed // facts.activations

    def train(self, jobs: list[LocalJob], feed: Feed, local: Local, lr: float, wanted: Callable[[], bool]) -> Trained:
        stack = self.stack
        corrections = [job.correction for job in jobs]
        largest = len(jobs[0].rows)
        most_rows = local.step_count(largest) * min(local.batch_size, largest)
        samples = np.zeros(len(jobs))
        self.loss_sums.zero_()
        self.square_sums.zero_()

        def take_step(inputs: Tensor, targets: Tensor, counts: Tensor | None, class_counts: Tensor | None) -> None:
            losses = feed.losses(self.stack.forward(inputs, counts), targets, class_counts)
            real = len(inputs) if counts is None else counts
            self.square_sums[: losses.shape[1]].add_(client_means(losses.detach().square(), counts) * real)
            self._step(client_means(losses, counts), real)

        deferred_rows = most_rows if self.optimiser.is_bare_sgd(corrections) else None
        with stack.holding([job.start for job in jobs], deferred_rows):
            self.optimiser.begin(lr, corrections)
            steps = feed.steps([job.rows for job in jobs], [job.rng for job in jobs], local)
            for step in itertools.takewhile(lambda _: wanted(), steps):
                rows, clients = step.rows.shape
                inputs, targets = feed.batch(step)
                counts = step.uneven_counts(feed.device)
                tensors = (inputs, targets, counts, feed.class_counts(step))
                if rows * clients <= self.most_replayed_samples:
                    key = (targets.shape, targets.dtype, counts is None, stack.deferral, self.optimiser.terms)
                    self.recordings.run(key, clients, take_step, tensors)
                else:
                    take_step(*tensors)
                stack.count_step(rows)
                self.trainer.steps_taken += 1
                samples[:clients] += step.counts
        sums = (self.loss_sums, self.square_sums)
        means, squares = (one[: len(jobs)].cpu().numpy() / np.maximum(samples, 1) for one in sums)
        return _TrainedStack(stack, means, np.sqrt(squares))

    def _step(self, losses: Tensor, samples: Tensor | int) -> None:
        """Each client has its mean loss over its real samples."""
        gradients = self.stack.backward(losses.sum())
        # In a step that gives a parameter no gradient, `torch.optim` leaves its moments as they are.
        unused = self.trainer.network.facts.unused
        for slot, gradient in zip(self.stack.layout.parameters, gradients):
            if (gradient.dense is None and not gradient.factors) != (slot.name in unused):
                raise Unsupported(f"{slot.name} gets a gradient in some steps only")
        self.optimiser.step(gradients, len(losses))
        self.loss_sums[: len(losses)].add_(losses.detach() * samples)


class _TrainedStack(Trained):
    def __init__(self, stack: Stack, losses: np.ndarray, rms_losses: np.ndarray) -> None:
        self.stack = stack
        self.losses = losses
        self.rms_losses = rms_losses

    def changes(self) -> np.ndarray:
        stack = self.stack
        changes = torch.empty(len(self.losses), stack.layout.size, device=stack.network.device)
        for index, (segment, now, start) in enumerate(zip(stack.layout.segments, stack.parameters, stack.starts)):
            if index in stack.deferred:
                stack.deferred[index].multiply_out(changes[:, segment])
            else:
                torch.sub(now, start, out=changes[:, segment])
        return stack.reordering.outward(changes).cpu().numpy()

    def weighted_sum(self, factors: np.ndarray) -> Vector:
        """The sum is made on the device, and no client's change is written out for good."""
        stack = self.stack
        weights = torch.tensor(factors, dtype=torch.float32, device=stack.network.device)
        parts = [
            stack.deferred[index].weighted_sum(weights) if index in stack.deferred else weights @ (now - start)
            for index, (now, start) in enumerate(zip(stack.parameters, stack.starts))
        ]
        return stack.reordering.outward(torch.cat(parts)[None])[0].cpu().numpy()

    def buffers(self) -> np.ndarray:
        no_columns = self.stack.parameters[0][:, :0]
        return torch.cat([no_columns, *(values.float() for values in self.stack.buffers)], dim=1).cpu().numpy()


class _LoadedStack(LoadedModels):
    def __init__(self, trainer: Trainer, stack: Stack) -> None:
        self.trainer = trainer
        self.stack = stack
        self.clients = stack.capacity
        """This many took the last forward pass."""
        self.sums: Tensor | None = None
        """Most passes need no gradient, so this is allocated by the first that does."""

    def forward(self, inputs: Tensor, counts: Tensor | None = None) -> Tensor:
        self.clients = inputs.shape[1]
        self.trainer.steps_taken += 1
        return self.stack.forward(inputs, counts)

    def backward(self, loss: Tensor) -> None:
        layout = self.stack.layout
        if self.sums is None:
            self.sums = torch.zeros(self.stack.capacity, layout.size, device=loss.device)
        for segment, gradient, like in zip(layout.segments, self.stack.backward(loss), self.stack.storage):
            sums = self.sums[: self.clients, segment]
            if self.stack.capacity == 1:
                gradient.add_to(sums)
            else:  # The kernels take one client's gradient to lie right behind another's.
                sums.add_(gradient.value(like[: self.clients]))

    def take_gradients(self) -> Tensor:
        assert self.sums is not None
        sums, self.sums = self.sums, None
        return self.stack.reordering.outward(sums)
