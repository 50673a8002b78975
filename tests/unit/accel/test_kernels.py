"""These compare the compiled kernels with PyTorch in float64, on random shapes."""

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
    """Seed PyTorch, and return a function that draws one integer, or a list of them, between inclusive bounds."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    return lambda low, high, count=None: rng.integers(low, high + 1, count).tolist()


def coin(draw):
    return draw(0, 1) == 1


def one_of(draw, *options):
    return options[draw(0, len(options) - 1)]


def weight_and_maybe_bias(draw, *shape):
    weight = torch.randn(shape)
    bias = torch.randn(shape[0])
    return [weight, bias] if coin(draw) else [weight]


def computed(layer):
    """Return a lazy output with its values filled in."""
    out, fill = layer.lazy_output()
    fill(out)
    return out


def repeat_last_real_sample(x, counts):
    """Replace each client's padding by its last real sample, without passing any gradient on."""
    last_by_channel = counts.repeat_interleave(x.shape[1] // len(counts)) - 1
    is_padding = torch.arange(len(x))[:, None] > last_by_channel
    last_samples = x.detach()[last_by_channel, torch.arange(x.shape[1])]
    return torch.where(is_padding[..., None, None], last_samples, x)


def output_and_gradients(function, inputs, dtype):
    leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    grad_output = torch.arange(out.numel(), dtype=torch.float64).sin().view(out.shape).to(dtype)
    return [out, *torch.autograd.grad(out, leaves, grad_output)]


def assert_same_function(found, wanted, *inputs):
    """Assert that `found` in float32 has the output and the gradients of `wanted` in float64."""
    results = output_and_gradients(found, inputs, torch.float32)
    references = output_and_gradients(wanted, inputs, torch.float64)
    for got, expected in zip(results, references):
        assert got.shape == expected.shape
        assert (got - expected).norm() <= 1e-4 * expected.norm() + 1e-5


def test_products_in_any_memory_order():
    def with_border(draw, stack, height, width):
        if coin(draw):
            return torch.randn(stack, width + 2, height + 2).mT
        return torch.randn(stack, height + 2, width + 2)

    inside = np.s_[:, 1:-1, 1:-1]
    for seed in range(150):
        draw = drawing(seed)
        stack = draw(1, 4)
        adding = coin(draw)
        rows, inner, columns = (draw(1, one_of(draw, 3, 40, 600)) for _ in range(3))
        out = with_border(draw, stack, rows, columns)
        left = with_border(draw, stack, rows, inner)[inside]
        right = with_border(draw, stack, inner, columns)[inside]
        if coin(draw):
            right = right[:1].expand_as(right)
        wanted = out.double()  # This includes the border, which must stay as it is.
        wanted[inside].baddbmm_(left.double(), right.double(), beta=1 if adding else 0)
        also = None
        if right.stride(0) != 0 and coin(draw):
            also = torch.empty_strided(out.shape, (out.stride(0) + 7, *out.stride()[1:])).normal_()[inside]
            wanted[inside] += also
        add_product(out[inside], left, right, adding, also)
        torch.testing.assert_close(out.double(), wanted, rtol=1e-4, atol=1e-3)


def test_a_few_rows_times_a_transposed_matrix():
    inside = np.s_[:, :-1, :-1]
    for seed in range(60):
        draw = drawing(seed)
        stack = draw(1, 3)
        rows = draw(1, 20)
        inner = draw(64, 150)
        columns = draw(8, 40)
        adding = coin(draw)
        # Reading past the end of a row would bring in NaN.
        left = torch.full((stack, rows + 1, inner + 1), torch.nan)[inside].normal_()
        right = torch.full((stack, columns + 1, inner + 1), torch.nan)[inside].normal_().mT
        out = torch.randn(rows + 1, stack, columns + 1).transpose(0, 1)
        wanted = out.double()
        wanted[inside].baddbmm_(left.double(), right.double(), beta=1 if adding else 0)
        add_product(out[inside], left, right, adding)
        assert dots.is_faster(left, right)
        torch.testing.assert_close(out.double(), wanted, rtol=1e-4, atol=1e-4)


def test_products_refuse_shapes_that_do_not_fit():
    with pytest.raises(RuntimeError, match="cannot give"):
        add_product(torch.zeros(1, 2, 3), torch.zeros(1, 2, 4), torch.zeros(1, 5, 3), True)


@pytest.mark.parametrize("pooled", [False, True])
def test_convolutions(pooled):
    def check(draw):
        rank = draw(1, 3)
        clients = draw(1, 3)
        channels = draw(1, 7)
        outputs = draw(1, 20)
        relu = coin(draw)
        kernel = draw(1, 3, rank)
        window = tuple(draw(1, 2, rank))
        stride = tuple(draw(1, 2, rank))
        padding = tuple(draw(0, 2, rank))
        dilation = tuple(draw(1, 2, rank))
        x = torch.randn(draw(1, 5), clients * channels, *draw(7, 11, rank))

        def found(x, weight, bias=None):
            tables = geometry(x.shape, weight.shape, bias is not None, clients, stride, padding, dilation)
            out = computed(ThinConvolution(x, weight, bias, tables))
            return computed(FusedLayers(Stored(out), relu=relu, window=window)) if pooled else out

        def wanted(x, weight, bias=None):
            out = CONVOLUTIONS[rank](x, weight, bias, stride, padding, dilation, clients)
            return POOLS[rank](out.relu() if relu else out, window) if pooled else out

        assert_same_function(found, wanted, x, *weight_and_maybe_bias(draw, clients * outputs, channels, *kernel))

    for seed in range(80):
        check(drawing(seed))


def test_winograds_convolutions():
    def check(draw):
        clients = draw(1, 3)
        channels = draw(1, 50)
        outputs = draw(1, 50)
        padding = tuple(draw(0, 2, 2))
        x = torch.randn(draw(1, 9), clients * channels, *draw(3, 17, 2))
        parameters = weight_and_maybe_bias(draw, clients * outputs, channels, 3, 3)
        counts = torch.tensor(draw(1, len(x), clients)) if coin(draw) else None

        def found(x, weight, bias=None):
            return Winograd.apply(x, weight, bias, clients, padding, counts)

        def wanted(x, weight, bias=None):
            out = functional.conv2d(x, weight, padding=padding, groups=clients)
            if counts is not None:
                out = repeat_last_real_sample(out, counts)
            return out if bias is None else out + bias[:, None, None]

        assert_same_function(found, wanted, x, *parameters)

    for seed in range(40):
        check(drawing(seed))


def test_convolutions_tap_by_tap():
    for seed in range(60):
        draw = drawing(seed)
        clients = draw(1, 3)
        channels = draw(1, 40)
        outputs = draw(1, 40)
        kernel = draw(1, 3, 2)
        stride = draw(1, 2, 2)
        padding = draw(1, 2, 2)
        x = images.channels_last(torch.randn(draw(1, 70), clients * channels, *draw(1, 8, 2)))
        weight = images.channels_last(torch.randn(clients * outputs, channels, *kernel))
        bias = torch.randn(clients * outputs)

        leaves = [x.double().requires_grad_(), weight.double().requires_grad_()]
        out = functional.conv2d(*leaves, bias.double(), stride, padding, groups=clients)
        grad_output = images.channels_last(torch.randn(out.shape))
        wanted = (out, *torch.autograd.grad(out, leaves, grad_output.double()))

        taps = Taps(x.shape, (outputs, channels, *kernel), None, stride, padding)
        grad_weight = torch.zeros_like(weight)
        taps.add_gradient(grad_weight, x, grad_output)
        found = (taps.convolve(x, weight, bias), taps.input_gradient(grad_output, weight), grad_weight)
        for got, expected in zip(found, wanted):
            assert (got - expected).norm() <= 1e-5 * expected.norm()


def batch_norm_by_client(x, counts, running, weight, bias):
    """Apply BatchNorm to each client's channels and real samples alone. The padding gives zeros."""
    out = torch.zeros_like(x)
    width = x.shape[1] // len(counts)
    for client, count in enumerate(counts):
        own = slice(client * width, (client + 1) * width)
        training = count > 1 and not running.used
        out[:count, own] = functional.batch_norm(
            x[:count, own], running.mean.data[own], running.variance.data[own], weight[own], bias[own], training
        )
    return out


@pytest.mark.parametrize("recomputed", [False, True])
def test_normalising_rectifying_and_pooling(recomputed):
    def check(draw):
        rank = draw(2, 3)
        clients = draw(1, 3)
        counts = draw(1, 5, clients)
        channels = clients * 2 * draw(1, 20)
        norm = one_of(draw, "none", "group", "batch", "running")
        relu = coin(draw)
        window = None if draw(0, 2) == 0 else tuple(draw(1, 3, rank))
        x = 3 + torch.randn(max(counts), 2 * clients if recomputed else channels, *draw(5, 9, rank))
        stride = (1,) * rank
        padding = tuple(draw(1, 2, rank))
        dilation = tuple(draw(1, 2, rank))
        convolution_parameters = weight_and_maybe_bias(draw, channels, 2, *draw(2, 3, rank))
        running = Running(torch.zeros(channels), torch.ones(channels), momentum=0.1, used=norm == "running")
        wanted_running = running._replace(mean=running.mean.double(), variance=running.variance.double())

        def recomputed_source(weight, bias=None):
            tables = geometry(x.shape, weight.shape, bias is not None, clients, stride, padding, dilation)
            return Recomputed(ThinConvolution(x, weight, bias, tables))

        def convolved(weight, bias=None):
            return CONVOLUTIONS[rank](x.double(), weight, bias, stride, padding, dilation, clients)

        def no_effect_of(weight, bias):
            """This keeps both in autograd's graph when there is no normalisation to use them."""
            return 0 * (weight + bias).sum()

        def found(weight, bias, *inputs):
            source = recomputed_source(*inputs) if recomputed else Stored(*inputs)
            if norm == "none":
                return computed(FusedLayers(source, None, relu, window)) + no_effect_of(weight, bias)
            if norm == "group":
                statistics = Statistics(source, None, weight, bias, by_sample(len(x), channels, 2), 1e-5, Running())
            else:
                groups = by_channel(len(x), channels)
                statistics = Statistics(source, torch.tensor(counts), weight, bias, groups, 1e-5, running)
            return computed(FusedLayers(source, statistics, relu, window))

        def wanted(weight, bias, *inputs):
            out = convolved(*inputs) if recomputed else inputs[0]
            if norm == "group":
                out = functional.group_norm(out, 2, weight, bias)
            elif norm != "none":
                out = batch_norm_by_client(out, counts, wanted_running, weight, bias)
            if relu:
                out = out.relu()
            if window:
                out = POOLS[rank](out, window)
            return out + no_effect_of(weight, bias)

        weight, bias = torch.randn(2, channels)
        assert_same_function(found, wanted, weight, bias, *(convolution_parameters if recomputed else [x]))
        torch.testing.assert_close(running.mean.double(), wanted_running.mean, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(running.variance.double(), wanted_running.variance, rtol=1e-5, atol=1e-5)

    for seed in range(80):
        check(drawing(seed))


def test_pooling_keeps_nan_and_gives_a_tie_to_the_first():
    x = torch.tensor([[[[2.0, 2, 1, torch.nan, -1, -2], [2, 2, 5, 0, -3, -4]]]], requires_grad=True)
    out = computed(FusedLayers(Stored(x), relu=True, window=(2, 2)))
    out.backward(torch.tensor([[[[1.0, 2, 3]]]]))
    torch.testing.assert_close(out.flatten(), torch.tensor([2, torch.nan, 0]), equal_nan=True)
    assert x.grad.flatten().tolist() == [1, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0]


def test_folding_puts_clients_side_by_side():
    stack = torch.randn(3, 4, 2, 5, 6)
    assert fold(stack).equal(stack.flatten(1, 2))


@pytest.mark.skipif(CAPABILITY != "AVX512", reason="the other tests already ran on AVX2")
def test_on_avx2(tmp_path, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    monkeypatch.setenv("NUMBA_CPU_NAME", "haswell")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
