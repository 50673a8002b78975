"""A worker's jobs are compared, tensor by tensor, with the loop that a user would write in PyTorch.

The loop takes from fedray only the weights that a job starts from, and the seeds of the model and of the shuffling.
"""

import contextlib
import functools
import itertools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from helpers import QUICK
from torch import nn
from torch.nn import functional

from fedray.accel.replay.tape import Tape
from fedray.base.determinism import pinned, seeded
from fedray.base.randomness import stream
from fedray.base.vectors import Weights
from fedray.client.job import Caller
from fedray.client.worker import Worker
from fedray.data.readers import sources
from fedray.federation.experiment import prepare
from fedray.federation.messages import Evaluate, Inspect, JobRequest, Train
from fedray.settings.loading import load

CLASSES = 3
TOLERANCE = 1e-3
"""A tensor's change may be off by this share of its norm."""
NUDGE = 3e-7
"""A weight that is off by this share of itself is off by a few roundings."""
LONG = bool(os.environ.get("FEDRAY_TEST_LONG"))


def images_and_labels(count, shape, seed):
    """Give noise with a faint pattern for each class. No two pixels are equal, so max-pooling meets no ties."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % CLASSES
    patterns = np.random.default_rng(0).uniform(-0.3, 0.3, (CLASSES, *shape))
    return (patterns[labels] + rng.uniform(-0.7, 0.7, (count, *shape))).astype(np.float32), labels


@contextlib.contextmanager
def one_row_rule(model):
    """This is fedray's departure: on a single row, BatchNorm uses its running statistics and leaves them alone.

    A single row and its gradient are also made contiguous, without which PyTorch's norms give wrong gradients.
    """

    def contiguous(tensor):
        return tensor.flatten().view(tensor.shape) if len(tensor) == 1 else tensor

    def before(layer, inputs):
        layer.was_training = layer.training
        if len(inputs[0]) == 1 and isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats:
            layer.training = False
        return contiguous(inputs[0])

    def after(layer, inputs, output):
        layer.training = layer.was_training
        return contiguous(output)

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._NormBase):
                hooks.enter_context(layer.register_forward_pre_hook(before))
                hooks.enter_context(layer.register_forward_hook(after))
        yield


def counting_replays():
    """Give a context whose value has a `call_count` of the tapes played, of those that were recorded inside it."""
    return mock.patch.object(Tape, "play", autospec=True, side_effect=Tape.play)


def logits_of(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def plain_loop(model, images, labels, rows, rng, local, pull=0.0, offsets=None):
    """Train a model in place, and give the mean loss. FedProx has a `pull`, and SCAFFOLD has `offsets` by name."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    anchors = {name: parameter.detach().clone() for name, parameter in trained.items() if pull}
    if local.optimizer == "adamw":
        optimiser = torch.optim.AdamW(trained.values(), local.lr, weight_decay=local.weight_decay)
    else:
        optimiser = torch.optim.SGD(trained.values(), local.lr, local.momentum, weight_decay=local.weight_decay)
    epochs = (torch.from_numpy(rng.permutation(rows)).split(local.batch_size) for _ in range(local.epochs or 99))
    loss_sum = samples = 0
    with one_row_rule(model):
        for batch in itertools.islice(itertools.chain.from_iterable(epochs), local.steps):
            optimiser.zero_grad()
            loss = functional.cross_entropy(logits_of(model(images[batch])), labels[batch])
            loss.backward()
            if local.clip:
                nn.utils.clip_grad_norm_(trained.values(), local.clip)
            for name, parameter in trained.items() if pull or offsets else ():
                term = pull * (parameter.detach() - anchors[name]) if pull else offsets[name].clone()
                parameter.grad = term if parameter.grad is None else parameter.grad + term
            optimiser.step()
            loss_sum += loss.item() * len(batch)
            samples += len(batch)
    return loss_sum / samples


@dataclass
class Outcome:
    """This says how a model that matched the loop was trained."""

    form: str
    """This is "stacked", "alone" or "plain"."""
    reason: str
    replays: int = 0
    fallbacks: set[str] = field(default_factory=set)
    touchy_jobs: int = 0
    """In so many jobs, a nudge of the first weights moved the loop's own result by more than the tolerance."""
    errors: list[float] = field(default_factory=list, repr=False)
    """In each job, each parameter that the loop moved was off by this share of its change."""


class Comparison:
    """One worker trains clients of the given sizes, and the loop trains each of them on a new copy of the model."""

    def __init__(self, factory, shape, sizes, settings, *, reference=None, outside=None, device="cpu"):
        """`reference` builds the loop's model where the factory's is not it. The model may keep state in `outside`."""
        self.new_model = reference or functools.partial(factory, channels=shape[-1], classes=CLASSES)
        self.outside = {} if outside is None else outside
        data = {"train": images_and_labels(sum(sizes), shape, 1)}
        data |= {split: images_and_labels(6, shape, seed) for seed, split in enumerate(("val", "test"), 2)}
        self.rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        Path("clients.json").write_text(json.dumps([rows.tolist() for rows in self.rows]))
        given = {"partition.kind": "file", "partition.path": "clients.json", "rounds": 99}
        # The settings hold these only weakly.
        self.objects = {"model.name": factory, "data.name": lambda: data}
        self.settings = load(QUICK, given, settings, self.objects)
        setup, store = prepare(self.settings, sources.load(self.settings.data))
        self.data = {split: _tensors(store.examples(split)) for split in ("train", "val")}

        inspector = Worker(device, setup, store)
        inspection = inspector.handle(Inspect(), (), Caller())
        self.worker = Worker(device, setup.with_model(inspection.facts), store, last=inspector)
        self.layout = inspection.facts.layout
        self.first = inspection.first_model
        self.acceleration = acceleration = inspection.facts.acceleration
        form = "plain" if acceleration is None else "stacked" if acceleration.stacks else "alone"
        self.outcome = Outcome(form, inspection.facts.reason)

    def play(self, rounds, own_starts=False):
        """Each round starts from the first client's last model or, with `own_starts`, each client from its own."""
        starts = [self.first] * len(self.rows)
        with pinned(1), counting_replays() as replays:
            for number in range(1, rounds + 1):
                ends = self._play_round(number, starts)
                starts = ends if own_starts else ends[:1] * len(ends)
            self._check_evaluation(starts[0])
        self.outcome.replays = replays.call_count
        return self.outcome

    def _play_round(self, number, starts):
        requests = [JobRequest(number * 100 + client, client, number, client, None) for client in range(len(starts))]
        memory = self._server_memory(number)
        ends = []
        for stack in [requests] if self.outcome.form == "stacked" else [[request] for request in requests]:
            before = dict(self.outside)
            reply = self.worker.handle(Train(stack, aggregated=False), (starts, memory), Caller())
            self.outcome.fallbacks |= reply.fallbacks
            after = dict(self.outside)
            self.outside.update(before)
            for request in stack:
                result = reply.results[request.job]
                assert not result.rejected
                start = starts[request.client]
                vectors = result.update.vectors
                ends.append(Weights(start.parameters + vectors["delta"], vectors["buffers"].copy()))
                self._check_job(request, start, ends[-1], result.train_loss, memory)
            assert self.outside == after
        return ends

    def _server_memory(self, number):
        if self.settings.algorithm.kind != "scaffold":
            return None
        rng = np.random.default_rng(number)
        return self.layout.flatten(
            {slot.name: rng.normal(0, 0.01, slot.shape).astype(np.float32) for slot in self.layout.parameters}
        )

    def _check_job(self, request, start, end, loss, memory):
        before = dict(self.outside)
        first, wanted = self._loop(request, start, memory)
        # What the worker does not send back must not have changed.
        found = {**first, **self._named(end, first), "loss": torch.tensor(loss)}
        changes = {slot.name: _distance(wanted[slot.name], first[slot.name]) for slot in self.layout.parameters}
        largest = max(changes.values())
        # A tensor whose gradient is zero but for rounding, as a bias before BatchNorm, is judged beside the others.
        limits = {
            name: TOLERANCE * max(_distance(tensor, first[name]), 0.01 * largest) + NUDGE * _distance(tensor, 0)
            for name, tensor in wanted.items()
        }
        errors = {name: _distance(found[name], tensor) for name, tensor in wanted.items()}
        wrong = {name for name in wanted if not errors[name] <= limits[name]}
        self.outcome.touchy_jobs += bool(wrong)
        # One ReLU that falls the other way is no fault. So a tensor may be as far off as a nudge takes the loop itself.
        for seed in range(12) if wrong else ():
            self.outside.update(before)
            _, nudged = self._loop(request, start, memory, torch.Generator().manual_seed(seed))
            limits |= {name: max(limits[name], 3 * _distance(nudged[name], wanted[name])) for name in wrong}
            wrong = {name for name in wrong if not errors[name] <= limits[name]}
            if not wrong:
                break
        multiples = {name: f"{errors[name] / limits[name]:.3g} times the limit" for name in sorted(wrong)}
        assert not wrong, f"{request}, {self.outcome}: {multiples}"
        self.outcome.errors += [errors[name] / change for name, change in changes.items() if change]

    def _loop(self, request, start, memory, nudging=None):
        """Give the state dict before and after a job, each with a loss."""
        model = self._loaded(start)
        first = {name: tensor.clone() for name, tensor in _state(model).items()}
        for parameter in model.parameters() if nudging else ():
            parameter.data *= 1 + NUDGE * torch.randn(parameter.shape, generator=nudging)
        model.train()
        for layer in model.modules() if self.settings.lora else ():
            if isinstance(layer, nn.modules.batchnorm._NormBase):
                layer.eval()
        offsets = None if memory is None else {k: torch.tensor(v) for k, v in self.layout.named(memory).items()}
        rng = stream(self.settings.seed, "batches", request.client, request.job)
        pull = getattr(self.settings.algorithm, "mu", 0.0)
        rows = self.rows[request.client]
        loss = plain_loop(model, *self.data["train"], rows, rng, self.settings.local, pull, offsets)
        return first | {"loss": torch.tensor(0.0)}, _state(model) | {"loss": torch.tensor(loss)}

    def _check_evaluation(self, weights):
        images, labels = self.data["val"]
        before = dict(self.outside)
        measured = self.worker.handle(Evaluate("val", range(len(labels)), in_full=False), (weights,), Caller())
        self.outside.update(before)
        with torch.no_grad():
            wanted = functional.cross_entropy(logits_of(self._loaded(weights).eval()(images.clone())), labels)
        np.testing.assert_allclose(self.worker.setup.task.results(measured.whole)["loss"], wanted, rtol=1e-4)

    def _loaded(self, weights):
        with seeded(stream(self.settings.seed, "model")):
            model = self.new_model()
        state = _state(model)
        for name, values in self._named(weights, state).items():
            state[name].copy_(values)
        return model

    def _named(self, weights, state):
        """Idle taps, which the vectors leave out, are taken from the state dict."""
        named = self.layout.named(weights.parameters, {name: tensor.numpy() for name, tensor in state.items()})
        for slot, segment in zip(self.layout.buffers, self.layout.buffer_segments):
            named[slot.name] = weights.buffers[segment].reshape(slot.shape)
        return {name: torch.tensor(values) for name, values in named.items()}


def _state(model):
    """A tensor that has two names is listed once."""
    saved = model.state_dict()
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: tensor.detach() for name, tensor in tensors if name in saved}


def _tensors(examples):
    images = examples.scaled(torch.tensor(examples.pixels[examples.rows])).movedim(-1, 1)
    return images.clone(memory_format=torch.contiguous_format), torch.tensor(examples.labels)


def _distance(tensor, other):
    """Entries that are equal count as zero, and so do those of a mask that are infinite."""
    difference = torch.where(tensor == other, 0, tensor.float() - torch.as_tensor(other).float())
    return float(difference.nan_to_num(torch.inf, 0, 0).norm())
