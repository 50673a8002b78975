"""What only a GPU runs. Its forms of layers are plain PyTorch, so their arithmetic is checked on the CPU too."""

import numpy as np
import pytest
import torch
from helpers import record_of, save_blobs, train
from test_kernels import assert_same_function, drawing
from torch import nn
from torch.nn import functional

from fedray.accel.folding import gpu_forms
from fedray.training.departures import repeatable_max_pool3d


def test_convolution_as_one_product():
    def check(draw):
        clients, channels, outputs, steps = draw(2, 4), draw(1, 5), draw(1, 30), (draw(1, 2, 2), draw(0, 2, 2))
        inputs = [torch.randn(draw(1, 4), clients * channels, *draw(4, 9, 2))]
        inputs += [torch.randn(clients * outputs, channels, *draw(1, 4, 2)), torch.randn(clients * outputs)][
            : draw(1, 2)
        ]
        assert_same_function(
            lambda x, weight, bias=None: gpu_forms.convolution(x, weight, bias, clients, *steps),
            lambda x, weight, bias=None: functional.conv2d(x, weight, bias, *steps, groups=clients),
            *inputs,
        )

    for seed in range(60):
        check(drawing(seed))


def test_volumes_pooled_in_two_passes_give_ties_to_the_same_voxel():
    def check(draw):
        options = (draw(2, 3, 3), draw(1, 2, 3), draw(0, 1, 3), draw(1, 2, 3), bool(draw(0, 1)))
        x = torch.randint(3, (draw(1, 3), draw(1, 4), *draw(5, 8, 3)))
        assert_same_function(
            lambda x: repeatable_max_pool3d(x, *options), lambda x: functional.max_pool3d(x, *options), x
        )

    for seed in range(60):
        check(drawing(seed))


class Attending(nn.Module):
    """Enough tokens for attention's backward pass to be shared among blocks."""

    def __init__(self, channels, classes):
        super().__init__()
        self.embed, self.head = nn.Linear(channels, 32), nn.Linear(32, classes)
        self.layer = nn.TransformerEncoderLayer(32, 1, 32, batch_first=True)

    def forward(self, x):
        return self.head(self.layer(self.embed(x.flatten(2).mT)).mean(1))


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize(("model", "shape"), [(Attending, (28, 28)), ("resnet18", (12, 12, 12))])
def test_attention_and_volumes_repeat_themselves(model, shape):
    base = {"data": save_blobs(shape=shape), "clients": 2, "local.batch_size": 8, "runtime.gpus_per_actor": 1}
    runs = [train({**base, "model": model}) if isinstance(model, str) else train(base, model=model) for _ in range(2)]
    assert record_of(runs[0]) == record_of(runs[1])


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*deterministic")
def test_a_layer_that_cannot_repeat_itself_still_trains():
    def adaptive(channels, classes):
        return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64, classes))

    runs = [train({"data": save_blobs(), "clients": 2, "runtime.gpus_per_actor": n}, model=adaptive) for n in (0, 1)]
    np.testing.assert_allclose(*(run["test_loss"] for run in runs), rtol=1e-3)
