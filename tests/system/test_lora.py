import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import real_data, refusal, save_blobs, train
from safetensors.torch import load_file

import fedray

FRESH_PROCESS = """
import sys, numpy as np, peft, timm, torch
from safetensors.torch import load_file
from sklearn.metrics import log_loss
data = np.load(sys.argv[1])
for folder, name, options, wanted in eval(sys.argv[2]):
    base = timm.create_model(name, pretrained=True, num_classes=2, **options)
    plain = timm.create_model(name, num_classes=2, **options)
    plain.load_state_dict(load_file(f"{folder}/model.safetensors"), strict=True)
    images = torch.tensor(data["test_images"])[:, None] / 255
    images = torch.nn.functional.interpolate(images, 32, mode="bilinear", antialias=True)
    mean, std = (torch.tensor(base.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    adapted = peft.PeftModel.from_pretrained(base, f"{folder}/adapter")
    with torch.no_grad():
        logits = [model.eval()((images - mean) / std) for model in (plain, adapted)]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)
    assert abs(log_loss(data["test_labels"], logits[1].softmax(1)) - wanted) < 1e-4
"""
VIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def adapter(run):
    return load_file(run.folder / "adapter/adapter_model.safetensors")


def test_pretrained_models_learn_and_their_files_give_the_runs_own_outputs():
    from huggingface_hub import hf_hub_download

    full, checks = np.load(real_data("pneumoniamnist")), []
    np.savez("part.npz", **{key: full[key][: 800 if "train" in key else 300] for key in full})
    for model, name, options in (("resnet18", "resnet18.a1_in1k", {}), (f"timm/{VIT}", VIT, {"img_size": 32})):
        try:
            hf_hub_download(f"timm/{name}", "model.safetensors")
        except OSError:
            pytest.skip(f"timm/{name} cannot be downloaded")
        settings = {"model": {"name": model, "pretrained": True, "input_size": 32}, "lora.rank": 4, "rounds": 3}
        run = train(
            {
                **settings,
                "data": "part.npz",
                "clients": 2,
                "partition": "iid",
                "local": {"optimizer": "adamw", "lr": 0.001},
            }
        )
        assert run["test_auc"] > 0.8, name
        assert all(tensor.any() for key, tensor in adapter(run).items() if "lora_B" in key)
        assert run["bytes_up"] == 6 * 4 * sum(tensor.numel() for tensor in adapter(run).values())
        checks.append((str(run.folder), name, options, run["test_loss"]))
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, "part.npz", repr(checks)], check=True)


@pytest.mark.parametrize(
    ("freeze_a", "values"), [(False, 2 * (9 + 16) + 2 * (144 + 32) + 2 * (128 + 64)), (True, 2 * (16 + 32 + 64))]
)
def test_uploads_follow_the_formula_and_the_base_stays_frozen(freeze_a, values):
    run = train({"lora": {"rank": 2, "freeze_a": freeze_a}})
    assert run["bytes_up"] == 20 * 4 * (values + 64 * 10 + 10)
    base, final = load_file(run.folder / "adapter/base.safetensors"), run.model.state_dict()
    assert {name for name in base if not base[name].equal(final[name])} == {
        "stage1.conv.weight",
        "stage2.conv.weight",
        "hidden.fc.weight",
        "head.weight",
        "head.bias",
    }


@pytest.mark.parametrize("freeze_a", [True, False])
def test_only_with_frozen_a_is_the_merged_average_the_average_of_merged_models(freeze_a):
    settings = {
        "data": save_blobs(),
        "clients": 2,
        "rounds": 1,
        "local.epochs": 10,
        "local.lr": 0.2,
        "lora.freeze_a": freeze_a,
    }

    def only(client):
        class Only(fedray.Weighting):
            def score(self, update):
                return float(update.client == client)

        return train({**settings, "weighting": Only}).model.stage2.conv.weight

    together = train({**settings, "weighting": "uniform"}).model.stage2.conv.weight
    assert torch.allclose(together, (only(0) + only(1)) / 2, atol=1e-6) == freeze_a


def test_targets_choose_layers_and_unknown_ones_are_refused():
    assert "lora.targets" in refusal({"lora.targets": ["qkv"]})
    assert {key.split(".")[2] for key in adapter(train({"lora.targets": ["stage2.conv"]}))} == {"stage2", "head"}


@pytest.mark.parametrize(
    "model",
    [
        {"name": "resnet50"},
        {"name": "resnet18", "stem": "small", "norm": "group"},
        {"name": "timm/vit_small_patch16_224", "input_size": 16},
    ],
    ids=str,
)
def test_larger_models_train_and_load_strictly(model):
    run = train(
        {
            "data": save_blobs(),
            "model": model,
            "clients": 2,
            "rounds": 1,
            "local.lr": 1e-3,
            "weighting": {"kind": "fedvg", "granularity": "block"},
        }
    )
    run.model.load_state_dict(load_file(run.folder / "model.safetensors"), strict=True)
    assert (run.predict("blobs.npz")["prediction"].astype(int) == np.arange(24) % 3).mean() == run["test_accuracy"]
