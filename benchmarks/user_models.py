"""Models as users write them, for the untidy workloads."""

import torch
from torch import nn
from torch.nn import functional


class Normed(nn.Module):
    """Three kinds of normalisation, a residual sum, dropout and functional calls."""

    def __init__(self, channels, classes):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(channels, 24, 3, padding=1), nn.BatchNorm2d(24)
        self.conv2, self.norm2 = nn.Conv2d(24, 24, 3, padding=1), nn.GroupNorm(4, 24)
        self.fc1, self.norm3 = nn.Linear(24 * 7 * 7, 96), nn.LayerNorm(96)
        self.fc2 = nn.Linear(96, classes)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.norm1(self.conv1(x))), 2)
        x = functional.max_pool2d(functional.relu(x + self.norm2(self.conv2(x))), 2)
        x = functional.relu(self.norm3(self.fc1(x.view(x.size(0), -1))))
        return self.fc2(functional.dropout(x, 0.2, self.training))


class Attending(nn.Module):
    """A small transformer. Its class token and its attention's packed weights keep it from being stacked."""

    def __init__(self, channels, classes):
        super().__init__()
        self.patches = nn.Conv2d(channels, 64, 7, stride=7)
        self.token = nn.Parameter(torch.zeros(1, 1, 64))
        self.places = nn.Parameter(0.02 * torch.randn(1, 17, 64))
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(64, classes)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], dim=1)
        return self.head(self.layers(tokens + self.places)[:, 0])


def fedavg_cnn(channels, classes, norm=nn.Identity):
    """This is the CNN of the FedAvg paper (McMahan et al., 2017)."""
    layers = []
    for before, after in ((channels, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 5, padding=2), norm(4, after), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, classes)]
    return nn.Sequential(*(layer for layer in layers if not isinstance(layer, nn.Identity)))


def fedavg_cnn_normed(channels, classes):
    return fedavg_cnn(channels, classes, nn.GroupNorm)
