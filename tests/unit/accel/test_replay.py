"""A step is replayed only where that changes no bit."""

import cProfile
import random
import time

import numpy as np
import pytest
import torch
from plain_loop import Comparison, counting_replays
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedray.accel.replay.tape import Scratch, Tape
from fedray.client.job import Caller
from fedray.federation.messages import JobRequest, Train

RNG = np.random.default_rng(0)


class Clipping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / max(1, np.abs(grad.numpy()).max() / 1e9)


class Odd(nn.Module):
    """Each habit shows only rarely or late, or behind a head of zeros, so that its numbers hardly give it away."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.linear, self.head = habit, nn.Linear(64, 8), nn.Linear(8, 3)
        self.calls, self.rng, self.skip = 0, np.random.default_rng(0), nn.Sequential(nn.Linear(8, 8), nn.Dropout(1e-4))
        self.register_buffer("first", torch.empty(0), persistent=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        h, habit = self.linear(x.flatten(1)), self.habit
        self.calls += habit == "counts"
        if habit == "sets a buffer once" and self.training and not len(self.first):
            self.first = h.detach().mean(0)
        rare = {
            "counts": lambda: self.calls > 1000,
            "draws": lambda: random.random() < 1e-9,
            "draws from its own": lambda: self.rng.random() < 1e-9,
            "draws from its file's": lambda: RNG.random() < 1e-9,
            "draws on batches of four": lambda: self.training and len(x) == 4 and random.random() < 0.5,
            "branches": lambda: x.max() > 100,
            "reads": lambda: x.numpy().max() > 100,
            "reads the clock": lambda: time.time() < 0,
            "selects": lambda: len(x[x > 100]),
        }
        changes = {
            "reads in backward": Clipping.apply,
            "draws again in a checkpoint": lambda h: checkpoint(self.skip, h, use_reentrant=False),
            "splits by its values": lambda h: torch.cat(h.tensor_split(h[0].argmax()[None], 1)[::-1], 1),
            "is complex": lambda h: torch.fft.irfft(torch.fft.rfft(h) ** 2),
            "has a loss of its own": lambda h: h * nn.functional.mse_loss(h, h.sin()),
        }
        return self.head(changes.get(habit, torch.tanh)(h)) * (2 if rare.get(habit, bool)() else 1)


def job_of(habit, replay):
    """Give the bytes of a job of twelve steps, and how many of them were replayed."""
    settings = {"local.batch_size": 4, "runtime.replay": replay}
    bench = Comparison(lambda channels, classes: Odd(habit), (8, 8, 1), [48], settings)
    with counting_replays() as replays:
        reply = bench.worker.handle(Train([JobRequest(0, 0, 1, 0, None)], False), (bench.first, None), Caller())
    return reply.results[0].update.vectors["delta"].tobytes(), replays.call_count


@pytest.mark.parametrize(
    "habit",
    [
        *("counts", "draws", "draws from its own", "draws from its file's", "draws on batches of four", "branches"),
        *("reads", "reads the clock", "selects", "sets a buffer once", "reads in backward"),
        *("draws again in a checkpoint", "splits by its values", "is complex"),
    ],
)
def test_a_model_whose_python_matters_is_never_replayed(habit):
    assert job_of(habit, True)[1] == 0


@pytest.mark.parametrize("habit", ["none", "has a loss of its own"])
def test_what_is_replayed_changes_no_byte(habit, capfd):
    (run, never), (replayed, replays) = (job_of(habit, replay) for replay in (False, True))
    assert run == replayed and (never, replays) == (0, 6)
    assert "resized" not in capfd.readouterr().err


def test_a_profiler_changes_no_byte():
    with cProfile.Profile():
        profiled, _ = job_of("none", True)
    assert profiled == job_of("none", True)[0]


def test_a_tape_repeats_batch_norm_on_an_input_that_is_not_contiguous():
    x = torch.randn(4, 5, 6).permute(2, 0, 1)
    mean, variance, out = torch.zeros(4), torch.ones(4), torch.empty(6, 4, 5)
    with Tape(Scratch()) as tape:
        out.copy_(nn.functional.batch_norm(x, mean, variance, training=True, momentum=0.5))
    first_mean = x.mean((0, 2))
    x.add_(torch.randn(6, 4, 5))
    tape.play()
    assert out.equal(nn.functional.batch_norm(x, None, None, training=True))
    torch.testing.assert_close(mean, first_mean / 4 + x.mean((0, 2)) / 2)
