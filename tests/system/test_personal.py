"""Personal models and local methods, against textbook loops that take only the timeline from fedray."""

import copy
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MODELS, ROOT, blobs, cli, model_bytes, record_of, refusal, save_blobs, train, write_devices
from safetensors.torch import load_file, save_file
from sample_models import normed
from task_files import patients, saved, short_run
from torch.nn.functional import cosine_similarity, cross_entropy

import fedray
from fedray.data.readers import sources
from fedray.settings.loading import load

EPOCHS, LR = 3, 0.1
LOCAL_LAYERS = {"fedbn": "1.", "fedper": "8.", "fedrep": "8.", "keep": "5.", "local": ""}
CLOSE = {"rtol": 1e-3, "atol": 2e-5}


def floats(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items() if tensor.is_floating_point()}


class Textbook:
    def __init__(self, run, model):
        self.settings, self.model = load(run.folder / "config.yaml"), model
        self.data = {
            name: (torch.from_numpy(s.pixels[s.rows]).movedim(-1, 1) / 127.5 - 1, torch.from_numpy(s.labels))
            for name, s in sources.load(self.settings.data).splits.items()
        }
        self.rows = json.loads((run.folder / "partition.json").read_text())
        self.kind = self.settings.personal.kind
        self.x = floats(model)
        self.local = [name for name in self.x if self.kind in LOCAL_LAYERS and name.startswith(LOCAL_LAYERS[self.kind])]
        self.own, self.previous = {}, {}
        for _, events in run.events.query("status == 'accepted'").groupby("round"):
            self.play(events["client"].tolist())

    def loaded(self, state):
        model = copy.deepcopy(self.model)
        model.load_state_dict(state, strict=False)
        return model

    def descend(self, client, state, epochs=EPOCHS, extra=lambda model, images: 0, trains=lambda name: True):
        images, labels = (tensor[self.rows[client]] for tensor in self.data["train"])
        model = self.loaded(state)
        trained = [parameter for name, parameter in model.named_parameters() if trains(name)]
        for _ in range(epochs):
            before = copy.deepcopy(model)
            gradients = torch.autograd.grad(cross_entropy(model(images), labels) + extra(model, images), trained)
            if radius := self.settings.local.sam:
                norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
                for parameter, gradient in zip(before.parameters(), gradients):
                    parameter.data += radius * gradient / norm
                gradients = torch.autograd.grad(cross_entropy(before(images), labels), before.parameters())
            for parameter, gradient in zip(trained, gradients):
                parameter.data -= LR * gradient
        return floats(model)

    def pull(self, model, images):
        return 0.7 / 2 * sum((tensor - self.x[name]).square().sum() for name, tensor in model.named_parameters())

    def contrast(self, client):
        def term(model, images):
            # The copy keeps this second pass from moving the running statistics.
            twin = torch.func.functional_call(copy.deepcopy(model[:-1]), dict(model[:-1].named_parameters()), images)
            states = (self.x, self.previous.get(client, self.x))
            a, b = (cosine_similarity(twin, self.loaded(state).eval()[:-1](images).detach()) / 0.5 for state in states)
            return -5 * (a.exp() / (a.exp() + b.exp())).log().mean()

        return term

    def job(self, client):
        start = self.x | self.own.get(client, {}) if self.local else self.x
        if self.kind == "ditto":
            self.own[client] = self.descend(client, self.own.get(client, self.x), extra=self.pull)
        if self.kind == "fedrep":
            start = self.descend(client, start, epochs=2, trains=lambda name: name in self.local)
            return self.descend(client, start, trains=lambda name: name not in self.local)
        if "oon" in self.settings.algorithm.kind:
            self.previous[client] = self.descend(client, start, extra=self.contrast(client))
            return self.previous[client]
        return self.descend(client, start)

    def play(self, clients):
        ends = [self.job(client) for client in clients]
        for client, end in zip(clients, ends) if self.local else ():
            self.own[client] = {name: end[name] for name in self.local}
        sizes = np.array([len(self.rows[client]) for client in clients])
        mean = {name: sum(float(s) * end[name] for s, end in zip(sizes / sizes.sum(), ends)) for name in self.x}
        self.x = mean | {name: self.x[name] for name in self.local}

    def of_client(self, client):
        return self.descend(client, self.x, epochs=2) if self.kind == "finetune" else self.x | self.own.get(client, {})


def small_run(settings):
    torch.manual_seed(0)
    model = normed(1, 3)
    save_file(model.state_dict(), "start.safetensors")
    base = {"data": save_blobs(), "clients": 5, "clients_per_round": 4, "rounds": 3, "model.name": f"{MODELS}:normed"}
    local = {"local.epochs": EPOCHS, "local.lr": LR, "local.batch_size": 64, "model.weights": "start.safetensors"}
    return train({**base, **local, "devices.dropout": 0.2, **settings}), model


def check_against_textbook(settings):
    run, model = small_run(settings)
    assert (run.events["status"] == "lost").any()
    textbook = Textbook(run, model)
    torch.testing.assert_close(floats(run.model), textbook.x, **CLOSE)
    owners = pd.read_csv(run.folder / "splits.csv").query("split == 'test'")["client"].to_numpy(int)
    images, labels = textbook.data["test"]
    losses = np.empty(len(labels))
    for client in range(5):
        wanted = textbook.of_client(client)
        torch.testing.assert_close(floats(run.client_model(client)), wanted, **CLOSE)
        own = owners == client
        outputs = textbook.loaded(wanted).eval()(images[own]).detach()
        losses[own] = cross_entropy(outputs, labels[own], reduction="none")
        assert run.clients["test_loss"][client] == pytest.approx(losses[own].mean(), rel=1e-3)
    assert run["test_client_loss"] == pytest.approx(losses.mean(), rel=1e-3)
    assert run["worst_tenth_accuracy"] == run.clients["test_accuracy"].min()


KINDS = {
    "none": {},
    "fedbn": {},
    "fedper": {},
    "fedrep": {"epochs": 2},
    "ditto": {"lam": 0.7},
    "finetune": {"epochs": 2},
    "local": {},
    "keep": {"names": "5"},
}


@pytest.mark.parametrize("accelerate", [True, False], ids=["accelerated", "plain"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_personalisation_equals_the_textbook(kind, accelerate):
    check_against_textbook({"personal": {"kind": kind, **KINDS[kind]}, "runtime.accelerate": accelerate})


def example(name):
    return f"{ROOT / 'pipelines' / name}"


@pytest.mark.parametrize("kind", ["moon", example("own_moon.py:Moon")], ids=["built in", "example"])
def test_moon_equals_the_textbook(kind):
    check_against_textbook({"algorithm": {"kind": kind, "mu": 5}})


def test_fedsam_equals_the_textbook_and_takes_twice_the_compute():
    check_against_textbook({"local.sam": 0.3})
    devices = {"devices": {"latency_seconds": 0, "upload_mbps": 1e15, "download_mbps": 1e15}}
    plain, doubled = (fedray.plan({**devices, **more}).totals["sim_seconds"] for more in ({}, {"local.sam": 0.1}))
    assert doubled == pytest.approx(2 * plain)


def test_the_fedlc_example_is_the_calibrated_loss():
    own, built_in = (
        small_run(settings)[0]
        for settings in ({"algorithm": example("own_fedlc.py:FedLC")}, {"task.loss": "calibrated"})
    )
    torch.testing.assert_close(floats(own.model), floats(built_in.model), **CLOSE)


@pytest.mark.parametrize("name", ["own_moon", "own_fedlc", "own_selection", "own_server"])
def test_an_example_is_short_and_learns(name, monkeypatch):
    runs = []
    real_run = fedray.run
    quick = {"runtime.actors": 0, "tracking.enabled": False, "tracking.report": False}
    monkeypatch.setattr(fedray, "run", lambda settings: runs.append(real_run(settings, quick, quiet=True)))
    runpy.run_path(example(f"{name}.py"), run_name="__main__")
    assert len(Path(example(f"{name}.py")).read_text().splitlines()) < 40 and runs[0]["test_auc"] > 0.7


def test_exact_lora_averages_the_clients_merged_models():
    settings = {"model": "mlp", "clients": 3, "rounds": 1, "local.epochs": 9, "local.lr": 0.3, "data": save_blobs()}
    # With nothing travelling, each client's model after one round is the one that it would have sent.
    alone = train({**settings, "lora.rank": 2, "personal": "local"})
    shares = alone.clients["size"] / alone.clients["size"].sum()
    merged = [floats(alone.client_model(client)) for client in range(3)]
    wanted = {name: sum(share * own[name] for share, own in zip(shares, merged)) for name in merged[0]}
    exact, mean = (train({**settings, "lora": {"rank": 2, "aggregate": kind}}) for kind in ("exact", "mean"))
    torch.testing.assert_close(floats(exact.model), wanted, atol=1e-6, rtol=1e-5)
    assert (floats(mean.model)["fc1.weight"] - wanted["fc1.weight"]).abs().max() > 1e-5
    assert exact["bytes_up"] == mean["bytes_up"]
    assert exact["bytes_down"] - mean["bytes_down"] == 3 * 4 * 3 * 2 * (64 + 200 + 200 + 200)


def test_local_tensors_count_in_no_byte_total():
    def bytes_of_a_job(settings):
        plan = fedray.plan({"data": save_blobs(), "model": f"{MODELS}:normed", "clients": 1, "rounds": 1, **settings})
        return plan.totals["bytes_up"], plan.totals["bytes_down"]

    whole = 4 * (36 + 8 + 444 + 39 + 9)
    assert bytes_of_a_job({}) == bytes_of_a_job({"personal": "ditto"}) == (whole, whole)
    assert bytes_of_a_job({"personal": "fedbn"}) == (whole - 4 * 17,) * 2
    assert bytes_of_a_job({"personal": "fedper"}) == (whole - 4 * 39,) * 2
    assert bytes_of_a_job({"personal": "local"}) == (0, 0)


def test_the_server_side_sees_nothing_of_local_tensors():
    class Spy(fedray.Weighting):
        def score(self, update):
            named = update.layout.named(update.delta)
            assert not named["head.weight"].any() and named["fc2.weight"].any()
            return 1

    class Drifting(fedray.ServerOptimiser):
        def direction(self, delta, state):
            return delta + 0.001

    settings = {"model": "mlp", "personal": "fedper", "weighting": Spy, "compression": {"kind": "topq", "q": 0.2}}
    moved, first = train({**settings, "server": Drifting}), train({"model": "mlp", "personal": "local"})
    assert moved.model.head.weight.equal(first.model.head.weight)


@pytest.mark.parametrize("kind", ["fedper", "ditto", "finetune"])
def test_the_best_round_keeps_each_clients_own_model_through_a_resume(kind):
    settings = {"model": "mlp", "personal": kind, "clients": 6, "clients_per_round": 3, "task.metrics": [worsening]}
    settings |= {"evaluate.best_by": "client_worsening", "data": save_blobs(counts=(120, 60, 60))}
    whole = train({**settings, "rounds": 4})
    assert whole["best_round"] < 3
    early = train({**settings, "rounds": whole["best_round"]})
    resumed = fedray.resume(train({**settings, "rounds": 3}).folder, {"rounds": 4}, quiet=True)
    assert record_of(resumed) == record_of(whole)
    assert resumed["best_test_client_loss"] == early["test_client_loss"] != whole["test_client_loss"]
    for client in range(6):
        torch.testing.assert_close(floats(resumed.client_model(client, best=True)), floats(early.client_model(client)))


def worsening(labels, probabilities):
    return probabilities[range(len(labels)), labels].mean()


worsening.lower_is_better = True


def test_a_site_takes_its_own_model_away():
    frame = patients(300)
    run = train({"data": saved(frame), "partition": "site", "personal": "fedper"})
    assert sorted(path.name for path in (run.folder / "personal").glob("*.safetensors")) == [
        f"{number}-{site}.safetensors" for number, site in enumerate(("graz", "lyon", "oslo"))
    ]
    assert set(load_file(run.folder / "personal/2-oslo.safetensors")) == {"head.weight", "head.bias"}
    tested = pd.read_csv(run.folder / "predictions.csv").query("site == 'oslo'")
    new = saved(frame.loc[tested["row"]], "new.csv")
    np.testing.assert_allclose(run.predict(new, client="oslo")["ill"], tested["ill"], atol=1e-6)
    listed = pd.read_csv(run.folder / "clients.csv").set_index("name")
    assert listed["test_accuracy"]["oslo"] == pytest.approx((tested["label"] == tested["prediction"]).mean())
    assert listed["test_accuracy"]["oslo"] == pytest.approx(run.details["sites"]["oslo"]["test_accuracy"])
    assert "Did you mean oslo" in cli("predict", run.folder, new, "--client", "olso", status=2).stderr
    with pytest.raises(fedray.InputError, match="--client"):
        run.predict(new)


def test_rows_are_dealt_in_the_clients_own_shares_of_each_class():
    run = train({"data": save_blobs(counts=(600, 60, 300)), "clients": 4, "partition.alpha": 0.2, "model": "linear"})
    dealt = pd.read_csv(run.folder / "splits.csv").query("split == 'test'")
    counts = pd.crosstab(dealt["client"].astype(int), dealt["row"] % 3).reindex(range(4), fill_value=0)
    assert (
        np.abs(counts.to_numpy() - np.array(json.loads((run.folder / "class_counts.json").read_text())) / 2).max() < 1
    )
    assert run["test_client_loss"] == run["test_loss"]


def test_a_site_that_does_not_train_counts_in_the_global_score_alone():
    frame = patients(300)
    frame["split"] = np.where(frame["site"] == "graz", "test", np.resize(["train", "train", "val", "test"], 300))
    settings = {"data": saved(frame), "partition": "site"}
    for more in ({}, {"personal": "ditto"}):
        run = train({**settings, **more})
        tested = pd.read_csv(run.folder / "predictions.csv")
        assert run["test_client_accuracy"] == tested.query("site != 'graz'").eval("label == prediction").mean()
    with pytest.raises(fedray.InputError, match="none to train on: graz"):
        train({**settings, "personal": "fedper"})


def test_a_clients_scanner_shows_its_training_and_its_test_images_alike():
    images, labels = blobs(60)
    seen = {True: set(), False: set()}

    def watched(channels, classes):
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, classes))
        flat = lambda batch: [round(float(image.mean()), 4) for image in batch if image.std() < 1e-5]  # noqa: E731
        model.register_forward_pre_hook(lambda layer, given: seen[layer.training].update(flat(given[0])))
        return model

    data = {split: (np.full_like(images, 200), labels) for split in ("train", "val", "test")}
    train({"clients": 3, "partition": {"kind": "iid", "shift": 1}}, data=data, model=watched)
    assert len(seen[True]) == 3 and seen[True] == seen[False]


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("regression", {"personal": "fedrep", "local.sam": 0.05}),
        ("text", {"personal": "fedper", "algorithm": "moon"}),
        ("language", {"personal": "ditto", "lora": {"rank": 2, "aggregate": "exact"}, "model": f"{MODELS}:Talker"}),
        ("segmentation", {"personal": "fedper", "partition.shift": 0.5, "tracking.report": True}),
        ("table", {"personal": "finetune", "tracking.report": True, "selection": "oort", "clients_per_round": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_task_scores_each_client(task, settings):
    run = train({**short_run(task), **settings})
    rows, losses = run.clients.query("test_rows > 0")[["test_rows", "test_loss"]].to_numpy().T
    assert losses.min() <= run["test_client_loss"] + 1e-9 and run["test_client_loss"] <= losses.max() + 1e-9
    assert rows.sum() == len(pd.read_csv(run.folder / "predictions.csv"))


def test_a_step_of_ones_own_keeps_tensors_of_any_kind_and_is_clipped_and_corrected():
    class Counting(fedray.Algorithm):
        def correction(self, work):
            return fedray.Correction(pull=0.5)

        def step(self, step):
            step.optimizer.zero_grad()
            loss = cross_entropy(step.model(step.inputs), step.targets)
            loss.backward()
            step.optimizer.step()
            return loss

        def end(self, step):
            jobs = step.state.get("jobs", torch.zeros(0, dtype=torch.int8))
            step.state["jobs"] = torch.cat([jobs, jobs.new_tensor([step.client])])
            Path(f"client-{step.client}").write_text(str(step.state["jobs"].tolist()))

    settings = {"model": "mlp", "clients": 3, "local.clip": 0.1, "runtime.accelerate": False}
    run = fedray.resume(train({**settings, "algorithm": Counting}).folder, {"rounds": 3}, quiet=True)
    built_in = train({**settings, "rounds": 3, "algorithm": {"kind": "fedprox", "mu": 0.5}})
    torch.testing.assert_close(floats(run.model), floats(built_in.model))
    assert run.history["train_loss"].tolist() == pytest.approx(built_in.history["train_loss"].tolist())
    assert Path("client-2").read_text() == "[2, 2, 2]"


def test_state_on_a_methods_object_is_refused():
    class Hoarding(fedray.Algorithm):
        _last: dict = {}

        def end(self, step):
            self._last[step.client] = step.tensors()

    class Turns(fedray.Selection):
        taken: list = []

        def choose(self, clients, count):
            self.taken.append(clients.round)
            return clients.available[:count]

    for settings, attribute in (({"algorithm": Hoarding}, "_last"), ({"selection": Turns}, "taken")):
        with pytest.raises(fedray.InputError, match=f"changed its own {attribute}"):
            train({"model": "linear", **settings})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"personal": "fedbn", "model": "mlp"}, "needs normalisation layers"),
        ({"personal": "fedper", "model": "linear"}, "Use personal=local"),
        ({"personal": {"kind": "keep", "names": ["haed"]}}, "no tensor that trains has haed"),
        ({"personal": "local", "schedule": "fedasync"}, "schedule: fedasync needs the clients to share a model"),
        ({"lora": {"aggregate": "exact"}, "personal": {"kind": "keep", "names": "lora_B"}}, "every adapter to travel"),
        ({"selection": "oort", "clients": 10}, "has no choice"),
        ({"availability": {"kind": "daily", "day_seconds": 0.01}}, "no client stays online"),
    ],
)
def test_what_cannot_work_is_refused_before_training(settings, cause):
    assert cause in refusal(settings)


CHOICES = {
    "personal": ["fedbn", "fedper", "fedrep", "ditto", "finetune", "local"],
    "algorithm": [{"kind": "fedprox", "mu": 1}, "scaffold", "fednova", "elastic", "moon"],
    "local.sam": [0.1],
    "lora": [{"rank": 2}, {"rank": 2, "aggregate": "exact"}],
    "selection": ["power_of_choice", "oort"],
    "availability": [{"kind": "daily", "day_seconds": 2, "share": 0.8}],
    "partition.shift": [0.5],
    "schedule": [{"kind": "quorum", "fraction": 0.5}, "fedasync", "fedbuff"],
    "compression": [{"kind": "topq", "q": 0.2}],
    "weighting": ["fedvg"],
    "server": ["momentum"],
}
NEW = list(CHOICES)[:7]


@pytest.mark.parametrize("section", NEW)
def test_in_every_pair_each_choice_changes_the_result_or_the_pair_is_refused_by_name(section):
    base = {"data": save_blobs(), "clients": 6, "clients_per_round": 3, "rounds": 4, "model": f"{MODELS}:normed"}
    base |= {"runtime.accelerate": False, "local.batch_size": 5, "evaluate.every": 9}
    results = {}

    def result(settings):
        if str(settings) not in results:
            results[str(settings)] = train({**base, **settings})["test_client_loss"]
        return results[str(settings)]

    later = list(CHOICES)[NEW.index(section) + 1 :]
    for first in ({section: choice} for choice in CHOICES[section]):
        for second in ({other: choice} for other in later for choice in CHOICES[other]):
            try:
                both = result(first | second)
            except fedray.InputError as error:
                names = [key.removeprefix("local.") for key in (*first, *second)]
                kinds = [value["kind"] if "kind" in str(value) else value for value in (first | second).values()]
                assert all(name in str(error) or str(kind) in str(error) for name, kind in zip(names, kinds)), error
                continue
            assert min(abs(both - result(first)), abs(both - result(second))) > 1e-7, first | second


def test_ditto_leaves_the_global_model_as_fedavg_has_it():
    settings = {"model": f"{MODELS}:noisy", "data": save_blobs(), "clients": 3, "compression": "topq"}
    assert model_bytes(train({**settings, "personal": "ditto"})) == model_bytes(train(settings))


def test_a_number_means_the_site_of_that_number_even_in_a_folder_without_its_checkpoint():
    run = train({"personal": "local", "model": "linear"}, data={"clients": {n: blobs(30, seed=n) for n in (1, 2, 10)}})
    wanted = load_file(run.folder / "personal/0-01.safetensors")
    shutil.rmtree(run.folder / "checkpoint")
    for name in (1, "1", "01"):
        torch.testing.assert_close(fedray.Run(run.folder).client_model(name).state_dict(), wanted)
    with pytest.raises(fedray.InputError, match="no client is the site '0'"):
        run.client_model(0)


def test_a_policy_does_not_pick_clients_that_are_always_late_for_ever():
    settings = {**write_devices([9] * 3 + [1] * 5, 8), "data": save_blobs(counts=(64, 24, 24)), "model": "linear"}
    settings |= {"schedule": {"kind": "timeout", "seconds": 2}, "clients_per_round": 3, "rounds": 20}
    run = train({**settings, "selection": {"kind": "power_of_choice", "candidates": 8}})
    assert run.history["accepted"][5:].mean() > 1.5


def test_a_step_that_bypasses_the_optimiser_cannot_ignore_its_keys():
    class Idle(fedray.Algorithm):
        def step(self, step):
            return step.task_loss

    with pytest.raises(fedray.InputError, match="never calls step"):
        train({"model": "linear", "algorithm": Idle, "local.momentum": 0.9})
