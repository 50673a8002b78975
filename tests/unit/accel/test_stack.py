"""The accelerator's forms are compared with a plain PyTorch loop, on the same batches."""

import functools
import runpy

import numpy as np
import pytest
import sample_models
import torch
from helpers import ROOT
from plain_loop import Comparison

from fedray.data.image_batches import take_images
from fedray.models import catalogue

SIZES = [21, 17, 8, 3]
MODELS = {
    "mlp": (functools.partial(catalogue.mlp, size=(8, 8)), (8, 8), "stacked"),
    "lenet": (catalogue.lenet, (28, 28), "stacked"),
    "cnn": (functools.partial(catalogue.cnn, size=(8, 8)), (8, 8), "stacked"),
    "larger cnn": (functools.partial(catalogue.cnn, size=(14, 14)), (14, 14), "stacked"),
    "volumes": (functools.partial(catalogue.cnn, size=(6, 6, 6)), (6, 6, 6), "stacked"),
    "tiny images": (sample_models.tiny_images, (8, 8), "stacked"),
    "functional": (sample_models.Functional, (8, 8), "stacked"),
    "reused": (sample_models.Reusing, (13, 13), "stacked"),
    "singular at zero": (sample_models.RootMeanSquare, (8, 8), "stacked"),
    "token": (sample_models.Token, (8, 8), "alone"),
    "centred": (sample_models.Centred, (8, 8), "alone"),
}
PROXIMAL = {"algorithm.kind": "fedprox", "algorithm.mu": 0.3}
RECIPES = {
    "plain": {"local.epochs": 2},
    "momentum": {"local.momentum": 0.9, "local.weight_decay": 0.1, **PROXIMAL},
    "clipped": {"local.steps": 4, "local.clip": 0.1, **PROXIMAL},
    "adamw": {"local.optimizer": "adamw", "local.lr": 1e-4, "local.weight_decay": 0.5, **PROXIMAL},
}


def bench(factory, size=(8, 8), settings=None, sizes=SIZES, device="cpu"):
    settings = {"local.batch_size": 8, "local.lr": 0.02, **(settings or {})}
    return Comparison(factory, (*size, 3), sizes, settings, device=device)


def check(factory, size, form, settings=None, sizes=SIZES, device="cpu"):
    outcome = bench(factory, size, settings, sizes, device).play(rounds=1)
    assert (outcome.form, outcome.fallbacks) == (form, set()), outcome.reason


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("model", MODELS)
def test_unequal_clients_train_as_they_would_alone(model, recipe):
    check(*MODELS[model], RECIPES[recipe])


@pytest.mark.parametrize("model", MODELS)
def test_on_pytorchs_own_kernels(model):
    check(*MODELS[model], {**RECIPES["momentum"], "runtime.threads": 2})


@pytest.mark.parametrize(
    ("twist", "form"),
    [("none", "stacked"), ("scripted", "plain"), ("second order", "plain"), ("checkpointed", "plain")],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_the_kernels_cannot_follow_runs_without_them(twist, form):
    if twist == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    check(lambda channels, classes: sample_models.Twisted(twist), (8, 8), form)


def test_second_derivatives_work_in_a_batch_large_enough_for_winograds_form():
    check(lambda channels, classes: sample_models.Penalised(), (10, 10), "plain", {"local.batch_size": 32}, [64])


@pytest.mark.parametrize(
    ("name", "form"),
    [("mlp", "stacked"), ("lenet", "stacked"), ("cnn", "stacked"), ("Normed", "stacked"), ("Attending", "alone")],
)
def test_the_benchmarks_models_get_their_fastest_form(name, form):
    factories = catalogue.SMALL_MODELS | runpy.run_path(str(ROOT / "benchmarks" / "user_models.py"))
    chosen = bench(factories[name], (28, 28))
    assert (chosen.outcome.form, chosen.acceleration.replays) == (form, True), chosen.outcome.reason


@pytest.mark.cuda
@pytest.mark.parametrize("model", MODELS)
def test_on_a_gpu(model):
    check(*MODELS[model], {**RECIPES["momentum"], "local.epochs": 5, "local.momentum": 0.5}, device="cuda")


@pytest.mark.cuda
def test_resnets_are_stacked_on_a_gpu():
    resnet18 = functools.partial(catalogue.resnet, "resnet18")
    check(resnet18, (28, 28), "stacked", {"local.batch_size": 32, "local.lr": 1e-4}, [64, 40], "cuda")


def test_a_model_that_reassigns_its_weights_trains_as_it_would_alone():
    check(sample_models.Constrained, (8, 8), "plain", {"local.epochs": 3})


def test_a_faint_leak_between_clients_prevents_stacking():
    check(sample_models.Gated, (8, 8), "alone")


def test_a_model_with_randomness_of_its_own_runs_plainly():
    assert bench(sample_models.Jittery).outcome.reason == "the model draws from Python's or NumPy's generator"


def test_augmentation_shifts_and_mirrors():
    pixels = np.arange(6, dtype=np.uint8).reshape(1, 2, 3, 1)
    moves = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]])
    moved = take_images(pixels, np.zeros(3, int), moves, torch.device("cpu"))
    assert moved.squeeze().tolist() == [[[2, 1, 0], [5, 4, 3]], [[1, 2, 2], [4, 5, 5]], [[0, 1, 2], [0, 1, 2]]]
