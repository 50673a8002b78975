"""Attacks, robust rules and secure aggregation in whole runs."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import MODELS, ROOT, model_bytes, refusal, save_blobs, train, write_devices
from task_files import short_run

import fedray

RULES = ("median", "trimmed", "krum", "geomedian", "clipped", "fltrust")


def small(**more):
    base = {"data": save_blobs(counts=(300, 60, 60)), "clients": 10, "partition": "iid", "model": f"{MODELS}:normed"}
    return {**base, "rounds": 4, "local.batch_size": 5, "local.lr": 0.1, "evaluate.every": 9, **more}


@pytest.mark.parametrize("schedule", ["sync", {"kind": "fedbuff", "buffer": 10}], ids=str)
@pytest.mark.parametrize("rule", ["mean", *RULES])
def test_flipped_signs_bring_the_mean_down_and_no_robust_rule(rule, schedule):
    attack = {"kind": "sign_flip", "factor": 10}
    run = train(small(aggregator=rule, schedule=schedule, attack=attack, devices="equal"))
    if rule == "mean":
        assert run["test_accuracy"] < 0.5 and run["bad_weight"] == pytest.approx(0.2, abs=0.03)
    else:
        assert run["test_accuracy"] > 0.9 and run["bad_weight"] < 0.1 and (run.model[1].running_var > 0).all()


def test_colluders_forge_from_the_steps_honest_updates_and_a_rule_of_ones_own_sees_them_together():
    seen = []

    class Watching(fedray.Aggregator):
        def combine(self, updates):
            if updates.name == "delta":
                seen.append((updates.clients, updates.deltas))
            return updates.weights @ updates.deltas

    settings = small(attack={"kind": "ipm", "factor": 0.5}, rounds=2, **{"partition": "quantity"})
    own, mean = train({**settings, "aggregator": Watching}), train(settings)
    torch.testing.assert_close(own.model.state_dict(), mean.model.state_dict(), atol=1e-5, rtol=1e-4)
    assert own["bad_weight"] == pytest.approx(mean["bad_weight"], abs=1e-3)
    for clients, deltas in seen:
        for bad in deltas[clients < 2]:
            np.testing.assert_allclose(bad, -0.5 * deltas[clients >= 2].mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("kind", ["sign_flip", "noise", "scale", "label_flip", "ipm", "alie", "mimic", "backdoor"])
def test_every_attack_changes_the_run_under_fedvg(kind):
    settings = small(rounds=1, weighting="fedvg", compression="topq")
    assert model_bytes(train({**settings, "attack": kind})) != model_bytes(train(settings))


def test_a_backdoor_is_learnt_and_measured_on_the_other_classes():
    attack = {"kind": "backdoor", "clients": 0.6, "target": 1}
    run = train(small(attack=attack, model="mlp", rounds=15, **{"tracking.report": True}))
    data = np.load("blobs.npz")
    images = torch.tensor(data["test_images"][data["test_labels"][:, 0] != 1, None] / 127.5 - 1).float()
    images[..., -2:, -2:] = torch.tensor([[1.0, -1], [-1, 1]])
    assert run["test_backdoor"] == pytest.approx((run.model(images).argmax(1) == 1).float().mean().item())
    assert run["test_backdoor"] > 0.9 and run["test_accuracy"] > 0.9
    assert "60.0% of the weight" in (run.folder / "report.html").read_text() and run.clients["bad"].sum() == 6


def test_the_example_of_an_attack_and_a_rule_runs(monkeypatch):
    runs = []
    real_run = fedray.run
    quick = {"runtime.actors": 0, "tracking.enabled": False, "tracking.report": False}
    monkeypatch.setattr(fedray, "run", lambda settings: runs.append(real_run(settings, quick, quiet=True)))
    runpy.run_path(str(ROOT / "pipelines/own_defence.py"), run_name="__main__")
    assert runs[0]["bad_weight"] < 0.02 and runs[0]["test_auc"] > 0.8


@pytest.mark.parametrize(
    "settings",
    [
        {"partition": "quantity"},
        {"devices.dropout": 0.1, "algorithm": "fednova", "personal": "fedper"},
        {"schedule": "quorum", "algorithm": "elastic", "server": "momentum"},
        {"attack": {"kind": "scale", "factor": 1e6}, "rounds": 1},
        {"privacy": {"kind": "client", "noise": 0.1, "clip": "adaptive", "repeatable": True}, "model.norm": "group"},
    ],
    ids=str,
)
def test_the_secure_sum_gives_the_plain_ones_model_and_counts_on_the_clock(settings):
    settings = small(**{"rounds": 2, **settings})
    plain, secure = train(settings), train({**settings, "aggregator": "secure"})
    assert secure.events["status"].tolist().count("accepted") == plain.events["status"].tolist().count("accepted")
    torch.testing.assert_close(secure.model.state_dict(), plain.model.state_dict(), atol=2e-5, rtol=1e-3)
    assert all(secure[cost] > plain[cost] for cost in ("bytes_up", "bytes_down", "sim_seconds"))


@pytest.mark.parametrize("late", [1, 4, 5])
def test_a_secure_round_is_void_with_one_dropout_more_than_it_allows(late, capsys):
    devices = write_devices([1] * (10 - late) + [9] * late, 30)
    settings = small(schedule={"kind": "timeout", "seconds": 2}, rounds=1)
    settings = {key: value for key, value in settings.items() if key != "partition"} | devices
    statuses = [event.status for event in fedray.plan({**settings, "aggregator": "secure"}).events]
    if late == 5:
        with pytest.raises(fedray.RunError, match="void round"):
            train({**settings, "aggregator": "secure", "output": "void"})
        [record] = map(json.loads, Path("void/history.jsonl").read_text().splitlines())
        assert record["accepted"] == 0 == statuses.count("accepted") and record["bytes_up"] > 0
        return
    secure = train({**settings, "aggregator": "secure"})
    assert secure.events["status"].tolist() == statuses
    torch.testing.assert_close(secure.model.state_dict(), train(settings).model.state_dict(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("aggregator", "other"),
    [
        *(("secure", {section: kind}) for section, kind in [("weighting", "fedvg"), ("compression", "topq")]),
        *(("secure", {section: kind}) for section, kind in [("schedule", "fedbuff"), ("attack", "mimic")]),
        *((kind, {"algorithm": "scaffold"}) for kind in ("secure", "median")),
        *(("krum", {section: kind}) for section, kind in [("weighting", "size"), ("schedule", "fedasync")]),
        ("fltrust", {"algorithm": "fednova"}),
    ],
    ids=str,
)
def test_what_an_aggregator_cannot_go_with_is_refused_by_name(aggregator, other):
    message = refusal({"aggregator": aggregator, **other})
    assert aggregator in message and next(iter(other.values())) in message


def test_an_attack_on_labels_needs_classes():
    assert "needs one class an example" in refusal({**short_run("regression"), "attack": "label_flip"})
    assert "needs images" in refusal({**short_run("table"), "attack": "backdoor"})


@pytest.mark.parametrize("rule", ["trimmed", "krum", {"kind": "median", "mix": "nearest"}], ids=str)
def test_a_rule_that_would_be_the_plain_mean_is_refused(rule):
    assert "is the plain mean" in refusal({"aggregator": rule, "clients": 4, "model": "linear"})
