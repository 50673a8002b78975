"""Whole runs against a second, plain implementation of each method, which takes only the timeline from fedray."""

import copy
import itertools
import json
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import MODELS, QUICK, model_bytes, save_blobs, train
from safetensors.torch import save_file
from sample_models import normed
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector as flat
from torch.nn.utils import vector_to_parameters

import fedray
from fedray.data.readers import sources
from fedray.settings.loading import load
from fedray.storage.checkpoints import Checkpoints
from fedray.training.feed import Feed

EPOCHS, LR = 3, 0.1


class Textbook:
    def __init__(self, run, model):
        self.settings, self.model = load(run.folder / "config.yaml"), model
        self.data = {
            name: (torch.from_numpy(s.pixels[s.rows]).movedim(-1, 1) / 127.5 - 1, torch.from_numpy(s.labels))
            for name, s in sources.load(self.settings.data).splits.items()
        }
        self.rows = json.loads((run.folder / "partition.json").read_text())
        self.x, self.buffers = (
            flat(model.parameters()).detach(),
            torch.cat([model[1].running_mean, model[1].running_var]),
        )
        self.own, self.residuals = (defaultdict(lambda: torch.zeros_like(self.x)) for _ in range(2))
        self.c = torch.zeros_like(self.x)

    def load(self, x, buffers):
        model = copy.deepcopy(self.model)
        vector_to_parameters(x.clone(), model.parameters())
        model[1].running_mean, model[1].running_var = buffers.clone().chunk(2)
        return model

    def job(self, client, x, buffers):
        settings, kind, rho = self.settings, self.settings.algorithm.kind, self.settings.local.momentum
        images, labels = (tensor[self.rows[client]] for tensor in self.data["train"])
        probe = self.load(x, buffers)
        omega = 0.05 * flat(torch.autograd.grad(probe(images).square().mean(), probe.parameters())).abs()
        w, velocity, steps, carried = x, 0, 0, 0
        for _ in range(EPOCHS):
            model = self.load(w, buffers)
            gradient = flat(torch.autograd.grad(cross_entropy(model(images), labels), model.parameters()))
            added = {
                "fedprox": 0.5 * (w - x),
                "scaffold": self.c - self.own[client],
                "feddyn": 0.01 * (w - x + self.own[client]),
            }
            velocity, carried = rho * velocity + gradient + added.get(kind, 0), rho * carried + 1
            w, steps, buffers = (
                w - LR * velocity,
                steps + carried,
                torch.cat([model[1].running_mean, model[1].running_var]),
            )
        message = -(w - x) / (steps * LR) - self.c if kind == "scaffold" else w - x + self.residuals[client]
        sent = message
        if settings.compression.kind != "none":
            kept = torch.zeros_like(x).scatter(0, message.abs().topk(math.ceil(0.2 * len(x))).indices, 1)
            sent = kept * (
                message if settings.compression.kind == "topq" else message.sign() * message.abs()[kept > 0].mean()
            )
            self.residuals[client] = (message - sent) * settings.compression.error_feedback
        self.own[client] = self.own[client] + sent
        delta = -steps * LR * (sent + self.c) if kind == "scaffold" else sent
        rebuilt = self.load(x + delta, buffers)
        gradients = torch.autograd.grad(
            cross_entropy(rebuilt(self.data["guide"][0]), self.data["guide"][1]), rebuilt.parameters()
        )
        scores = {"size": len(labels), "uniform": 1, "fedvg": 1 / (np.mean([g.abs().sum() for g in gradients]) + 1e-8)}
        return {
            "delta": delta,
            "buffers": buffers,
            "score": float(scores[settings.weighting.kind]),
            "steps": steps,
            "omega": omega,
        }

    def average(self, jobs):
        def mean(value):
            return sum(job["score"] * value(job) for job in jobs) / sum(job["score"] for job in jobs)

        kind, sizes = self.settings.algorithm.kind, np.array([len(rows) for rows in self.rows])
        shares = sizes / sizes.sum() if self.settings.weighting.kind == "size" else [1 / len(sizes)] * len(sizes)
        self.c = sum(float(shares[client]) * memory for client, memory in self.own.items())
        delta = mean(lambda job: job["delta"] * job["discount"]) + (self.c if kind == "feddyn" else 0)
        if kind == "fednova":
            delta = mean(lambda job: job["steps"]) * mean(lambda job: job["delta"] / job["steps"])
        if kind == "elastic":
            parts = mean(lambda job: job["omega"]).split([p.numel() for p in self.model.parameters()])
            delta = delta * torch.cat([1.5 - part / part.max() for part in parts])
        self.x, self.buffers = self.x + delta, mean(lambda job: job["buffers"])

    def play(self, events):
        schedule, versions, waiting = self.settings.schedule, [(self.x, self.buffers)], []
        accepted = events[events["status"] == "accepted"].to_dict("records")
        for event, following in itertools.pairwise([*accepted, {"round": None}]):
            start = versions[-1 - event["staleness"]]
            waiting.append(job := {**self.job(event["client"], *start), "discount": (1 + event["staleness"]) ** -0.5})
            if schedule.kind == "fedasync":
                recent = np.mean([one["score"] for one in waiting[-self.settings.cohort :]])
                m = min(1, 0.6 * job["discount"] * job["score"] / float(recent))
                self.x, self.buffers = (
                    (1 - m) * self.x + m * (start[0] + job["delta"]),
                    (1 - m) * self.buffers + m * job["buffers"],
                )
            elif (
                len(waiting) == schedule.buffer if schedule.kind == "fedbuff" else following["round"] != event["round"]
            ):
                self.average(waiting)
                waiting = []
            else:
                continue
            versions.append((self.x, self.buffers))


def small_run(settings):
    torch.manual_seed(0)
    model = normed(1, 3)
    save_file(model.state_dict(), "start.safetensors")
    base = {"data": save_blobs(), "clients": 5, "clients_per_round": 4, "rounds": 3, "model.name": f"{MODELS}:normed"}
    local = {"local.epochs": EPOCHS, "local.lr": LR, "local.batch_size": 64, "model.weights": "start.safetensors"}
    return fedray.run(QUICK, {**base, **local, **settings}), model


TOPQ, BINARY = {"kind": "topq", "q": 0.2}, {"kind": "binary", "q": 0.2}
PROX, QUORUM = {"kind": "fedprox", "mu": 0.5}, {"kind": "quorum", "fraction": 0.5}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": PROX, "weighting": "fedvg", "compression": TOPQ, "schedule": QUORUM},
        {"compression": {**BINARY, "error_feedback": False}, "devices.dropout": 0.2},
        {"algorithm": "scaffold", "local.momentum": 0.5},
        {"algorithm": "scaffold", "compression": TOPQ, "weighting": "fedvg", "schedule": QUORUM},
        {"algorithm": "feddyn", "compression": TOPQ},
        {"algorithm": "fednova", "local.momentum": 0.5, "weighting": "uniform"},
        {"algorithm": "elastic", "weighting": "fedvg"},
        {"schedule": "fedasync", "algorithm": PROX, "weighting": "fedvg", "compression": BINARY},
        {"schedule": {"kind": "fedbuff", "buffer": 5}, "weighting": "size", "compression": TOPQ, "devices.sigma": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("accelerate", [True, False], ids=["accelerated", "plain"])
def test_a_run_equals_the_textbook(settings, accelerate, capsys):
    run, model = small_run({**settings, "runtime.accelerate": accelerate})
    printed = capsys.readouterr()
    assert ("several clients at once" if accelerate else "plain PyTorch") in printed.out
    assert "ran on plain PyTorch" not in printed.err
    textbook = Textbook(run, model)
    textbook.play(run.events)
    wanted = textbook.load(textbook.x, textbook.buffers).state_dict()
    for name, found in run.model.state_dict().items():
        if found.is_floating_point():
            torch.testing.assert_close(found, wanted[name], rtol=1e-3, atol=2e-5)
    assert run.model[1].num_batches_tracked.dtype == torch.int64


def saved(run):
    return Checkpoints(run.folder / "checkpoint", None).load(pytest.fail)


@pytest.mark.parametrize("kind", ["topq", "binary"])
def test_what_was_sent_plus_the_residual_is_what_was_trained(kind):
    whole, compressed = (saved(train({"clients": 1, "rounds": 1, "compression": c})) for c in ("none", kind))
    residual = compressed[1].get(0)
    assert np.abs(residual).max() > 1e-3
    np.testing.assert_allclose(
        compressed[0].model.weights.parameters + residual, whole[0].model.weights.parameters, atol=1e-6
    )


def test_the_servers_control_variate_is_the_mean_of_the_clients():
    run = train({"algorithm": "scaffold", "compression": TOPQ, "schedule": QUORUM, "devices.dropout": 0.2, "rounds": 4})
    state, clients = saved(run)
    sizes = [len(rows) for rows in json.loads((run.folder / "partition.json").read_text())]
    accepted = set(run.events.query("status == 'accepted'")["client"])
    assert accepted == {client for client in range(20) if clients.get(client) is not None} != set(run.events["client"])
    mean = sum(sizes[client] / sum(sizes) * clients.get(client) for client in accepted)
    np.testing.assert_allclose(state.model.memory, mean, atol=1e-6)


def test_a_mu_of_zero_is_fedavg():
    assert model_bytes(train({"algorithm": {"kind": "fedprox", "mu": 0}})) == model_bytes(train())


@pytest.mark.parametrize("accelerate", [True, False], ids=["accelerated", "plain"])
def test_one_full_batch_step_is_centralised_gradient_descent(accelerate):
    settings = {"model": "mlp", "local.batch_size": 5000, "rounds": 3, "runtime.accelerate": accelerate}
    federated, central = (train({**settings, "clients": n, "clients_per_round": n}).model for n in (7, 1))
    torch.testing.assert_close(federated.state_dict(), central.state_dict(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "reaches"),
    [
        ({}, False),
        ({"algorithm": "scaffold"}, True),
        ({"algorithm": "scaffold", "local.momentum": 0.5}, True),
        ({"algorithm": {"kind": "feddyn", "alpha": 1}}, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("accelerate", [True, False], ids=["accelerated", "plain"])
def test_drift_on_unequal_quadratic_clients(settings, reaches, accelerate, monkeypatch):
    """Client 0 has 10 samples of `(w - 0)² / 2`, and client 1 has 30 of `4 (w - 1)² / 2`: the optimum is 12 / 13."""

    def quadratic(logits, second, class_counts):
        return (1 + 3 * second) * (logits[..., 0] - second).square() / 2

    def constant(channels, classes):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Hardshrink(9), torch.nn.Linear(64, classes))

    def batch(feed, step):
        return real_batch(feed, step)._replace(targets=torch.tensor(step.rows >= 10).float())

    real_batch = Feed.batch
    monkeypatch.setattr(Feed, "batch", batch)
    monkeypatch.setattr(Feed, "losses", staticmethod(quadratic))
    Path("partition.json").write_text(json.dumps([list(range(10)), list(range(10, 40))]))
    base = {"data": save_blobs(counts=(40, 12, 12)), "partition": {"kind": "file", "path": "partition.json"}}
    base["runtime.accelerate"] = accelerate
    run = train({**base, "rounds": 40, "local.steps": 15, "evaluate.every": 99, **settings}, model=constant)
    error = abs(run.model[2].bias[0].item() - 12 / 13)
    assert error < 1e-3 if reaches else error > 0.05


CHOICES = {
    "schedule": ["sync", {"kind": "timeout", "seconds": 0.25}, "quorum", "fedasync", "fedbuff"],
    "algorithm": ["fedavg", "fedprox", "scaffold", "feddyn", "fednova", "elastic"],
    "compression": ["none", "topq", "binary"],
    "weighting": [
        "size",
        "uniform",
        "fedvg",
        {"kind": "fedvg", "granularity": "layer", "norm": "spectral", "blend": 0.5},
    ],
    "server": ["sgd", "momentum", "adam", "yogi", "adagrad"],
    "lora": [None, {"rank": 2}, {"rank": 2, "freeze_a": True}],
}


@pytest.mark.parametrize("sections", list(itertools.combinations(CHOICES, 2)), ids="+".join)
def test_every_pair_trains_or_is_refused_by_name(sections):
    base = {"data": save_blobs(), "clients": 4, "model": f"{MODELS}:normed"}
    for pair in itertools.product(*(CHOICES[section] for section in sections)):
        settings = dict(zip(sections, pair))
        rounds_only = settings.get("algorithm") in ("scaffold", "feddyn", "fednova", "elastic")
        unsound = settings.get("schedule") in ("fedasync", "fedbuff") and rounds_only
        if unsound or (pair[0] == "fedasync" and settings.get("server", "sgd") != "sgd"):
            with pytest.raises(fedray.InputError) as caught:
                train({**base, **settings})
            assert all(name in str(caught.value) for name in (*pair, "Use "))
        else:
            run = train({**base, **settings})
            assert math.isfinite(run["test_loss"]) and (run.model[1].running_var >= 0).all(), settings


@pytest.mark.parametrize(
    "settings",
    [{}, {"compression": "topq"}, {"runtime.precision": "bfloat16", "model": f"{MODELS}:odd_widths"}],
    ids=["plain", "topq", "bfloat16"],
)
def test_a_diverging_client_is_rejected_and_named(settings, capsys, monkeypatch):
    real_batch = Feed.batch

    def poisoned(feed, step):
        batch = real_batch(feed, step)
        if len(feed.examples) > 1000:  # Only the training split is that large.
            batch.inputs[torch.from_numpy(step.rows == 7)] = torch.nan
        return batch

    monkeypatch.setattr(Feed, "batch", poisoned)
    run = train({"clients": 4, "partition": "iid", **settings})
    [bad] = [c for c, rows in enumerate(json.loads((run.folder / "partition.json").read_text())) if 7 in rows]
    assert run.events.query("status == 'rejected'")[["client", "weight"]].to_numpy().tolist() == [[bad, 0]] * 2
    assert f"rejected client {bad}," in capsys.readouterr().err
    assert saved(run)[1].get(bad) is None and math.isfinite(run["test_loss"])


@pytest.mark.parametrize("settings", [{"local.lr": 1e12}, {"server.lr": 1e30}])
def test_a_diverging_run_says_what_to_lower(settings):
    with pytest.raises(fedray.RunError, match=next(iter(settings))):
        train({"model": "mlp", "rounds": 50, **settings})


@pytest.mark.parametrize(
    "option",
    [
        {"local.flip": True},
        {"local.crop": 1},
        {"model.norm": "group"},
        {"runtime.precision": "bfloat16"},
        {"local.lr_decay": 0.9},
        {"partition.label_noise": 0.1},
    ],
    ids=str,
)
def test_an_option_changes_the_run_and_it_still_learns(option):
    base = {"data": save_blobs(counts=(300, 24, 24)), "clients": 3, "partition.kind": "iid", "rounds": 5}
    run = train({**base, **option})
    assert model_bytes(run) != model_bytes(train(base)) and run["test_accuracy"] > 0.9


def test_the_best_round_is_tested_as_it_was():
    run = train({"rounds": 8, "evaluate.test": True, "local.lr": 0.4})
    best = run.history.loc[run.history["val_accuracy"].idxmax()]
    assert (run["best_round"], run["best_test_loss"]) == (best["round"], best["test_loss"])
