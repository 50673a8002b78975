"""The settings of each workload."""

from pathlib import Path

import numpy as np

from fedray.data.readers import sources
from fedray.data.settings import Data

USER_MODELS = Path(__file__).resolve().with_name("user_models.py")


def save(path, splits):
    images = {f"{name}_images": split.pixels[split.rows] for name, split in splits.items()}
    np.savez(path, **images, **{f"{name}_labels": split.labels for name, split in splits.items()})


def workloads(fashion, blood, scratch):
    few = Path(scratch) / "few.npz"
    splits = sources.read_images("--fashion", Data(name=fashion)).splits
    kept = {"train": splits["train"].take(np.arange(1280)), "val": splits["test"].take(np.arange(1024))}
    kept["test"] = splits["test"].take(np.arange(1024, 3024))
    save(few, kept)
    iid = {"data.name": fashion, "partition.kind": "iid"}
    devices = {**iid, "clients": 900, "clients_per_round": 100, "local.batch_size": 10}
    silos = {**iid, "clients": 10}
    untidy = {
        "data.name": blood,
        "partition.alpha": 0.1,
        "algorithm.kind": "fedprox",
        "local.momentum": 0.9,
        "local.lr": 0.01,
        "rounds": 12,
    }
    return {
        "devices-mlp": {**devices, "model.name": "mlp", "rounds": 16},
        "devices-cnn": {**devices, "model.name": "lenet", "rounds": 12},
        "silos-cnn": {**silos, "model.name": "lenet", "rounds": 5},
        "silos-resnet": {**silos, "data.name": str(few), "model.name": "resnet18", "rounds": 7},
        "untidy-cnn": untidy,
        "untidy-own": {**untidy, "model.name": f"{USER_MODELS}:Normed"},
        "unstackable": {**untidy, "model.name": f"{USER_MODELS}:Attending"},
    }
