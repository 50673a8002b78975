"""Twenty architectures of torchvision and timm train as in a plain PyTorch loop, with and without LoRA.

By default a handful run. FEDRAY_TEST_LONG=1 runs all forty.
"""

import copy
import functools
import re

import numpy as np
import pytest
import torch
from plain_loop import CLASSES, LONG, Comparison
from torch import nn

from fedray.models import catalogue

TORCHVISION = {
    "resnet18": (32, {}),
    "regnet_x_400mf": (32, {}),
    "densenet121": (32, {}),
    "mobilenet_v2": (32, {}),
    "mobilenet_v3_small": (32, {}),
    "efficientnet_b0": (32, {"stochastic_depth_prob": 0.0}),
    "shufflenet_v2_x0_5": (32, {}),
    "squeezenet1_1": (40, {}),
    "mnasnet0_5": (32, {}),
    "googlenet": (32, {"init_weights": False}),
}
TIMM = {
    "vit_tiny_patch16_224": (32, {"img_size": 32, "depth": 4}),
    "deit_tiny_distilled_patch16_224": (32, {"img_size": 32, "depth": 4}),
    "swin_tiny_patch4_window7_224": (32, {"img_size": 32, "window_size": 2, "embed_dim": 24, "drop_path_rate": 0.0}),
    "convnext_atto": (32, {}),
    "resmlp_12_224": (32, {"img_size": 32}),
    "tf_efficientnet_lite0": (32, {}),
    "mobilevit_xxs": (32, {}),
    "edgenext_xx_small": (32, {}),
    "test_nfnet": (32, {}),
    "ghostnet_050": (32, {"drop_rate": 0.0}),
}
ARCHITECTURES = TORCHVISION | TIMM
QUICK = {
    ("resnet18", False),
    ("resnet18", True),
    ("mobilenet_v3_small", False),
    ("vit_tiny_patch16_224", False),
    ("vit_tiny_patch16_224", True),
    ("convnext_atto", False),
}


def architecture(name, channels, classes):
    """Give a model in which every layer counts, as it does after some training."""
    import timm
    import torchvision

    torch.manual_seed(0)
    build = torchvision.models.get_model if name in TORCHVISION else timm.create_model
    side, options = ARCHITECTURES[name]
    model = build(name, num_classes=classes, **options)
    for parameter in model.parameters():
        if parameter.abs().max() <= 1e-4:
            nn.init.normal_(parameter, std=0.1)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0  # The accelerator draws other masks than a plain loop does.
        elif isinstance(layer, nn.BatchNorm2d):
            # On so few pixels, one ReLU that falls the other way by rounding grows into whole percents.
            # With these values few inputs are near a ReLU's kink, and no variance is near zero.
            layer.eps = 0.01
            nn.init.uniform_(layer.weight, 0.2, 0.3)
            nn.init.uniform_(layer.bias, 0.4, 0.6)
    torch.optim.swa_utils.update_bn([torch.rand(8, channels, side, side) * 2 - 1], model)
    return model


def with_adapters(model, trained):
    """Give peft's own model that trains the tensors of these names."""
    import peft

    layers = {re.sub(r"^base_model.model.|\.(lora_.*|modules_to_save.*|weight|bias)$", "", name) for name in trained}
    targets = {layer for layer in layers if f"base_model.model.{layer}.lora_A.default.weight" in trained}
    [head] = layers - targets
    saved = [head] if any("modules_to_save" in name for name in trained) else None
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules="|".join(targets), modules_to_save=saved)
    adapted = peft.get_peft_model(model, config)
    if not saved:
        model.get_submodule(head).requires_grad_(True)
    return adapted


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_trains_as_in_a_plain_loop(name, lora, device):
    if not LONG and (name, lora) not in QUICK:
        pytest.skip("FEDRAY_TEST_LONG=1 runs it")
    side = ARCHITECTURES[name][0]
    settings = {"local.batch_size": 8, "local.lr": 0.002, **({"lora.rank": 2} if lora else {})}
    factory = functools.partial(architecture, name)
    options = {"reference": lambda: copy.deepcopy(model), "device": device}
    comparison = Comparison(factory, (side, side, 3), [22, 14], settings, **options)
    model = factory(3, CLASSES)
    if lora:
        model = with_adapters(model, {slot.name for slot in comparison.layout.parameters})
        # Each B starts at zero, which would leave each A with next to no gradient.
        first = comparison.first.parameters
        first[first == 0] = np.random.default_rng(0).normal(0, 0.02, np.sum(first == 0))
    outcome = comparison.play(rounds=1)
    assert outcome.form != "plain" and not outcome.fallbacks, outcome
    # The comparison forgives what rounding can explain, and here that must not have been much.
    assert np.quantile(outcome.errors, 0.25) < 1e-3 and np.quantile(outcome.errors, 0.75) < 0.02


@pytest.mark.parametrize("decay", [0, 0.1])
def test_resnet_leaves_out_idle_taps_and_survives_a_last_batch_of_one(decay):
    settings = {"local.batch_size": 32, "local.lr": 1e-3, "local.weight_decay": decay}
    resnet = Comparison(functools.partial(catalogue.resnet, "resnet18"), (28, 28, 3), [33], settings)
    assert (resnet.play(rounds=1).form, resnet.acceleration.replays) == ("alone", True)
    layout = resnet.layout
    assert sum(slot.idle for slot in layout.parameters) / layout.trainable == pytest.approx(0.62, abs=0.01)
    assert (layout.size == layout.trainable) == bool(decay)
