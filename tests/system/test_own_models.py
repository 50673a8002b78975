"""Users' models train as PyTorch would train them, whatever their habits."""

import copy
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, model_bytes, record_of, save_blobs, train
from plain_loop import Comparison
from safetensors.torch import load_file
from sample_models import normed
from torch import nn
from torch.nn import functional

import fedray

SEEN = {"steps": 0}


class Base(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(64 * channels, 12)
        self.head = nn.Linear(12, classes)

    def between(self, features):
        return features

    def forward(self, images):
        return self.head(self.between(self.body(images.flatten(1)).tanh()))


def compared(factory, settings=None, sizes=(21, 18, 13, 9, 5), rounds=3):
    """Check each job against a plain loop, and give how the model ran."""
    return Comparison(factory, (8, 8, 1), sizes, {"local.batch_size": 4, **(settings or {})}, outside=SEEN).play(rounds)


def small(**settings):
    return {"data": save_blobs(), "clients": 3, "local.batch_size": 4, **settings}


def steps_of(run):
    """Give each accepted job's number of steps."""
    sizes = np.array(list(map(len, json.loads((run.folder / "partition.json").read_text()))))
    return -(-sizes[run.events["client"]] // 4)


def test_an_ordinary_model_stacks_and_replays():
    outcome = compared(Base, rounds=7)
    assert outcome.form == "stacked" and outcome.replays and not outcome.fallbacks


class Pruned(Base):
    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.head.weight.register_hook(lambda gradient: gradient * (torch.arange(12) % 2))


def test_a_hook_on_a_parameter_fires():
    moved = train(small(), model=Pruned).model.head.weight != Pruned(1, 3).head.weight
    assert moved[:, 1::2].all() and not moved[:, ::2].any()


class Listed(Base):
    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.gain = nn.Parameter(torch.ones(12))
        self.gains = [self.gain]

    def between(self, features):
        return features * self.gains[0]


class MaxNorm(Base):
    """One client's head stays under the limit, and the heads of five together would not."""

    def between(self, features):
        return features * (2 / self.head.weight.norm()).clamp(max=1)


class MaxNormInPlace(Base):
    def between(self, features):
        self.head.weight.data *= (2 / self.head.weight.data.norm()).clamp(max=1)
        return features


class CentredInPairs(Base):
    def between(self, features):
        return features - features.mean(1, keepdim=True) if len(features) == 2 else features


class SizeInASet(Base):
    def between(self, features):
        return 2 * features if features.size(0) in {1, 2} else features


class ClippedOnTheWayBack(Base):
    def between(self, features):
        if self.training:
            features.register_hook(lambda gradient: functional.normalize(gradient, dim=(0, 1)) / 20)
        return features


class Codebook(Base):
    """A wide linear layer gets eight rows that are not the samples."""

    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.register_buffer("codes", torch.randn(8, 400))
        self.decode = nn.Linear(400, 400)

    def between(self, features):
        keys = self.decode(self.codes)[:, :12]
        return (features @ keys.T).softmax(1) @ keys


class LearntCodebook(Codebook):
    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.learnt = nn.Embedding(8, 400)

    def between(self, features):
        return features + self.decode(self.learnt.weight)[:, :12].mean(0).sin()


class HookedInItsFirstStep(Base):
    is_hooked = False

    def between(self, features):
        if not self.is_hooked:
            self.head.weight.register_hook(lambda gradient: gradient / 2)
            self.is_hooked = True
        return features


class FrozenFromItsThirdStep(Base):
    steps = 0

    def between(self, features):
        self.steps += 1
        if self.steps == 2:
            self.body.requires_grad_(False)
        return features


class WithTeacher(Base):
    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)

    def between(self, features):
        if self.training:
            self.teacher.weight.data.lerp_(self.head.weight.data, 0.1)
        return features + self.teacher(features).sum(1, keepdim=True)


@pytest.mark.parametrize(
    "model",
    [
        *(Pruned, Listed, MaxNorm, MaxNormInPlace, CentredInPairs, SizeInASet, ClippedOnTheWayBack, Codebook),
        *(HookedInItsFirstStep, FrozenFromItsThirdStep, WithTeacher),
    ],
)
def test_each_client_trains_as_it_would_in_a_plain_loop(model):
    assert compared(model).touchy_jobs == 0


def test_weight_decay_leaves_the_gradient_of_a_layer_on_learnt_rows_alone():
    outcome = compared(LearntCodebook, {"local.weight_decay": 0.5})
    assert (outcome.form, outcome.touchy_jobs) == ("alone", 0)


def instance_normed(channels, classes):
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(channels, 6, 3), nn.InstanceNorm2d(6, affine=True), nn.Conv2d(6, 6, 3, groups=2)]
    return nn.Sequential(*convolutions, nn.BatchNorm2d(6, affine=False), nn.Flatten(), nn.Linear(96, classes))


class ChannelsAsRows(nn.Module):
    """Of a single image whose channels lie last in memory, BatchNorm gets a view that is not contiguous."""

    def __init__(self, channels, classes):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(channels, 5, 5)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(80, classes)

    def forward(self, images):
        return self.head(self.norm(self.conv(images).flatten(0, 1)).reshape(-1, 80))


@pytest.mark.parametrize("model", [instance_normed, ChannelsAsRows])
def test_a_last_batch_of_one_image_is_right_when_it_is_run_and_when_it_is_replayed(model):
    outcome = compared(model, sizes=(5, 1), rounds=8)
    assert outcome.replays and not outcome.fallbacks and not outcome.touchy_jobs


class NormedThenTokens(nn.Module):
    """The gradient reaches the norm with its channels last. The mean of a normalised channel is always zero."""

    def __init__(self, channels, classes):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(channels, 6, 3)
        self.norm = nn.InstanceNorm2d(6)
        self.head = nn.Linear(6, classes)

    def forward(self, images):
        return self.head((self.norm(self.conv(images)).flatten(2).mT + 1).mean(1))


@pytest.mark.parametrize("accelerate", [True, False])
def test_the_gradient_through_a_norm_of_one_image_is_right(accelerate):
    run = train(small(rounds=1, **{"local.batch_size": 1, "runtime.accelerate": accelerate}), model=NormedThenTokens)
    torch.testing.assert_close(run.model.conv.weight, NormedThenTokens(1, 3).conv.weight)


class RarelyOdd(Base):
    def between(self, features):
        if len(features) == 1:
            features.register_hook(lambda gradient: -gradient)
        return features


def test_a_branch_that_no_trial_took_falls_back_in_the_real_step():
    outcome = compared(RarelyOdd)
    assert (outcome.form, outcome.fallbacks) == ("alone", {"the model uses register_hook"})
    assert outcome.replays


def styled(channels, classes):
    norm = nn.InstanceNorm2d(4, track_running_stats=True)
    return nn.Sequential(nn.Conv2d(channels, 4, 3), norm, nn.Flatten(), nn.Linear(144, classes))


@pytest.mark.parametrize("accelerate", [True, False])
def test_under_lora_instance_norm_keeps_its_statistics(accelerate):
    settings = small(**{"lora.rank": 2, "runtime.accelerate": accelerate})
    with fedray.warm():
        first, second = (train(settings, model=styled) for _ in range(2))
    assert record_of(first) == record_of(second)
    assert second.model[1].running_mean.tolist() == [0] * 4 and second.model[1].running_var.tolist() == [1] * 4


class WarmingUp(Base):
    def between(self, features):
        SEEN["steps"] += self.training
        return features * min(1, 0.5 + SEEN["steps"] // 10 / 10)


def test_a_counter_in_a_dictionary_counts_every_step_and_nothing_else():
    SEEN["steps"] = 0
    run = train(small(rounds=6), model=WarmingUp)
    assert SEEN["steps"] == steps_of(run).sum()
    SEEN["steps"] = 0
    compared(WarmingUp)


class Tallying(Base):
    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.register_buffer("tallies", torch.tensor([5, 7]))

    def between(self, features):
        if self.training:
            self.tallies += torch.tensor([1, len(features)])
        return features


def test_an_integer_buffer_goes_on_counting_from_round_to_round():
    run = train(small(rounds=3, partition="iid"), model=Tallying)
    assert run.model.tallies.tolist() == [5 + 3 * 5, 7 + 3 * 20]


class Causal(Base):
    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.register_buffer("mask", torch.ones(3, 3).tril().log())
        self.register_buffer("constants", torch.tensor([1.0, 0.1, 1 / 3, 1e-30]))
        self.register_buffer("precise", torch.tensor([0.1], dtype=torch.float64))
        self.register_buffer("large", torch.tensor([2**40 + 1]))

    def between(self, features):
        tokens = features.unflatten(1, (3, 4))
        return ((tokens @ tokens.mT + self.mask).softmax(2) @ tokens).flatten(1)


@pytest.mark.parametrize("more", [{}, {"weighting": "fedvg"}, {"schedule": "fedasync"}, {"runtime.accelerate": False}])
def test_constant_buffers_keep_every_bit_even_a_mask_of_infinities(more):
    run = train(small(clients=7, rounds=3, **more), model=Causal)
    assert (run.events["status"] != "rejected").all()
    for name, first in Causal(1, 3).named_buffers():
        assert run.model.get_buffer(name).equal(first), name


class WeightDropout(Base):
    def forward(self, images):
        weight = functional.dropout(self.body.weight, 0.3, self.training)
        return self.head(functional.linear(images.flatten(1), weight, self.body.bias).tanh())


def test_dropout_on_weights_draws_as_in_the_plain_trainer():
    runs = [train(small(rounds=4, **{"runtime.accelerate": on}), model=WeightDropout) for on in (True, False)]
    torch.testing.assert_close(*(run.model.state_dict() for run in runs))
    assert runs[0]["test_accuracy"] == 1


class RowByRow(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        torch.manual_seed(0)
        self.rows = nn.LSTM(8 * channels, 10, batch_first=True)
        self.head = nn.Linear(10, classes)

    def forward(self, images):
        return self.head(self.rows(images[:, 0])[0][:, -1])


def test_an_lstm_trains_without_a_warning(capfd):
    with warnings.catch_warnings(action="error", category=UserWarning):
        compared(RowByRow)
        train(small(rounds=4), model=RowByRow)
    assert capfd.readouterr().err.count("resize") == 0


EDITED = """
from torch import nn

class Model(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.body, self.head = nn.Linear(64, 8), nn.Linear(8, classes)
        {}

    def forward(self, x):
        return self.head(self.body(x.flatten(1)).tanh())
"""


def test_a_resume_looks_at_a_model_whose_code_has_changed(capsys):
    Path("edited_model.py").write_text(EDITED.format(""))
    run = fedray.run(QUICK, small(model="edited_model:Model"))
    assert "several clients at once" in capsys.readouterr().out
    before = load_file(run.folder / "model.safetensors")
    Path("edited_model.py").write_text(EDITED.format("self.head.weight.register_hook(lambda gradient: 0 * gradient)"))
    del sys.modules["edited_model"]
    fedray.resume(run.folder, {"rounds": 4})
    assert "since the model has hooks" in capsys.readouterr().out
    after = load_file(run.folder / "model.safetensors")
    assert after["head.weight"].equal(before["head.weight"]) and not after["body.weight"].equal(before["body.weight"])


class NormedOverPatches(Base):
    """One sample gives BatchNorm four rows."""

    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.norm = nn.BatchNorm1d(3)

    def between(self, features):
        return self.norm(features.reshape(-1, 3)).reshape(-1, 12)


class NormedMean(Base):
    """However many samples there are, BatchNorm gets one row."""

    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.norm = nn.BatchNorm1d(12)

    def between(self, features):
        return features + self.norm(features.mean(0, keepdim=True))


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize(("model", "batches"), [(NormedOverPatches, 20), (NormedMean, 0)])
def test_the_rule_for_a_batch_of_one_counts_batch_norms_rows(model, batches, accelerate):
    settings = {"local.batch_size": 1 if batches else 4, "runtime.accelerate": accelerate}
    compared(model, settings, sizes=(5, 4), rounds=2)
    norm = train(small(rounds=1, partition="iid", **settings), model=model).model.norm
    assert norm.num_batches_tracked == batches and bool(norm.running_mean.any()) == bool(batches)


class FirstEntriesOnly(fedray.Algorithm):
    def message(self, delta, work):
        return np.where(np.arange(len(delta)) < 9, delta, 0)


def test_users_methods_get_vectors_in_pytorchs_order():
    def seeded(channels, classes):
        torch.manual_seed(0)
        return normed(channels, classes)

    run = train(small(data=save_blobs("colour.npz", shape=(8, 8, 3)), algorithm=FirstEntriesOnly), model=seeded)
    first, last = (nn.utils.parameters_to_vector(model.parameters()) for model in (seeded(3, 3), run.model))
    assert (first != last).nonzero().ravel().tolist() == list(range(9))


class Scribbling(fedray.Algorithm):
    remembers = True
    target: str = "client_memory"

    def correction(self, work):
        if (memory := getattr(work, self.target)).any():
            memory[:] = 0
        return fedray.Correction()


@pytest.mark.parametrize("target", ["client_memory", "server_memory"])
def test_users_methods_cannot_write_to_committed_state(target):
    with pytest.raises(fedray.RunError, match="read-only"):
        train(small(algorithm={"kind": Scribbling, "target": target}), model=Base)


def test_a_model_that_falls_back_gives_the_plain_trainers_bytes():
    runs = [train(small(**{"runtime.accelerate": on}), model=ClippedOnTheWayBack) for on in (True, False)]
    assert model_bytes(runs[0]) == model_bytes(runs[1])
