"""The compiled kernels against PyTorch in float64, on random shapes."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedray.accel.kernels import CAPABILITY, dots, images
from fedray.accel.kernels.convolution import ThinConvolution, fold, geometry
from fedray.accel.kernels.fused_layers import FusedLayers
from fedray.accel.kernels.matrices import add_product
from fedray.accel.kernels.normalisation import Running, Statistics, by_channel, by_sample
from fedray.accel.kernels.planes import Recomputed, Stored
from fedray.accel.kernels.taps import Taps
from fedray.accel.kernels.winograd import Winograd

pytestmark = pytest.mark.skipif(CAPABILITY not in ("AVX2", "AVX512"), reason="the kernels are for x86")
CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
POOLS = {1: functional.max_pool1d, 2: functional.max_pool2d, 3: functional.max_pool3d}


def drawing(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    return lambda low, high, count=None: rng.integers(low, high + 1, count).tolist()


def result(work):
    out, write = work.lazy_output()
    write(out)
    return out


def repeating_the_last(x, counts):
    """Padding passes no gradient on."""
    lasts, rows = counts.repeat_interleave(x.shape[1] // len(counts)) - 1, torch.arange(len(x))[:, None]
    return torch.where((rows > lasts)[..., None, None], x.detach()[lasts, torch.arange(len(lasts))], x)


def assert_same_function(found, wanted, *inputs):
    """Values and gradients."""
    results = []
    for function, dtype in ((found, torch.float32), (wanted, torch.float64)):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        errors = torch.arange(out.numel(), dtype=torch.float64).sin().view(out.shape).to(dtype)
        results.append([out, *torch.autograd.grad(out, leaves, errors)])
    for got, expected in zip(*results):
        assert got.shape == expected.shape
        assert (got - expected).norm() <= 1e-4 * expected.norm() + 1e-5


def test_products_in_any_memory_order():
    for seed in range(150):
        draw = drawing(seed)
        stack, adding = draw(1, 4), bool(draw(0, 1))
        rows, inner, columns = (draw(1, (3, 40, 600)[draw(0, 2)]) for _ in range(3))
        out, left, right = (
            torch.randn(stack, width + 2, height + 2).mT if draw(0, 1) else torch.randn(stack, height + 2, width + 2)
            for height, width in ((rows, columns), (rows, inner), (inner, columns))
        )
        left, right = left[:, 1:-1, 1:-1], (right[:1].expand_as(right) if draw(0, 1) else right)[:, 1:-1, 1:-1]
        wanted = out.double()  # With a border, which must stay as it is.
        wanted[:, 1:-1, 1:-1].baddbmm_(left.double(), right.double(), beta=adding)
        also = None
        if right.stride(0) and draw(0, 1):
            also = torch.empty_strided(out.shape, (out.stride(0) + 7, *out.stride()[1:])).normal_()[:, 1:-1, 1:-1]
            wanted[:, 1:-1, 1:-1] += also
        add_product(out[:, 1:-1, 1:-1], left, right, adding, also)
        torch.testing.assert_close(out.double(), wanted, rtol=1e-4, atol=1e-3)


def test_a_few_rows_times_a_transposed_matrix():
    for seed in range(60):
        draw = drawing(seed)
        stack, rows, inner, columns, adding = draw(1, 3), draw(1, 20), draw(64, 150), draw(8, 40), bool(draw(0, 1))
        left, right = (torch.full((stack, count + 1, inner + 1), torch.nan) for count in (rows, columns))
        left, right = left[:, :-1, :-1].normal_(), right[:, :-1, :-1].normal_().mT
        out = torch.randn(rows + 1, stack, columns + 1).transpose(0, 1)
        wanted = out.double()
        wanted[:, :-1, :-1].baddbmm_(left.double(), right.double(), beta=adding)
        add_product(out[:, :-1, :-1], left, right, adding)
        assert dots.pays(left, right)
        torch.testing.assert_close(out.double(), wanted, rtol=1e-4, atol=1e-4)


def test_products_refuse_shapes_that_do_not_fit():
    with pytest.raises(RuntimeError, match="cannot give"):
        add_product(torch.zeros(1, 2, 3), torch.zeros(1, 2, 4), torch.zeros(1, 5, 3), True)


@pytest.mark.parametrize("pooled", [False, True])
def test_convolutions(pooled):
    def check(draw):
        rank, clients, channels, outputs, relu = draw(1, 3), draw(1, 3), draw(1, 7), draw(1, 20), bool(draw(0, 1))
        kernel, window = draw(1, 3, rank), tuple(draw(1, 2, rank))
        steps = tuple(draw(1, 2, rank)), tuple(draw(0, 2, rank)), tuple(draw(1, 2, rank))
        inputs = [torch.randn(draw(1, 5), clients * channels, *draw(7, 11, rank))]
        inputs += [torch.randn(clients * outputs, channels, *kernel), torch.randn(clients * outputs)][: draw(1, 2)]

        def found(x, weight, bias=None):
            places = geometry(x.shape, weight.shape, bias is not None, clients, *steps)
            out = result(ThinConvolution(x, weight, bias, places))
            return result(FusedLayers(Stored(out), relu=relu, window=window)) if pooled else out

        def wanted(x, weight, bias=None):
            out = CONVOLUTIONS[rank](x, weight, bias, *steps, clients)
            return POOLS[rank](out.relu() if relu else out, window) if pooled else out

        assert_same_function(found, wanted, *inputs)

    for seed in range(80):
        check(drawing(seed))


def test_winograds_convolutions():
    def check(draw):
        clients, channels, outputs, padding = draw(1, 3), draw(1, 50), draw(1, 50), tuple(draw(0, 2, 2))
        inputs = [torch.randn(draw(1, 9), clients * channels, *draw(3, 17, 2))]
        inputs += [torch.randn(clients * outputs, channels, 3, 3), torch.randn(clients * outputs)][: draw(1, 2)]
        counts = torch.tensor(draw(1, len(inputs[0]), clients)) if draw(0, 1) else None

        def wanted(x, weight, bias=None):
            out = functional.conv2d(x, weight, None, 1, padding, 1, clients)
            out = out if counts is None else repeating_the_last(out, counts)
            return out if bias is None else out + bias[:, None, None]

        assert_same_function(
            lambda x, weight, bias=None: Winograd.apply(x, weight, bias, clients, padding, counts), wanted, *inputs
        )

    for seed in range(40):
        check(drawing(seed))


def test_convolutions_tap_by_tap():
    def check(draw):
        clients, channels, outputs, kernel = draw(1, 3), draw(1, 40), draw(1, 40), draw(1, 3, 2)
        steps = draw(1, 2, 2), draw(1, 2, 2)
        x = images.packed(torch.randn(draw(1, 70), clients * channels, *draw(1, 8, 2)))
        weight, bias = images.packed(torch.randn(clients * outputs, channels, *kernel)), torch.randn(clients * outputs)
        taps, leaves = Taps(x.shape, (outputs, channels, *kernel), None, *steps), [x.double(), weight.double()]
        out = functional.conv2d(*(leaf.requires_grad_() for leaf in leaves), bias.double(), *steps, groups=clients)
        errors, change = images.packed(torch.randn(out.shape)), torch.zeros_like(weight)
        taps.add_gradient(change, x, errors)
        found = taps.convolve(x, weight, bias), taps.spread(errors, weight), change
        for got, expected in zip(found, (out, *torch.autograd.grad(out, leaves, errors.double()))):
            assert (got - expected).norm() <= 1e-5 * expected.norm()

    for seed in range(60):
        check(drawing(seed))


@pytest.mark.parametrize("recomputed", [False, True])
def test_normalising_rectifying_and_pooling(recomputed):
    def check(draw):
        rank, counts, width = draw(2, 3), draw(1, 5, draw(1, 3)), 2 * draw(1, 20)
        kind = ("none", "group", "batch", "running")[draw(0, 3)]
        relu, window, channels = bool(draw(0, 1)), tuple(draw(1, 3, rank)) if draw(0, 2) else None, len(counts) * width
        running = [[torch.zeros(channels, dtype=d), torch.ones(channels, dtype=d)] for d in (torch.float, torch.double)]
        x = 3 + torch.randn(max(counts), 2 * len(counts) if recomputed else channels, *draw(5, 9, rank))
        steps = (1,) * rank, tuple(draw(1, 2, rank)), tuple(draw(1, 2, rank))
        taps = [torch.randn(channels, 2, *draw(2, 3, rank)), torch.randn(channels)][: draw(1, 2)]

        def found(weight, bias, first, second=None):
            if recomputed:
                places = geometry(x.shape, first.shape, second is not None, len(counts), *steps)
            source = Recomputed(ThinConvolution(x, first, second, places)) if recomputed else Stored(first)
            if kind == "none":
                return result(FusedLayers(source, None, relu, window)) + 0 * (weight + bias).sum()
            if kind == "group":
                statistics = Statistics(source, None, weight, bias, by_sample(len(x), channels, 2), 1e-5, Running())
            else:
                moving, table = Running(*running[0], 0.1, kind == "running"), by_channel(len(x), channels)
                statistics = Statistics(source, torch.tensor(counts), weight, bias, table, 1e-5, moving)
            return result(FusedLayers(source, statistics, relu, window))

        def wanted(weight, bias, first, second=None):
            y = CONVOLUTIONS[rank](x.double(), first, second, *steps, len(counts)) if recomputed else first
            if kind == "group":
                y = functional.group_norm(y, 2, weight, bias)
            elif kind != "none":
                out = torch.zeros_like(y)
                for count, own in zip(counts, (slice(start, start + width) for start in range(0, channels, width))):
                    mean, variance = (tensor.data[own] for tensor in running[1])
                    out[:count, own] = functional.batch_norm(
                        y[:count, own], mean, variance, weight[own], bias[own], count > 1 and kind == "batch"
                    )
                y = out
            y = y.relu() if relu else y
            return (POOLS[rank](y, window) if window else y) + 0 * (weight + bias).sum()

        assert_same_function(found, wanted, *torch.randn(2, channels), *(taps if recomputed else [x]))
        torch.testing.assert_close(*running, check_dtype=False, rtol=1e-5, atol=1e-5)

    for seed in range(80):
        check(drawing(seed))


def test_pooling_keeps_nan_and_gives_a_tie_to_the_first():
    x = torch.tensor([[[[2.0, 2, 1, torch.nan, -1, -2], [2, 2, 5, 0, -3, -4]]]], requires_grad=True)
    out = result(FusedLayers(Stored(x), relu=True, window=(2, 2)))
    out.backward(torch.tensor([[[[1.0, 2, 3]]]]))
    torch.testing.assert_close(out.flatten(), torch.tensor([2, torch.nan, 0]), equal_nan=True)
    assert x.grad.flatten().tolist() == [1, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0]


def test_folding_puts_clients_side_by_side():
    stack = torch.randn(3, 4, 2, 5, 6)
    assert fold(stack).equal(stack.flatten(1, 2))


@pytest.mark.skipif(CAPABILITY != "AVX512", reason="the other tests already ran on AVX2")
def test_on_avx2(tmp_path, monkeypatch):
    for name, value in {"ATEN_CPU_CAPABILITY": "avx2", "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
