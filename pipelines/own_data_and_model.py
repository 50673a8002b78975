"""Train your own model on your own images, from Python. Run: python pipelines/own_data_and_model.py"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedray


def small_net(channels, classes):
    return nn.Sequential(
        nn.Conv2d(channels, 16, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, classes)
    )


def stripes(count):
    """Stands in for your data: noise with a bright row (class 0) or a bright column (class 1)."""
    images, labels = torch.rand(count, 1, 16, 16) / 2, torch.arange(count) % 2
    images[labels == 0, :, 8, :] = 1
    images[labels == 1, :, :, 8] = 1
    return TensorDataset(images, labels)


torch.manual_seed(0)
run = fedray.run(
    {"clients": 5, "rounds": 40, "algorithm": "fedprox"},
    model=small_net,
    data={"train": stripes(1000), "test": stripes(200)},
    on_round=lambda record: record["val_loss"] < 0.2,  # True ends the run.
)
print(run.history[["round", "sim_seconds", "val_accuracy"]].tail())
print(run.model)
print("test accuracy", run["test_accuracy"])
