"""The stacked loop against a plain PyTorch loop, on the same batches."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import sample_models
import torch
from fedray.models.packing import pack, unpack
from helpers import blobs
from torch import nn

from fedray.accel import kernels
from fedray.accel.stack import Network, named_tensors
from fedray.accel.trainer import Trainer
from fedray.accel.trial import probe
from fedray.base.determinism import pinned
from fedray.base.vectors import Weights
from fedray.data.dataset import Split
from fedray.methods.algorithms import Correction
from fedray.models import catalogue
from fedray.models.building import Preprocessing
from fedray.training.batches import batches
from fedray.training.feed import Feed, resident
from fedray.training.settings import Local

SHARES = [np.arange(0, 21), np.arange(21, 38), np.arange(38, 46), np.arange(46, 49)]
MODELS = {
    "mlp": (lambda: catalogue.mlp(3, 3, (8, 8)), (8, 8), True),
    "lenet": (lambda: catalogue.lenet(3, 3), (28, 28), True),
    "cnn": (lambda: catalogue.cnn(3, 3, (8, 8)), (8, 8), True),
    "larger cnn": (lambda: catalogue.cnn(3, 3, (14, 14)), (14, 14), True),
    "volumes": (lambda: catalogue.cnn(3, 3, (6, 6, 6)), (6, 6, 6), True),
    "tiny images": (lambda: sample_models.tiny_images(3, 3), (8, 8), True),
    "functional": (lambda: sample_models.Functional(3, 3), (8, 8), True),
    "reused": (lambda: sample_models.Reusing(3, 3), (13, 13), True),
    "singular at zero": (lambda: sample_models.RootMeanSquare(3, 3), (8, 8), True),
    "token": (lambda: sample_models.Token(3, 3), (8, 8), False),
    "centred": (lambda: sample_models.Centred(3, 3), (8, 8), False),
}
RECIPES = {
    "plain": ({"epochs": 2}, 0),
    "momentum": ({"momentum": 0.9, "weight_decay": 0.1}, 0.3),
    "clipped": ({"steps": 4, "clip": 0.1}, 0.3),
    "adamw": ({"optimizer": "adamw", "lr": 1e-4, "weight_decay": 0.5}, 0.3),
}


@pytest.fixture(autouse=True)
def one_thread():
    """As on an actor, where fedray's own kernels run."""
    with pinned(1):
        yield


def plain_loop(model, images, labels, rows, recipe, pull, seed):
    model, rng = copy.deepcopy(model), np.random.default_rng(seed)
    anchors, options = copy.deepcopy(list(model.parameters())), {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
    if recipe.optimizer == "adamw":
        optimiser = torch.optim.AdamW(model.parameters(), **options)
    else:
        optimiser = torch.optim.SGD(model.parameters(), momentum=recipe.momentum, **options)
    epochs = (torch.from_numpy(rng.permutation(rows)).split(recipe.batch_size) for _ in range(recipe.epochs or 99))
    total = count = 0
    for batch in itertools.islice(itertools.chain.from_iterable(epochs), recipe.steps):
        for layer in model.modules():
            layer.training = len(batch) > 1 or not isinstance(layer, nn.modules.batchnorm._BatchNorm)
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        if recipe.clip:
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        for parameter, anchor in zip(model.parameters(), anchors):
            parameter.grad += pull * (parameter - anchor).detach()
        optimiser.step()
        total, count = total + loss.item() * len(batch), count + len(batch)
    return model, total / count


def compare_loops(build, size, stackable, options, pull, shares, device="cpu", tolerance=2e-3, rewritten=True):
    torch.manual_seed(0)
    model, recipe, device = build(), Local(**{"batch_size": 8, "lr": 0.02, **options}), torch.device(device)
    pixels, labels = blobs(100, (*size, 3))
    layout = probe(model, (3, *size), 3, frozen_statistics=False, mixed=False, on_cpu=device.type == "cpu")
    assert (layout.rewritten, layout.stackable) == (rewritten, stackable)
    layout = replace(layout, keeps_idle=recipe.weight_decay > 0)
    start, split = pack(named_tensors(model), layout), Split(pixels, np.arange(100), labels)
    network = Network(copy.deepcopy(model), layout, device, frozen_statistics=False, mixed=False)
    feed = Feed(split, resident(split, device), Preprocessing(size), device)
    trainer = Trainer(network, recipe, len(shares), replay=True)
    images = torch.from_numpy(pixels).movedim(-1, 1).contiguous() / 127.5 - 1
    for group in [range(len(shares))] if stackable else [[client] for client in range(len(shares))]:
        steps = batches([shares[c] for c in group], [np.random.default_rng(c) for c in group], recipe, len(size))
        most_rows = recipe.step_count(len(shares[0])) * recipe.batch_size
        losses = trainer.train([start] * len(group), feed, steps, recipe.lr, [Correction(pull)] * len(group), most_rows)
        for client, loss, delta, buffers in zip(group, losses, trainer.stack.changes(), trainer.stack.buffer_values()):
            wanted, wanted_loss = plain_loop(
                model, images, torch.from_numpy(labels), shares[client], recipe, pull, client
            )
            found = copy.deepcopy(model)
            unpack(Weights(start.parameters + delta, buffers), named_tensors(found), layout)
            first, got, expected = (nn.utils.parameters_to_vector(m.parameters()) for m in (model, found, wanted))
            assert (got - expected).norm() <= tolerance * (expected - first).norm()
            assert loss == pytest.approx(wanted_loss, rel=1e-3)
            torch.testing.assert_close(list(found.buffers()), list(wanted.buffers()), rtol=1e-3, atol=1e-4)
    return layout


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", MODELS)
def test_unequal_clients_train_as_they_would_alone(model, recipe):
    # Adam turns a gradient that is only rounding noise into a whole step.
    layout = compare_loops(*MODELS[model], *RECIPES[recipe], SHARES, tolerance=0.1 if recipe == "adamw" else 2e-3)
    assert layout.compiled == kernels.can_run()


@pytest.mark.parametrize(
    ("twist", "rewritten", "compiled"),
    [("none", True, True), ("scripted", True, False), ("second order", True, False), ("checkpointed", False, False)],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_the_kernels_cannot_follow_runs_without_them(twist, rewritten, compiled):
    stackable = twist in ("none", "scripted")
    layout = compare_loops(lambda: sample_models.Twisted(twist), (8, 8), stackable, {}, 0, SHARES, rewritten=rewritten)
    assert layout.compiled == (compiled and kernels.can_run())


def test_second_derivatives_work_in_a_batch_large_enough_for_winograds_form():
    compare_loops(sample_models.Penalised, (10, 10), True, {"batch_size": 32}, 0, [np.arange(64)])


@pytest.mark.parametrize("model", MODELS)
def test_on_pytorchs_own_kernels(model):
    with pinned(2):
        compare_loops(*MODELS[model], *RECIPES["momentum"], SHARES)


@pytest.mark.parametrize("decay", [0, 0.1])
def test_resnet_leaves_out_idle_taps_and_survives_a_last_batch_of_one(decay):
    options = {"batch_size": 32, "lr": 1e-4, "weight_decay": decay}
    layout = compare_loops(
        lambda: catalogue.resnet("resnet18", 3, 3), (28, 28), False, options, 0, [np.arange(33)], tolerance=0.02
    )
    assert sum(slot.idle for slot in layout.parameters) / layout.trainable == pytest.approx(0.62, abs=0.01)


@pytest.mark.cuda
@pytest.mark.parametrize("model", MODELS)
def test_on_a_gpu(model):
    with pinned(1, torch.device("cuda")):
        compare_loops(*MODELS[model], {"epochs": 5, "momentum": 0.5, "weight_decay": 0.1}, 0.3, SHARES, device="cuda")


@pytest.mark.cuda
def test_stacked_resnets_on_a_gpu():
    options, shares = {"batch_size": 32, "lr": 1e-4}, [np.arange(64), np.arange(60, 100)]
    with pinned(1, torch.device("cuda")):
        compare_loops(lambda: catalogue.resnet("resnet18", 3, 3), (28, 28), True, options, 0, shares, "cuda", 0.05)


def test_a_model_that_reassigns_its_weights_trains_as_it_would_alone():
    compare_loops(lambda: sample_models.Constrained(3, 3), (8, 8), False, {"epochs": 3}, 0, SHARES, rewritten=False)


def test_a_faint_leak_between_clients_prevents_stacking():
    assert not probe(sample_models.Gated(1, 3), (1, 8, 8), 3, frozen_statistics=False, mixed=False).stackable


def test_a_model_with_randomness_of_its_own_runs_untouched():
    assert not probe(sample_models.Jittery(1, 3), (1, 8, 8), 3, frozen_statistics=False, mixed=False).rewritten


def test_augmentation_shifts_and_mirrors():
    pixels, cpu = np.arange(6, dtype=np.uint8).reshape(1, 2, 3, 1), torch.device("cpu")
    feed = Feed(Split(pixels, np.arange(1), np.arange(1), value_range=(-1, 1)), pixels, Preprocessing((2, 3)), cpu)
    moved = feed.images(np.zeros((3, 1), int), np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]]))
    assert moved.squeeze().tolist() == [[[2, 1, 0], [5, 4, 3]], [[1, 2, 2], [4, 5, 5]], [[0, 1, 2], [0, 1, 2]]]
