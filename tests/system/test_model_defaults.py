"""Ordinary models train as they come, and a run keeps and says what is needed to use its model."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MODELS, QUICK, blobs, cli, model_bytes, refusal, save_blobs, train
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import fedray
from fedray.settings.loading import load


def small(classes=3, shape=(8, 8), **settings):
    data = save_blobs(classes=classes, shape=shape)
    return {"data": data, "clients": 2, "partition": "iid", "local.batch_size": 10, **settings}


def chances(run, images, best=False):
    return run.predict(images, best=best).iloc[:, 2:].to_numpy()


def as_inputs(images):
    return torch.tensor(images)[:, None] / 127.5 - 1


class Finished(nn.Module):
    """This is a linear model of zeros, whose output goes through a function."""

    def __init__(self, outputs, finish):
        super().__init__()
        self.linear = nn.Linear(64, outputs)
        self.finish = finish
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images):
        return self.finish(self.linear(images.flatten(1)))


def finished(finish, outputs=None):
    return lambda channels, classes: Finished(outputs or classes, finish)


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits: (logits, 2 * logits),
        lambda logits: [logits, None],
        lambda logits: SimpleNamespace(logits=logits, loss=None),
        lambda logits: {"features": -logits, "logits": logits},
        lambda logits: logits.softmax(1),
    ],
    ids=["tuple", "list", "attribute", "dictionary", "softmax"],
)
def test_logits_in_any_wrapping_train_as_bare_ones_do(finish):
    wrapped, bare = (train(small(), model=finished(function)) for function in (finish, lambda logits: logits))
    torch.testing.assert_close(wrapped.model.state_dict(), bare.model.state_dict())
    assert wrapped["test_loss"] == pytest.approx(bare["test_loss"], rel=1e-4) and bare["test_accuracy"] == 1
    images, _ = blobs(5)
    np.testing.assert_allclose(chances(wrapped, images), chances(bare, images), atol=1e-5)


def test_an_output_without_logits_is_refused():
    assert "It must give a tensor of logits" in refusal(small(), model=finished(lambda logits: {"scores": logits}))


class WithAuxiliaryHead(Finished):
    def __init__(self, channels, classes):
        super().__init__(classes, lambda logits: logits)
        self.auxiliary = nn.Linear(64, classes)
        nn.init.ones_(self.auxiliary.weight)

    def forward(self, images):
        logits = super().forward(images)
        return (logits, self.auxiliary(images.flatten(1))) if self.training else logits


@pytest.mark.parametrize("decay", [0, 0.1])
def test_an_auxiliary_head_is_left_out_of_the_loss(decay):
    settings = small(**{"local.weight_decay": decay})
    model, bare = (train(settings, model=factory).model for factory in (WithAuxiliaryHead, finished(lambda x: x)))
    torch.testing.assert_close(model.linear.state_dict(), bare.linear.state_dict())
    assert (model.auxiliary.weight == 1).all()


@pytest.mark.parametrize(
    "finish",
    [lambda logit: logit, lambda logit: logit.squeeze(1), torch.sigmoid, lambda logit: logit.sigmoid().view(-1)],
    ids=["column", "vector", "sigmoid", "sigmoid as a vector"],
)
def test_one_output_for_two_classes_is_logistic_regression(finish):
    settings = small(classes=2, rounds=3, **{"local.batch_size": 30})
    run = train(settings, model=finished(finish, outputs=1))
    data = np.load(settings["data"])
    wanted = Finished(1, torch.flatten)
    optimiser = torch.optim.SGD(wanted.parameters(), lr=0.05)
    for _ in range(3):
        optimiser.zero_grad()
        labels = torch.tensor(data["train_labels"]).flatten().float()
        functional.binary_cross_entropy_with_logits(wanted(as_inputs(data["train_images"])), labels).backward()
        optimiser.step()
    torch.testing.assert_close(run.model.state_dict(), wanted.state_dict())
    second_class = wanted(as_inputs(data["test_images"])).sigmoid().detach()
    np.testing.assert_allclose(chances(run, data["test_images"])[:, 1], second_class, atol=1e-5)


def test_a_final_sigmoid_on_several_labels_is_applied_once(capsys):
    images, labels = blobs(90)
    data = (images, np.eye(3, dtype=int)[labels] | np.eye(3, dtype=int)[labels % 2])
    settings = {**QUICK, "clients": 2, "partition": "iid"}
    run = fedray.run(settings, model=finished(torch.sigmoid), data=data)
    assert "its sigmoid gives probabilities" in " ".join(capsys.readouterr().out.split())
    torch.testing.assert_close(
        run.model.state_dict(), train(settings, model=finished(lambda x: x), data=data).model.state_dict()
    )
    np.testing.assert_allclose(chances(run, images), run.model(as_inputs(images)).detach(), atol=1e-5)


def hugging_face_vit(channels, classes):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_channels=channels, num_labels=classes, **sizes)
    return transformers.ViTForImageClassification(config)


def hugging_face_resnet(channels, classes):
    import transformers

    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    config = transformers.ResNetConfig(num_channels=channels, num_labels=classes, **sizes)
    return transformers.ResNetForImageClassification(config)


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}], ids=["whole", "lora"])
@pytest.mark.parametrize("model", [hugging_face_vit, hugging_face_resnet])
def test_a_hugging_face_image_model_trains_as_it_comes(model, lora):
    settings = small(rounds=8, **{"local.optimizer": "adamw", "local.lr": 0.02}, **lora)
    run = train(settings, model=model)
    assert run["test_accuracy"] > 0.9
    images, _ = blobs(5)
    np.testing.assert_allclose(chances(run, images), run.model(as_inputs(images)).logits.softmax(1).detach(), atol=1e-5)


def test_a_vit_that_would_see_a_corner_of_the_image_is_refused():
    settings = small(shape=(28, 28), model="timm/vit_tiny_patch16_224", rounds=1)
    assert "model.input_size: the model's patches leave 12 of an image's 28 rows" in refusal(settings)
    run = train({**settings, "model": {"name": "timm/test_vit", "input_size": 32}})
    images = np.zeros((2, 28, 28), np.uint8)
    images[1, -1, -1] = 255
    assert not np.array_equal(*chances(run, images))


@pytest.mark.parametrize("name", ["densenet121", "convnext_atto"])
def test_a_model_that_needs_larger_images_names_a_size_that_works(name):
    message = refusal(small(shape=(28, 28), model=f"timm/{name}"))
    assert "cannot take images of 28 × 28" in message and message.endswith("Set model.input_size=32.")
    assert "\n" not in message


def with_subclasses(channels, classes):
    from timm.layers import Conv2dSame, StdConv2d

    convolutions = [Conv2dSame(channels, 4, 3, stride=2), StdConv2d(4, 4, 3), nn.Conv2d(4, 5, 1)]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(80, classes))


class TwoOfOneName(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.block = nn.ModuleDict({"fc": nn.Linear(64, 16)})
        self.fc = nn.Linear(16, classes)

    def forward(self, images):
        return self.fc(self.block["fc"](images.flatten(1)).tanh())


@pytest.mark.parametrize(
    ("model", "ranks"), [(with_subclasses, {"2.weight": 1, "4.weight": 2}), (TwoOfOneName, {"block.fc.weight": 1})]
)
def test_lora_trains_the_head_in_full_and_adapts_only_layers_that_it_can_merge(model, ranks):
    import peft

    run = train(small(**{"lora.rank": 1}), model=model)
    base, last = load_file(run.folder / "adapter/base.safetensors"), run.model.state_dict()
    head = list(base)[-1].rpartition(".")[0]
    changes = {name: (last[name] - first).reshape(len(first), -1) for name, first in base.items()}
    found = {name: int(torch.linalg.matrix_rank(change, atol=1e-6)) for name, change in changes.items() if change.any()}
    assert found == {f"{head}.weight": 2, f"{head}.bias": 1, **ranks}

    rebuilt = model(1, 3)
    rebuilt.load_state_dict(base)
    inputs = as_inputs(blobs(5)[0])
    adapted = peft.PeftModel.from_pretrained(rebuilt, run.folder / "adapter")
    torch.testing.assert_close(adapted(inputs), run.model(inputs))


class Misspelt(fedray.Algorithm):
    def corection(self, work):
        return fedray.Correction(pull=1.0)


class Misnamed(fedray.Algorithm):
    def correction(self, work):
        return fedray.Correction(pull=1.0)

    def messages(self, delta, work):
        return np.sign(delta)


@pytest.mark.parametrize(("algorithm", "hook"), [(Misspelt, "correction"), (Misnamed, "message")])
def test_a_method_that_nothing_would_call_is_refused_with_the_nearest_hook(algorithm, hook):
    assert f"Did you mean {hook}?" in refusal({"algorithm": algorithm})


PRETRAINED = {"model.name": "resnet18", "model.pretrained": True}


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 0.05),
        ({"local.optimizer": "adamw"}, 1e-3),
        (PRETRAINED, 0.005),
        ({**PRETRAINED, "local.optimizer": "adamw"}, 1e-4),
        ({**PRETRAINED, "lora.rank": 4}, 0.05),
        ({**PRETRAINED, "lora.rank": 4, "local.optimizer": "adamw"}, 1e-3),
        ({**PRETRAINED, "local.optimizer": "adamw", "local.lr": 0.05}, 0.05),
    ],
)
def test_the_default_rate_follows_the_optimiser_and_the_model(settings, rate):
    assert load(settings).local.lr == rate


def test_lenet_learns_under_adamw_with_no_rate_given():
    run = train(small(shape=(28, 28), model="lenet", rounds=6, **{"local.optimizer": "adamw"}))
    assert run["test_auc"] > 0.99


class Turncoat(fedray.ServerOptimiser):
    """It learns for two rounds, and then steps far back."""

    def direction(self, delta, state):
        state["steps"] = state.get("steps", np.zeros(1)) + 1
        return delta if state["steps"] <= 2 else -3 * delta


def collapsing(**settings):
    return small(model=f"{MODELS}:linear", server=Turncoat, rounds=5, **{"evaluate.best_by": "loss"}) | settings


def test_the_best_rounds_model_is_saved_and_used():
    run, shorter = (train(collapsing(rounds=rounds)) for rounds in (5, 2))
    assert run["best_round"] == 2 and (run["best_test_accuracy"], run["test_accuracy"]) == (1, 0)
    assert (run.folder / "best.safetensors").read_bytes() == model_bytes(shorter) != model_bytes(run)
    torch.testing.assert_close(run.best_model.state_dict(), shorter.model.state_dict(), rtol=0, atol=0)
    images, _ = blobs(24, seed=2)
    np.testing.assert_array_equal(chances(run, images, best=True), chances(shorter, images))
    printed = cli("predict", run.folder, "blobs.npz", "--best").stdout
    np.testing.assert_allclose(pd.read_csv(io.StringIO(printed)).iloc[:, 2:], chances(shorter, images), atol=1e-4)


@pytest.mark.parametrize(("every", "last_round"), [(1, 5), (2, 8)])
def test_patience_counts_evaluations_with_no_gain_and_across_a_resume(every, last_round):
    settings = collapsing(rounds=30, **{"stop.patience": 3, "evaluate.every": every})
    whole = train(settings)
    assert (whole["rounds"], whole["best_round"], whole["stopped_by"]) == (last_round, 2, "patience")
    stopped = train(settings, on_round=lambda record: record["round"] == 4)
    assert "stopped_by" not in stopped
    for _ in range(2):
        resumed = fedray.resume(stopped.folder, quiet=True)
        assert (resumed["rounds"], resumed["stopped_by"]) == (last_round, "patience")
        for name in ("model.safetensors", "best.safetensors"):
            assert (resumed.folder / name).read_bytes() == (whole.folder / name).read_bytes()
    longer = fedray.resume(stopped.folder, {"stop.patience": 4}, quiet=True)
    assert longer["rounds"] == last_round + every


def test_a_last_model_that_has_collapsed_is_called_that(capsys):
    fedray.run(QUICK, collapsing())
    said = " ".join(capsys.readouterr().err.split())
    assert "far below the best: its test accuracy is 0.000, where round 2 had 1.000" in said
    assert "no better than a constant: its test accuracy is 0.000" in said and "commonest class gets 0.333" in said
    fedray.run(QUICK, collapsing(rounds=2))
    assert "The last model" not in capsys.readouterr().err


def test_model_json_is_enough_to_prepare_an_input_without_fedray():
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model("test_resnet", num_classes=3).state_dict(), "start.safetensors")
    model = {"name": "timm/test_resnet", "pretrained": True, "weights": "start.safetensors", "input_size": 16}
    run = train(small(model=model))
    about = json.loads((run.folder / "model.json").read_text())
    assert (about["image_shape"], about["input_shape"]) == ([8, 8, 1], [3, 16, 16])
    assert about["resizing"] == "bilinear, antialiased" and about["outputs"] == "logits"

    images, _ = blobs(6)
    black, white = about["value_range"]
    inputs = (torch.tensor(images)[:, None] - black) / (white - black)
    inputs = functional.interpolate(inputs, about["input_shape"][1:], mode="bilinear", antialias=True)
    inputs = (inputs - torch.tensor(about["mean"]).view(3, 1, 1)) / torch.tensor(about["std"]).view(3, 1, 1)
    plain = timm.create_model("test_resnet", num_classes=len(about["classes"])).eval()
    plain.load_state_dict(load_file(run.folder / "model.safetensors"))
    np.testing.assert_allclose(plain(inputs).softmax(1).detach(), chances(run, images), atol=1e-5)


def test_class_counts_follow_the_size_of_the_data():
    def split(count):
        return np.random.default_rng(count).integers(256, size=(count, 4, 4), dtype=np.uint8), np.arange(count) % 1000

    data = {"train": split(200_000), "val": split(1000), "test": split(1001)}
    settings = {"model": "mlp", "clients": 100_000, "partition.kind": "iid", "rounds": 1}
    path = train(settings, data=data).folder / "class_counts.json"
    assert path.stat().st_size < 3_000_000
    counts = json.loads(path.read_text())
    assert len(counts) == 100_000 and sum(client.get("7", 0) for client in counts) == 200
