"""Models and methods as users write them."""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional

import fedray


def normed(channels, classes, dropout=0.0):
    layers = [nn.Conv2d(channels, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(36, 12), nn.Tanh(), nn.Dropout(dropout), nn.Linear(12, classes))


def linear(channels, classes):
    layer = nn.Linear(64 * channels, classes)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.Flatten(), layer)


def noisy(channels, classes):
    return normed(channels, classes, dropout=0.3)


def tiny_images(channels, classes):
    """Its last convolutions see 2×2 and 1×1 images, as a ResNet's do."""
    stages = [(channels, 64, 4), (64, 64, 1), (64, 64, 2), (64, 64, 1)]
    layers = [layer for i, o, stride in stages for layer in (nn.Conv2d(i, o, 3, stride, 1), nn.Tanh())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, classes))


class Functional(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.conv, self.group = nn.Conv2d(channels, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.fc, self.batch, self.layer = nn.Linear(128, 16, bias=False), nn.BatchNorm1d(16, eps=0.1), nn.LayerNorm(16)
        self.twice, self.head = nn.Linear(16, 16), nn.Linear(16, classes)

    def forward(self, x):
        x = functional.relu(self.group(self.conv(x)))
        x = functional.max_pool2d(x, 2) + functional.avg_pool2d(self.depthwise(x), 2)
        x = self.layer(self.batch(self.fc(x.view(-1, 128))))
        return functional.log_softmax(self.head(self.twice(self.twice(x).relu_())), dim=1)


class Token(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.embed, self.token = nn.Linear(8 * channels, 8), nn.Parameter(torch.zeros(1, 1, 8))
        self.attend, self.head = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, classes)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.embed(x.movedim(1, -1).flatten(2))], dim=1)
        return self.head(self.attend(tokens, tokens, tokens)[0][:, 0])


class Wrapped(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.linear = nn.Linear(64 * channels, classes)

    def forward(self, x):
        return self.linear(self.before(x).flatten(1))


class Centred(Wrapped):
    """Couples the samples of a batch, so padding or stacking would change it."""

    def before(self, x):
        return x - x.mean(dim=0)


class Jittery(Wrapped):
    def before(self, x):
        return x + 0.1 * torch.randn_like(x) * random.random() * np.random.rand()


class Broken(Wrapped):
    def before(self, x):
        raise ValueError("a bug in my model")


class Lethal(Wrapped):
    def before(self, x):
        return os._exit(1) if len(x) == 5 else x


class HangsOnce(Wrapped):
    def before(self, x):
        if len(x) == 5 and (marker := Path(os.environ["HANG_MARKER"])).exists():
            marker.unlink()
            time.sleep(600)
        return x


class Slow(Wrapped):
    def before(self, x):
        time.sleep(0.05 if len(x) == 13 else 0)
        return x


class Greedy(Wrapped):
    def before(self, x):
        raise torch.OutOfMemoryError("CUDA out of memory")


class Constrained(Wrapped):
    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.gain = nn.Parameter(torch.ones(()))
        self.register_buffer("seen", torch.zeros(()))

    def before(self, x):
        x = x * self.gain
        self.seen.data = 0.9 * self.seen + 0.1 * x.detach().mean()
        self.linear.weight.data = torch.renorm(self.linear.weight.data, 2, 0, 0.3)
        return x


class Gated(nn.Module):
    """Normalises across channels by hand, which must not span clients, behind a gate that starts almost shut."""

    def __init__(self, channels, classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(channels, 4, 3), nn.Linear(144, classes)
        self.gate = nn.Parameter(torch.full((4, 1, 1), 1e-6))

    def forward(self, x):
        x = self.conv(x)
        return self.head((x + 1e-3 * self.gate * x.mean(1, keepdim=True)).flatten(1))


def too_few_outputs(channels, classes):
    return normed(channels, classes - 1)


class Closeness(fedray.Weighting):
    power: float = 1.0

    def score(self, update):
        return float(np.linalg.norm(update.delta)) ** -self.power


class Halves(fedray.Compressor):
    def length(self, size):
        return 2 * size

    def encode(self, vector, rng):
        return vector.astype(np.float16).tobytes()

    def decode(self, payload, size):
        return np.frombuffer(payload, np.float16)


class Damped(fedray.Algorithm):
    remembers = True

    def correction(self, work):
        return fedray.Correction(pull=0.1 / work.steps, offset=0.01 * work.client_memory)


class Signs(fedray.ServerOptimiser):
    lr: float = 0.01

    def direction(self, delta, state):
        state["sum"] = state.get("sum", 0) + delta
        return np.sign(state["sum"])


class Fastest(fedray.Schedule):
    def choose(self, timeline):
        return np.argsort(timeline.durations)[: timeline.cohort].tolist()


OWN_PARTS = {
    "weighting": "Closeness",
    "compression": "Halves",
    "algorithm": "Damped",
    "server": "Signs",
    "schedule": "Fastest",
}


class Reusing(nn.Module):
    """Uses results again after they were pooled, and changes some in place."""

    def __init__(self, channels, classes):
        super().__init__()
        self.first, self.second = nn.Conv2d(channels, 12, 3, padding=1), nn.Conv2d(12, 12, 3, padding=1)
        self.batch, self.group, self.head = nn.BatchNorm2d(12), nn.GroupNorm(2, 12), nn.Linear(12, classes)

    def forward(self, x):
        relu, pool = nn.functional.relu, nn.functional.max_pool2d
        convolved = self.first(x)
        normed = self.batch(convolved)
        pooled = pool(relu(normed), 2) + pool(relu(convolved), 2) + pool(self.group(convolved), 2)
        halved, plain = pool(self.group(self.first(x)), 2), pool(self.first(x), 2)
        pooled = pooled + pool(halved, 2).mean((2, 3), keepdim=True) + relu(halved) + relu(plain, inplace=True) + plain
        relu(normed, inplace=True)
        grouped = self.group(self.second(normed))
        rectified = relu(grouped)
        grouped.mul_(0.5)
        return self.head(pooled.mean((2, 3)) + (rectified + grouped).mean((2, 3)))


class RootMeanSquare(nn.Module):
    """A row of zeros, even in padding, would make its gradient NaN."""

    def __init__(self, channels, classes):
        super().__init__()
        self.first, self.second = nn.Conv2d(channels, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.head = nn.Linear(16, classes)
        nn.init.zeros_(self.second.bias)

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()).square().mean((2, 3)).sqrt())


def swish(x):
    return x * x.sigmoid()


class Twisted(nn.Module):
    def __init__(self, twist):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Linear(4, 3)
        scripted = torch.jit.script(swish) if twist == "scripted" else swish
        self.twist, self.activation = twist, lambda x: scripted(x)

    def forward(self, x):
        second = self.twist == "second order" and torch.is_grad_enabled()
        features = self.activation(self.norm(self.conv(x.requires_grad_() if second else x))).mean((2, 3))
        if second:
            slopes = torch.autograd.grad(features.sum(), x, create_graph=True)[0]
            features = features + 0.01 * slopes.abs().sum((1, 2, 3))[:, None]
        if self.twist == "checkpointed":
            return torch.utils.checkpoint.checkpoint(self.head, features, use_reentrant=False)
        return self.head(features)


def odd_widths(channels, classes):
    widths = [(channels, 16), (16, 20), (20, 13)]
    layers = [layer for i, o in widths for layer in (nn.Conv2d(i, o, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(13, classes))


def with_graph(channels, classes):
    model = normed(channels, classes)
    model.register_buffer("edges", torch.eye(4).to_sparse())
    return model


class Penalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wide, self.head = nn.Conv2d(3, 72, 1), nn.Conv2d(72, 72, 3, padding=1), nn.Linear(72, 3)

    def forward(self, x):
        with torch.enable_grad():
            x = self.first(x)
            features = self.wide(x).tanh()
            features = features + torch.autograd.grad(features.sum(), x, create_graph=True)[0]
        return self.head(features.mean((2, 3)))


class Talker(nn.Sequential):
    """This language model looks at the last token alone."""

    def __init__(self, channels, classes):
        super().__init__(nn.Embedding(channels, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, classes))
