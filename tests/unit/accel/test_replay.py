"""A replayed step against the model's own code, to the bit."""

import random

import numpy as np
import pytest
import sample_models
import torch
from helpers import record_of, save_blobs, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import fedray
from fedray.accel.stack import Stack
from fedray.accel.trial import probe
from fedray.models import catalogue

DEVICES = [0, pytest.param(1, marks=pytest.mark.cuda)]


def dropping(channels, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64 * channels, 32), nn.Dropout(), nn.Linear(32, classes))


RUNS = {
    "deferred": ("mlp", {"local.lr_schedule": "cosine", "partition": "iid"}),
    "async": ("mlp", {"schedule": "fedbuff", "clients_per_round": 10, "clients": 10, "partition": "iid"}),
    "scaffold": ("cnn", {"algorithm": "scaffold", "weighting": "fedvg", "local.flip": True}),
    "momentum": ("lenet", {"algorithm": "fedprox", "local.momentum": 0.9, "local.weight_decay": 0.01}),
    "adamw": (sample_models.Token, {"local.optimizer": "adamw", "local.lr": 0.001, "local.clip": 0.5}),
    "dropout": (dropping, {"algorithm": "feddyn"}),
    "mixed": ("cnn", {"runtime.precision": "bfloat16"}),
    "lora": ("cnn", {"lora.rank": 2}),
}


@pytest.mark.parametrize("gpus", DEVICES)
@pytest.mark.parametrize("name", RUNS)
def test_replay_changes_no_byte(name, gpus, monkeypatch):
    backward, passes = Stack.backward, []
    monkeypatch.setattr(Stack, "backward", lambda *args: passes.append(1) or backward(*args))
    model, settings = RUNS[name]
    base = {"data": save_blobs(counts=(120, 24, 24)), "clients": 6, "rounds": 8, "local.batch_size": 4}
    records, counts = [], []
    for replay in (False, True):
        passes.clear()
        chosen = {**base, **settings, "runtime.replay": replay, "runtime.gpus_per_actor": gpus}
        run = train({**chosen, "model": model}) if isinstance(model, str) else train(chosen, model=model)
        records.append(record_of(run))
        counts.append(len(passes))
    assert records[0] == records[1]
    assert counts[1] < 0.8 * counts[0]


@pytest.mark.parametrize("gpus", DEVICES)
def test_recordings_that_outlive_a_run_change_no_byte(gpus, monkeypatch):
    backward, passes = Stack.backward, []
    monkeypatch.setattr(Stack, "backward", lambda *args: passes.append(1) or backward(*args))
    base = {"data": save_blobs(counts=(120, 24, 24)), "clients": 6, "rounds": 6, "runtime.gpus_per_actor": gpus}
    arrays = dict(np.load(base["data"]))
    np.savez("multi.npz", **arrays | {k: np.eye(3, dtype=int)[v.ravel()] for k, v in arrays.items() if "labels" in k})
    changes = [
        {"algorithm": "fedprox"},
        {"algorithm.kind": "fedprox", "algorithm.mu": 0.5, "local.epochs": 2, "local.lr": 0.01},
        {"algorithm": "scaffold"},
        {"algorithm": "scaffold", "data": "multi.npz", "partition": "iid"},
        {"local.momentum": 0.5},
        {"local.momentum": 0.9},
        {"local.momentum": 0.9, "local.weight_decay": 0.1},
    ]

    def run(change):
        passes.clear()
        return record_of(train({**base, "local.batch_size": 4, **change})), len(passes)

    alone = list(map(run, changes))
    with fedray.warm():
        together = list(map(run, changes))
    assert [record for record, _ in together] == [record for record, _ in alone]
    assert together[1][1] < alone[1][1] / 2


class Drawing(sample_models.Wrapped):
    def before(self, x):
        return x * torch.rand(())


class Copying(sample_models.Wrapped):
    def before(self, x):
        return x * torch.rand(8).to(x.device)


@pytest.mark.cuda
@pytest.mark.parametrize("model", [Drawing, Copying])
def test_a_step_that_needs_the_cpu_is_not_captured(model):
    base = {"data": save_blobs(), "clients": 2, "rounds": 4, "local.batch_size": 4, "runtime.gpus_per_actor": 1}
    first, second = (record_of(train({**base, "runtime.replay": on}, model=model)) for on in (False, True))
    assert first == second


RNG = np.random.default_rng(0)


class Clipping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / max(1, np.abs(grad.numpy()).max() / 1e9)


class Odd(nn.Module):
    """Each habit shows only rarely or late, or behind a head of zeros, so that its numbers hardly give it away."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.linear, self.head = habit, nn.Linear(64, 8), nn.Linear(8, 3)
        self.calls, self.rng, self.skip = 0, np.random.default_rng(0), nn.Sequential(nn.Linear(8, 8), nn.Dropout(1e-4))
        self.register_buffer("first", torch.empty(0), persistent=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        h, habit = self.linear(x.flatten(1)), self.habit
        self.calls += habit == "counts"
        if habit == "sets a buffer once" and self.training and not len(self.first):
            self.first = h.detach().mean(0)
        rare = {
            "counts": lambda: self.calls > 1000,
            "draws": lambda: random.random() < 1e-9,
            "draws from its own": lambda: self.rng.random() < 1e-9,
            "draws from its file's": lambda: RNG.random() < 1e-9,
            "draws on batches of four": lambda: self.training and len(x) == 4 and random.random() < 0.5,
            "branches": lambda: x.max() > 100,
            "reads": lambda: x.numpy().max() > 100,
            "selects": lambda: len(x[x > 100]),
        }
        changes = {
            "reads in backward": Clipping.apply,
            "draws again in a checkpoint": lambda h: checkpoint(self.skip, h, use_reentrant=False),
            "is complex": lambda h: torch.fft.irfft(torch.fft.rfft(h) ** 2),
            "has a loss of its own": lambda h: h * nn.functional.mse_loss(h, h.sin()),
        }
        return self.head(changes.get(habit, torch.tanh)(h)) * (2 if rare.get(habit, bool)() else 1)


@pytest.mark.parametrize(
    "habit",
    [
        *("counts", "draws", "draws from its own", "draws from its file's", "branches", "reads", "selects"),
        *("sets a buffer once", "reads in backward", "draws again in a checkpoint", "is complex"),
    ],
)
def test_a_model_whose_python_matters_is_never_replayed(habit):
    assert not probe(Odd(habit), (1, 8, 8), 3, frozen_statistics=False, mixed=False).replayable


@pytest.mark.parametrize("habit", ["none", "draws on batches of four", "has a loss of its own"])
def test_what_passes_the_rehearsal_changes_no_byte(habit, capfd):
    assert probe(Odd(habit), (1, 8, 8), 3, frozen_statistics=False, mixed=False).replayable
    base = {"data": save_blobs(), "clients": 2, "rounds": 4, "local.batch_size": 4}
    runs = [train({**base, "runtime.replay": on}, model=lambda channels, classes: Odd(habit)) for on in (False, True)]
    assert record_of(runs[0]) == record_of(runs[1]) and "resized" not in capfd.readouterr().err


def test_resnet_is_stacked_only_for_a_gpu():
    model = catalogue.resnet("resnet18", 1, 3)
    layouts = [probe(model, (1, 28, 28), 3, False, False, on_cpu) for on_cpu in (True, False)]
    assert [(layout.stackable, layout.replayable) for layout in layouts] == [(False, True), (True, True)]
