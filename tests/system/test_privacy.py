"""The ε that a run prints must be true of that run."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import MODELS, QUICK, blobs, model_bytes, record_of, refusal, save_blobs, train
from scipy import stats
from task_files import short_run
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

import fedray
from fedray.base.secrecy import Secret
from fedray.data.split import Split
from fedray.methods.accounting import Accountant
from fedray.methods.privacy import ClientLevel
from fedray.tasks.classification import Classification
from fedray.training import example_gradients, private
from fedray.training.feed import Feed
from fedray.training.settings import Local

LEVELS = ("client", "sample")


def flat(model):
    return parameters_to_vector(model.parameters()).detach().numpy()


def private_run(level, settings=None, **privacy):
    base = {"data": save_blobs(), "clients": 6, "clients_per_round": 3, "model": "mlp", "local.batch_size": 4}
    amount = {} if "epsilon" in privacy else {"noise": 1}
    return {**base, "privacy": {"kind": level, **amount, **privacy}, **(settings or {})}


class Idle(nn.Module):
    """No gradient reaches `idle`, so all that moves it is noise."""

    def __init__(self, channels, classes):
        super().__init__()
        self.head = nn.Linear(64, classes)
        self.idle = nn.Parameter(torch.zeros(100_000))

    def forward(self, images):
        return self.head(images.flatten(1))


@pytest.mark.parametrize("more", [{}, {"aggregator": "secure"}, {"devices.dropout": 0.9}], ids=str)
def test_a_client_level_model_has_the_noise_that_the_accountant_assumes(more):
    run = train(private_run("client", {"rounds": 9, "model": Idle, **more}, epsilon=5, clip=0.5))
    assert 4.98 < run["epsilon"] <= 5 and run.history["epsilon"].is_monotonic_increasing
    assert run["epsilon"] == Accountant.of(run["noise"], 1e-5, np.array([0.5])).epsilon(np.array([9]))
    assert run.model.idle.std().item() == pytest.approx(run["noise"] * 0.5 / 3 * 9**0.5, rel=0.02)
    assert run.history["train_loss"].isna().all() and run["epsilon_without_sampling"] > 5


def test_a_sample_level_model_has_the_noise_that_the_accountant_assumes():
    settings = {"clients": 1, "clients_per_round": 1, "model": Idle, "local.lr": 0.1, "local.batch_size": 8}
    run = train(private_run("sample", settings, epsilon=5, clip=0.5))
    assert run["epsilon"] == Accountant.of(run["noise"], 1e-5, np.array([8 / 60])).epsilon(np.array([16])) <= 5
    assert run.model.idle.std().item() == pytest.approx(0.1 * run["noise"] * 0.5 / 8 * 16**0.5, rel=0.02)


def test_each_clients_ledger_counts_the_results_that_it_sent():
    settings = private_run("sample", {"rounds": 6, "schedule": "quorum", "devices.dropout": 0.2}, epsilon=4)
    run = train(settings)
    sizes, sent = run.clients["size"].to_numpy(), run.clients["accepted"].to_numpy()
    rates, steps = np.minimum(1, 4 / sizes), sent * np.ceil(sizes / 4)
    ledgers = [Accountant.of(run["noise"], 1e-5, rates[[one]]).epsilon(steps[[one]]) for one in range(6)]
    assert 3.98 < run["epsilon"] == max(ledgers) == fedray.plan(settings).totals["epsilon"] <= 4


def test_cohorts_are_poisson_and_with_no_noise_to_speak_of_a_round_is_the_clipped_sum_over_the_expected_cohort():
    sizes = np.bincount([event.round for event in fedray.plan(private_run("client", {"rounds": 2000})).events])[1:]
    assert sizes.mean() == pytest.approx(3, abs=0.15) and sizes.var() == pytest.approx(1.5, abs=0.3)

    class Known(fedray.Attack):
        def send(self, delta, rng):
            return np.full_like(delta, 7)

    settings = {"rounds": 3, "attack": Known(clients=1)}
    first = train({**private_run("client", settings), "privacy": "none", "attack": "none", "personal": "local"})
    run = train(private_run("client", settings, noise=0.05, clip=2, repeatable=True))
    moved = flat(run.model) - flat(first.model)
    assert moved.mean() == pytest.approx(len(run.events) * 2 / len(moved) ** 0.5 / 3, rel=0.05)


def audited_epsilon(with_canary, without, delta=1e-5):
    """Give the ε that the best threshold test shows at 99.9% confidence, by Gaussian privacy (Nasr et al., 2023)."""
    threshold = (np.median(with_canary) + np.median(without)) / 2
    errors = ((without >= threshold).sum(), (with_canary < threshold).sum())
    mu = -sum(stats.norm.ppf(stats.beta.ppf(0.9995, wrong + 1, len(without) - wrong)) for wrong in errors)
    epsilons = np.linspace(0, 100, 10_001)
    deltas = stats.norm.cdf(mu / 2 - epsilons / mu) - np.exp(epsilons) * stats.norm.cdf(-mu / 2 - epsilons / mu)
    return epsilons[deltas > delta].max(initial=0)


class Canary(nn.Module):
    """Only an image whose first pixel is white has a gradient, which is far longer than the clip."""

    def __init__(self, channels, classes):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.layer.weight)

    def forward(self, images):
        logit = self.layer(100.0 * (images.flatten(1)[:, :1] > 0.9))
        return logit - logit.detach()


@pytest.mark.parametrize("fault", [None, "half the noise", "no clip"])
@pytest.mark.parametrize("level", LEVELS)
def test_an_audit_with_a_canary_stays_under_the_printed_epsilon_and_finds_faults(level, fault, monkeypatch):
    """The gradient is the same wherever the model is, so each round of one long run is a tiny run of its own."""
    if fault == "half the noise":
        real = Secret.normal
        monkeypatch.setattr(Secret, "normal", lambda secret, deviation, out: real(secret, deviation / 2, out))
    if fault == "no clip":
        monkeypatch.setattr(ClientLevel, "clipped", lambda privacy, delta, clip: {"delta": delta})
        for module in (private, example_gradients):
            monkeypatch.setattr(module, "clip_factors", lambda norms, clip: torch.ones_like(norms))

    def steps(has_canary, rounds):
        images, labels = np.zeros((4, 2, 2), np.uint8), np.arange(4) % 2
        data = {"val": (images, labels), "test": (images, labels), "train": (images.copy(), labels)}
        data["train"][0][1, 0, 0] = 255 * has_canary
        seen = []

        class Watching(fedray.ServerOptimiser):
            def direction(self, delta, state):
                seen.append(float(delta[0]))
                return delta

        privacy = {"kind": level, "noise": 1, "clip": 0.1, "repeatable": True}
        settings = {"clients": 2, "partition": "iid", "privacy": privacy, "server": Watching, "seed": int(has_canary)}
        settings |= {"rounds": rounds, "evaluate.every": rounds, "runtime.accelerate": False, "data.scale": [0, 255]}
        if level == "sample":
            settings["clients"] = 1
        return train(settings, model=Canary, data=data)["epsilon"], np.array(seen)

    printed, _ = steps(True, rounds=1)
    measured = audited_epsilon(steps(True, 500)[1], steps(False, 500)[1])
    assert printed / 3 < measured < printed if fault is None else measured > printed


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(9, 6), nn.LayerNorm(6), nn.Linear(6, 3)

    def forward(self, inputs):
        return self.head(self.norm(self.embedding((inputs.flatten(1)[:, :7].abs() * 9).long() % 9)).mean(1))


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.wide, self.head = (
            nn.Linear(8, 4),
            nn.LayerNorm(4),
            nn.Linear(4, 300),
            nn.Linear(300, 3),
        )

    def forward(self, images):
        return self.head(self.wide(self.norm(self.inner(images.flatten(1, 2)))[:, :2]).tanh().mean(1))


def convolutional():
    first = [nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(4, 6, (2, 3), (1, 2), (1, 2), 2, groups=2), nn.Tanh(), nn.Conv2d(6, 40, 2, 2, bias=False)]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(80, 3))


def adapted():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0", "6"], modules_to_save=["8"], init_lora_weights=False)
    return peft.get_peft_model(convolutional(), config)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("may_batch", [True, False], ids=["batched", "one at a time"])
@pytest.mark.parametrize("build", [convolutional, Sequence, Tokens, adapted], ids=lambda build: build.__name__)
def test_each_examples_clipped_gradient_is_opacuss(build, may_batch):
    from opacus import GradSampleModule

    torch.manual_seed(0)
    model, inputs, labels = build(), torch.randn(6, 2, 8, 8), torch.arange(6) % 3
    reference = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    cross_entropy(reference(inputs), labels, reduction="sum").backward()
    wanted = torch.cat([p.grad_sample.flatten(1) for p in reference.parameters() if p.requires_grad], dim=1)
    norms = wanted.norm(dim=1)
    clip = norms.median().item()
    wanted *= (clip / norms).clamp(max=1)[:, None]

    for layer in model.modules():  # Opacus cannot follow this, and fedray must.
        layer.inplace = True
    examples = Split(inputs.numpy(), np.arange(6), labels.numpy())
    feed = Feed(Classification(), examples, examples.values, lambda batch: batch, torch.device("cpu"))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = private.PrivateGradients(model, parameters, feed, private.Noising(clip, 1, Secret.drawn(), may_batch))
    for rows in [*np.arange(6)[:, None], np.arange(6)]:
        totals = {parameter: torch.zeros_like(parameter) for parameter in parameters}
        gradients.add_clipped(rows, np.random.default_rng(0), Local(), totals, 1)
        torch.testing.assert_close(parameters_to_vector(totals.values()), wanted[rows].sum(0), rtol=1e-3, atol=1e-5)
    assert gradients.may_batch == (may_batch and build is not Tokens)


def test_a_model_that_mixes_a_batchs_examples_is_given_them_apart():
    class Centred(nn.Module):
        def __init__(self, channels, classes):
            super().__init__()
            self.head = nn.Linear(64, classes)

        def forward(self, images):
            return self.head((2 * images - images.mean(0)).flatten(1))

    settings = private_run("sample", {"model": Centred}, repeatable=True)
    together, apart = (train({**settings, "runtime.accelerate": on}) for on in (True, False))
    np.testing.assert_allclose(flat(together.model), flat(apart.model), atol=1e-5)


@pytest.mark.parametrize("level", LEVELS)
def test_only_the_key_redraws_the_noise_and_a_stopped_run_resumes_to_the_same_bytes(level):
    tracked = {"tracking.enabled": True, "tracking.report": True} if level == "client" else {}
    settings = private_run(level, {"rounds": 4, "output": "first", **tracked}, epsilon=8)

    def copy_and_go_on(record):
        if record["round"] == 2:
            shutil.copytree("first", "stopped", ignore=shutil.ignore_patterns("mlflow.json", ".*"))

    run = train({**settings, "runtime.checkpoint_seconds": 0 if level == "client" else None}, on_round=copy_and_go_on)
    assert record_of(fedray.resume("stopped", {"tracking.enabled": False}, quiet=True)) == record_of(run)
    again = fedray.run("first/config.yaml", {"output": "again", "tracking.enabled": False}, quiet=True)
    assert model_bytes(again) != model_bytes(run)

    key = Path("first/checkpoint/key").read_bytes()
    forms = [key, key.hex().encode(), str(Secret(key).seed).encode()]
    holders = {path.name for path in Path().rglob("*") if path.is_file() and any(f in path.read_bytes() for f in forms)}
    assert holders == {"key"} and Path("first/checkpoint/key").stat().st_mode & 0o77 == 0
    sent = {path.name for path in Path("runs").rglob("*")}
    assert ("result.json" in sent) == bool(tracked) and not sent & {"key", "clients.csv", "report.html", "details.json"}
    Path("first/checkpoint/key").unlink()
    with pytest.raises(fedray.InputError, match="cannot go on without it"):
        fedray.resume("first", quiet=True)


@pytest.mark.parametrize("level", LEVELS)
def test_a_resume_spends_past_the_budget_only_when_asked(level):
    run = train(private_run(level, epsilon=3))
    with pytest.raises(fedray.InputError, match="past the budget of 3") as caught:
        fedray.resume(run.folder, {"rounds": 8}, quiet=True)
    allowed = float(str(caught.value).rpartition("=")[2].rstrip("."))
    longer = fedray.resume(run.folder, {"rounds": 8, "privacy.epsilon": allowed}, quiet=True)
    assert longer["noise"] == run["noise"] and allowed - 0.011 < longer["epsilon"] <= allowed


def test_a_plan_shows_the_noise_and_a_study_can_trade_epsilon_for_accuracy(capsys):
    fedray.plan(private_run("client", epsilon=3)).show()
    assert "ε = 3 at δ = 1e-05 for each client, with noise" in " ".join(capsys.readouterr().out.split())
    study = {"base": {**QUICK, **private_run("client")}, "space": {"privacy.noise": {"low": 0.5, "high": 2}}}
    trials = fedray.tune({**study, "objectives": ["val_accuracy", "epsilon"], "trials": 3, "output": "out"}).trials
    assert trials.sort_values("privacy.noise")["epsilon"].is_monotonic_decreasing


UNSOUND = [
    {"algorithm": "elastic"},
    {"selection": "oort"},
    {"task.loss": "balanced"},
    {"model": f"{MODELS}:normed"},
    {"model.name": "cnn", "model.norm": "batch"},
    {"runtime.clock": "wall", "runtime.actors": 1},
]
UNSOUND_FOR = {
    "client": [
        *({"schedule": kind} for kind in ("quorum", "fedasync", "fedbuff")),
        *({"algorithm": kind} for kind in ("scaffold", "feddyn", "fednova")),
        *({"weighting": kind} for kind in ("size", "fedvg")),
        *({"availability": "daily"}, {"aggregator": "median"}, {"attack": "alie"}, {"lora.aggregate": "exact"}),
    ],
    "sample": [{"algorithm": "moon"}, {"local.sam": 0.1}, {"personal": "fedrep"}],
}


@pytest.mark.parametrize("level", LEVELS)
def test_what_is_unsound_is_refused_by_name(level):
    for settings in UNSOUND + UNSOUND_FOR[level]:
        base = private_run(level)
        base.pop("model")
        message = refusal({**base, **settings})
        assert "privacy" in message and level in message, settings
        assert next(iter(settings)).partition(".")[0] in message, settings


@pytest.mark.parametrize(
    ("level", "settings"),
    [
        ("client", {"model": "cnn", "compression": "topq", "server": "adam", "privacy.clip": "adaptive"}),
        ("client", {"model": "cnn", "personal": "fedbn", "algorithm": "moon"}),
        ("client", {"model": "cnn", "lora.rank": 2, "schedule": {"kind": "timeout", "seconds": 0.2}}),
        ("sample", {"model": "cnn", "algorithm": "scaffold", "weighting": "fedvg", "local.flip": True}),
        ("sample", {"model": "cnn", "lora.rank": 2, "schedule": "fedasync", "local.optimizer": "adamw"}),
        *((level, task) for level in LEVELS for task in ("regression", "text", "language", "segmentation")),
    ],
    ids=str,
)
def test_what_is_sound_runs(level, settings):
    settings = {**short_run(settings), "rounds": 1} if isinstance(settings, str) else {"data": save_blobs(), **settings}
    run = train({"clients": 3, "privacy.kind": level, "privacy.noise": 0.5, **settings})
    assert run["epsilon"] > 0 and np.isfinite(run["test_loss"])


@pytest.mark.parametrize("level", LEVELS)
def test_a_private_run_learns(level):
    data = {"train": blobs(3000), "val": blobs(60, seed=1), "test": blobs(60, seed=2)}
    crowd = {"clients": 100, "clients_per_round": 50} if level == "client" else {"clients": 2}
    privacy = {"kind": level, "epsilon": 8, "clip": 0.3, "repeatable": True}
    run = train({"model": "linear", "partition": "iid", "privacy": privacy, "rounds": 4, **crowd}, data=data)
    assert run["test_accuracy"] > 0.9 and json.loads((run.folder / "model.json").read_text())["privacy"] == level


def test_a_forward_pass_that_changes_its_parameters_is_refused():
    def renormed(channels, classes):
        model = Tokens()
        model.embedding.max_norm = 1.0
        return model

    with pytest.raises(fedray.InputError, match="changes its own parameters"):
        train(private_run("sample"), model=renormed)


def test_a_personal_model_that_diverges_gets_no_private_update_rejected_and_mixed_precision_runs():
    run = train(
        private_run(
            "sample", {"personal": {"kind": "ditto", "lam": 1e30, "epochs": 5}, "runtime.precision": "bfloat16"}
        )
    )
    assert set(run.events["status"]) == {"accepted"}
