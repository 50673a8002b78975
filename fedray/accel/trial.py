"""Before the first round, a form of the accelerator must take real steps as the plain trainer does.

The trial is a filter and no proof, since it cannot see a branch that it does not take. Real steps stay guarded.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedray.accel.folding.convolutions import Layer
from fedray.accel.folding.guard import tensors_in
from fedray.accel.trainer import StackedTrainer
from fedray.accel.unsupported import Unsupported
from fedray.base.determinism import seeded
from fedray.base.layout import Slot, Window
from fedray.base.randomness import stream
from fedray.base.vectors import Vector, equal_entries
from fedray.training.batches import StepRows
from fedray.training.facts import STACK_LIMITS, Acceleration
from fedray.training.feed import Feed
from fedray.training.network import Mode, Network
from fedray.training.plain import PlainTrainer
from fedray.training.settings import Local
from fedray.training.trainer import LocalJob, Trainer

_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_MOST_ACTIVATIONS = 2**21
"""A real batch that is larger than this is cut down for the trial."""
_RATE = 1024.0
"""A step this long shows the gradient whole, above the rounding of the weights that it is added to."""
_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 0.1
"""One ReLU that falls the other way by rounding moves a small batch's gradient by several percent."""


@dataclass(frozen=True)
class _Outcome:
    """This is what one client's first step gave."""

    loss: float
    gradient: Vector
    buffers: Vector


class Trial:
    """Two made-up clients have real examples, and weights of their own."""

    def __init__(self, network: Network, feed: Feed, batch_size: int) -> None:
        self.network = network
        self.feed = feed
        self.plain = PlainTrainer(network)
        self.starts = [network.shaken_weights(stream(0, "trial weights", client)) for client in range(2)]
        fitting = max(3, _MOST_ACTIVATIONS // network.facts.activations)
        real = min(max(batch_size, 4), fitting)
        self.batch_sizes = [(8, 6) if fitting >= 8 else (3, 2), (real, real)]
        """The first pair needs padding, and the second has the run's own size."""
        self._plain_outcomes: dict[tuple[int, int], _Outcome] = {}

    def form(self, mixed: bool) -> Acceleration:
        """See how each parameter is used in a pass of each mode, and store it to suit.

        The passes differ in size, so that a table's rows cannot be taken for the samples.
        """
        uses = _Uses()
        for mode, samples in zip((Mode.PREDICT, Mode.TRAIN), self.batch_sizes[0]):
            uses.samples = samples
            autograd = torch.set_grad_enabled(mode is Mode.TRAIN)
            with autograd, self._seeded(), self.plain.loaded(self.starts[:1], mode) as model, uses:
                model.forward(self._inputs(samples))
        layout = self.network.layout
        by_name = {slot.name: uses.of[id(self.network.tensors[slot.name])] for slot in layout.parameters}
        slots = tuple(_stored_as(slot, by_name[slot.name], mixed) for slot in layout.parameters)
        deferrable = tuple(name for name, found in by_name.items() if found == [_LINEAR, _LINEAR] and not mixed)
        return Acceleration(replace(layout, parameters=slots), stacks=False, replays=False, deferrable=deferrable)

    def disagreement(self, form: Acceleration) -> str:
        """Say why the model cannot run in this form, or nothing if it can."""
        trainer = StackedTrainer(self.network, form)
        try:
            for sizes in self.batch_sizes:
                jobs = [self._job(client, size) for client, size in enumerate(sizes if form.stacks else sizes[:1])]
                local = Local(steps=1, batch_size=sizes[0])
                with self._seeded(), _WithoutDropout():
                    trained = trainer.train(jobs, self.feed, local, _RATE, wanted=lambda: True)
                for client, found in enumerate(zip(trained.losses, trained.changes() / -_RATE, trained.buffers())):
                    self._compare(_Outcome(*found), self._plain_outcome(client, sizes[client]))
            _require_close("output in eval mode", self._predictions(trainer), self._predictions(self.plain))
        except Unsupported as refusal:
            return refusal.reason
        return ""

    def replays_exactly(self, form: Acceleration) -> bool:
        """A tape calls other overloads of some operations, which must give the same bits. A CUDA graph does not."""
        limit = STACK_LIMITS[self.network.device.type].replayed_activations
        if 8 * self.network.facts.activations > limit:
            return False
        if self.network.device.type == "cuda":
            return True
        outcomes = []
        local = Local(steps=3, batch_size=3, momentum=0.5)
        for replays in (False, True):
            trainer = StackedTrainer(self.network, replace(form, replays=replays), steps_before_recording=1)
            jobs = [self._job(client, 9) for client in range(2 if form.stacks else 1)]
            try:
                with self._seeded():
                    trained = trainer.train(jobs, self.feed, local, 1e-3, wanted=lambda: True)
                    drawn = torch.get_rng_state().numpy()
            except Unsupported:
                return False
            outcomes.append(
                [array.tobytes() for array in (trained.losses, trained.changes(), trained.buffers(), drawn)]
            )
        return outcomes[0] == outcomes[1]

    def _compare(self, found: _Outcome, wanted: _Outcome) -> None:
        layout = self.network.layout
        _require_close("loss", np.array(found.loss), np.array(wanted.loss))
        # Some gradients are zero but for rounding, such as that of a bias before BatchNorm.
        floor = _TOLERANCE * float(np.linalg.norm(wanted.gradient))
        for slot, part in zip(layout.parameters, layout.segments):
            what = f"gradient of {slot.name}"
            _require_close(what, found.gradient[part], wanted.gradient[part], _GRADIENT_TOLERANCE, floor)
        for slot, part in zip(layout.buffers, layout.buffer_segments):
            _require_close(f"buffer {slot.name}", found.buffers[part], wanted.buffers[part])

    def _plain_outcome(self, client: int, size: int) -> _Outcome:
        """The gradient is read without an optimiser, since building one makes PyTorch import its compiler."""
        if (client, size) not in self._plain_outcomes:
            job = self._job(client, size)
            step = next(self.feed.steps([job.rows], [job.rng], Local(steps=1, batch_size=size)))
            with self._seeded(), _WithoutDropout(), self.plain.loaded([job.start], Mode.TRAIN) as model:
                loss, _ = self.feed.mean_loss(model.forward, step)
                model.backward(loss)
                gradient = model.take_gradients()[0].numpy()
                self._plain_outcomes[client, size] = _Outcome(loss.item(), gradient, self.network.weights().buffers)
        return self._plain_outcomes[client, size]

    def _predictions(self, trainer: Trainer) -> np.ndarray:
        with self._seeded(), trainer.loaded(self.starts[:1], Mode.PREDICT) as model, torch.no_grad(), _WithoutDropout():
            return model.forward(self._inputs(self.batch_sizes[0][0])).cpu().numpy()

    def _job(self, client: int, size: int) -> LocalJob:
        rng = stream(0, "trial rows", client)
        return LocalJob(self.starts[client], rng.integers(len(self.feed.examples), size=size), rng)

    def _inputs(self, samples: int) -> Tensor:
        return self.feed.batch(StepRows.of_one_client(self._job(0, samples).rows)).inputs

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        """Every pass draws the same numbers, and finds the user's globals as they were."""
        try:
            with seeded(stream(0, "trial"), self.network.device):
                yield
        finally:
            self.network.state.outside.restore()


def _require_close(
    what: str, found: np.ndarray, wanted: np.ndarray, tolerance: float = _TOLERANCE, floor: float = 1e-6
) -> None:
    if not np.isfinite(wanted).all():  # A buffer may be a mask.
        same = equal_entries(found, wanted) & what.startswith("buffer")
        found, wanted = np.where(same, 0, found), np.where(same, 0, wanted)
    if not np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted) + floor < np.inf:
        raise Unsupported(f"the {what} came out differently in a trial")


class _WithoutDropout(TorchFunctionMode):
    """A stack draws one mask for all its clients, so its masks are not the plain trainer's."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return args[0] if func in _DROPOUTS else func(*args, **(kwargs or {}))


_LINEAR = "as a linear layer's weight, on one row a sample"
_CONVOLUTION = "as a convolution's weight"
_OTHER = "in another way"
Use = Window | str
"""A window stands for a convolution on an image so small that only those taps meet it."""


class _Uses(TorchFunctionMode):
    """This notes each use of each parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.samples = 0
        """The pass under way has this many."""
        self.of: dict[int, list[Use]] = defaultdict(list)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, int | torch.Size | torch.dtype | torch.device):
            return result
        use: Use = _OTHER
        if func in (functional.conv2d, functional.conv3d):
            layer = Layer.of(*args, **kwargs)
            plan = layer.plan(layer.weight.shape) if layer else None
            use = (plan and plan.window) or _CONVOLUTION
        elif (
            func is functional.linear and len(args) > 1 and args[0].shape[:-1] == (self.samples,) and args[1].dim() == 2
        ):
            use = _LINEAR
        for tensor in tensors_in((*args, *kwargs.values())):
            if isinstance(tensor, nn.Parameter):
                self.of[id(tensor)].append(use if len(args) > 1 and tensor is args[1] else _OTHER)
        return result


def _stored_as(slot: Slot, uses: list[Use], mixed: bool) -> Slot:
    if not uses or _OTHER in uses or _LINEAR in uses:
        return slot
    window = uses[0] if len(set(uses)) == 1 and isinstance(uses[0], tuple) and not mixed else None
    return replace(slot, channels_last=True, window=window)
