"""Whole runs give the same bytes with replay on and off."""

import numpy as np
import pytest
import sample_models
import torch
from helpers import record_of, save_blobs, train
from torch import nn

import fedray
from fedray.accel.stack import Stack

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
