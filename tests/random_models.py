"""Random tiny models are composed here from a pool of layers and habits, as users write them.

A block keeps the shape of its input. It is made by a function of a generator and of one sample's shape, which is
channels × height × width for an image, tokens × width for a sequence, and one width for features.
"""

import copy
import functools
import math
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

OUTSIDE = {"calls": 0}
"""Some blocks count their calls here."""

IMAGE, TOKENS, FEATURES = "image", "tokens", "features"
ANY = (IMAGE, TOKENS, FEATURES)
USUAL = {stage: [] for stage in ANY}
"""These are the blocks of ordinary models. Most of them can be stacked."""
ODD = {stage: [] for stage in ANY}


def block(pool, *stages):
    def add(maker):
        for stage in stages or ANY:
            pool[stage].append(maker)
        return maker

    return add


class Block(nn.Module):
    """The function gets this module and the input. A part that is a bare tensor becomes a buffer."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def formula(rng, *functions):
    function = rng.choice(functions)
    return Block(lambda _, x: function(x))


def parameter(*shape, mean=0.0):
    return nn.Parameter(mean + 0.3 * torch.randn(shape))


def any_axis(rng, shape, first=0):
    axis = rng.randint(first, len(shape))
    return rng.choice([axis, axis - len(shape) - 1])


def layer(shape):
    """Give the plainest layer with weights that keeps this shape."""
    return nn.Conv2d(shape[0], shape[0], 3, padding=1) if len(shape) == 3 else nn.Linear(shape[-1], shape[-1])


def batch_norm(shape, **options):
    return (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0], eps=0.05, **options)


# Layers


@block(USUAL)
def activation(rng, shape):
    kinds = [nn.ReLU, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.ELU, nn.Mish, nn.LeakyReLU, nn.Hardswish, nn.Softplus]
    return rng.choice(kinds)()


@block(USUAL)
def in_place_activation(rng, shape):
    return nn.Sequential(layer(shape), rng.choice([nn.ReLU, nn.ReLU, nn.SiLU, nn.ReLU6])(inplace=True))


@block(USUAL, IMAGE, FEATURES)
def learnt_slope(rng, shape):
    return nn.PReLU(rng.choice([shape[0], shape[0], 1]))


@block(USUAL, IMAGE)
def convolution(rng, shape):
    channels = shape[0]
    kernel = rng.choice([1, 3, 3, 5, (1, 3)])
    options = {"groups": rng.choice([1, 1, 2, channels]), "dilation": rng.choice([1, 1, 2]), "bias": rng.random() < 0.7}
    padding = [options["dilation"] * (side // 2) for side in (kernel if isinstance(kernel, tuple) else (kernel,) * 2)]
    mode = rng.choice(["zeros", "zeros", "zeros", "replicate"])
    return nn.Conv2d(channels, channels, kernel, padding=rng.choice([padding, "same"]), padding_mode=mode, **options)


@block(USUAL, TOKENS, FEATURES)
def two_linear_layers(rng, shape):
    width = rng.choice([3, 8, 33])
    return nn.Sequential(nn.Linear(shape[-1], width, rng.random() < 0.7), nn.Tanh(), nn.Linear(width, shape[-1]))


@block(USUAL)
def batch_normed(rng, shape):
    options = rng.choice([{}, {}, {}, {"affine": False}, {"momentum": 0.5}, {"momentum": None}])
    if len(shape) == 3 and rng.random() < 0.15:
        options = {"track_running_stats": False}
    return nn.Sequential(layer(shape), batch_norm(shape, **options), rng.choice([nn.ReLU, nn.Identity])())


@block(USUAL, IMAGE)
def group_norm(rng, shape):
    return nn.GroupNorm(rng.choice([1, 2]), shape[0], 0.05, affine=rng.random() < 0.8)


@block(USUAL, IMAGE)
def instance_norm(rng, shape):
    return nn.InstanceNorm2d(shape[0], 0.05, affine=rng.random() < 0.5, track_running_stats=rng.random() < 0.3)


@block(USUAL)
def layer_norm(rng, shape):
    axes = rng.choice([shape, shape[-1:]])
    return nn.LayerNorm(axes, 0.05, elementwise_affine=rng.random() < 0.8, bias=rng.random() < 0.8)


@block(USUAL, IMAGE)
def channels_last_layers(rng, shape):
    inner = nn.Sequential(nn.LayerNorm(shape[0], 0.05), nn.Linear(shape[0], shape[0]))
    return Block(lambda m, x: x + m.inner(x.permute(0, 2, 3, 1)).movedim(-1, 1), inner=inner)


@block(USUAL, IMAGE)
def squeeze_and_excite(rng, shape):
    gate = nn.Linear(shape[0], shape[0])
    return Block(lambda m, x: x * m.gate(x.mean((2, 3))).sigmoid()[:, :, None, None], gate=gate)


@block(USUAL, IMAGE)
def smoothing(rng, shape):
    sides = shape[1:]
    return formula(
        rng,
        lambda x: functional.avg_pool2d(x, 3, 1, 1),
        lambda x: x + functional.interpolate(functional.adaptive_avg_pool2d(x, 2), sides, mode="bilinear"),
        lambda x: functional.pad(x, (1, 0, 0, 1))[..., 1:, :-1],
        lambda x: x.transpose(2, 3),
        lambda x: x * x.flatten(2).softmax(-1).view(-1, *shape) * 4,
    )


@block(USUAL)
def residual(rng, shape):
    inner = nn.Sequential(layer(shape), rng.choice(USUAL[ANY[3 - len(shape)]][:6])(rng, shape))
    return Block(lambda m, x: x + m.inner(x), inner=inner)


@block(USUAL)
def shared_layer(rng, shape):
    first, second = layer(shape), layer(shape)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), rng.choice([first, second]))


@block(USUAL)
def used_after_its_normalisation(rng, shape):
    def forward(m, x):
        inner = m.layer(x)
        normed = m.norm(inner)
        rectified = functional.relu(normed)
        return rectified + inner.mul(0.3) if m.keeps_both else inner

    return Block(forward, layer=layer(shape), norm=batch_norm(shape), keeps_both=rng.random() < 0.7)


@block(USUAL)
def scale_and_shift(rng, shape):
    by_channel = (shape[0], *(1,) * (len(shape) - 1))
    size = rng.choice([by_channel, by_channel, shape, shape[-1:], (1, *by_channel), (1,), ()])
    return Block(lambda m, x: x * m.scale + m.shift, scale=parameter(*size, mean=1), shift=parameter(*size))


@block(USUAL)
def constant(rng, shape):
    size = rng.choice([shape, shape[-1:], (shape[0], *(1,) * (len(shape) - 1)), ()])
    module = Block(lambda m, x: x + m.table)
    if rng.random() < 0.3:
        module.table = torch.randn(size)
    else:
        module.register_buffer("table", torch.randn(size), persistent=rng.random() < 0.5)
    return module


@block(USUAL)
def clamp(rng, shape):
    return formula(
        rng,
        lambda x: x.clamp(-0.4, 0.6),
        lambda x: x.clone().clamp_(min=-0.2),
        lambda x: torch.where(x > 0.1, x, 0.3 * x),
        lambda x: torch.maximum(x, x.sin()),
        lambda x: x + (x.sign() - x).detach() * 0.0,
    )


@block(USUAL)
def along_an_axis(rng, shape):
    axis = any_axis(rng, shape, first=1)
    return formula(
        rng,
        lambda x: x + x.softmax(axis),
        lambda x: x + 0.2 * functional.log_softmax(x, dim=axis),
        lambda x: x + functional.normalize(x + 1, dim=axis),
    )


@block(USUAL, IMAGE, TOKENS)
def regrouped(rng, shape):
    count = math.prod(shape)
    view = rng.choice([(count,), (2, count // 2), (count // 2, 2), (1, count), (shape[0], -1)])
    axis = any_axis(rng, view, first=1)
    reads_size = rng.random() < 0.7

    def forward(_, x):
        rows = x.size(0) if reads_size else len(x)
        return x + x.reshape(rows, *view).softmax(axis).view(rows, *shape)

    return Block(forward)


# Reductions over any axis, and other functions that may couple samples or clients


@block(USUAL)
@block(ODD)
def reduction(rng, shape):
    name = rng.choice(["mean", "sum", "amax", "amin", "logsumexp", "var", "norm"])
    axes = sorted({rng.randint(0, len(shape)) for _ in range(rng.randint(1, 2))})
    options = {"correction": 0} if name == "var" else {}
    # A faint term would get past any trial of the numbers.
    strength = rng.choice([0.3, 0.01])

    def forward(_, x):
        return x - strength * (0.2 * getattr(x.sin() + 2, name)(dim=axes, keepdim=True, **options)).sin()

    return Block(forward)


@block(ODD)
def whole_batch(rng, shape):
    axis = any_axis(rng, shape)
    return formula(
        rng,
        lambda x: x - 0.5 * x.mean(),
        lambda x: x / (1 + x.abs().max()),
        lambda x: x * (3 / (x.norm() + 0.1)).clamp(max=1),
        lambda x: x.clamp(max=x.detach().mean() + 0.5),
        lambda x: x + 0.3 * x.roll(1, axis),
        lambda x: x + 0.3 * x.flip(axis),
        lambda x: x + 0.1 * x.cumsum(axis),
        lambda x: x + x.softmax(axis),
        lambda x: x + 0.2 * x[:1],
        lambda x: x + 0.2 * x[:, :1],
        lambda x: torch.cat(x.chunk(2, axis)[::-1], axis),
        lambda x: x + 0.2 * torch.cat(x.tensor_split((x.detach().flatten()[:1] > 0).long(), 1)[::-1], 1),
        lambda x: x + 0.1 * (x.flatten(1) @ x.flatten(1).T).softmax(1).matmul(x.flatten(1)).view_as(x),
        lambda x: x * torch.linspace(0.5, 1.5, x.shape[-1]),
        lambda x: x * x.shape[1] ** -0.1 * (1 + 1 / x.numel()),
        lambda x: x + torch.tensor(0.25),
        lambda x: torch.fft.irfft(torch.fft.rfft(x) * 0.9, x.shape[-1]),
    )


@block(ODD, IMAGE)
def rows_as_samples(rng, shape):
    """BatchNorm gets more rows than there are samples."""
    return Block(lambda m, x: m.norm(x.flatten(0, 1)).view(x.shape), norm=batch_norm(shape[1:]))


@block(ODD, IMAGE)
def other_image_layers(rng, shape):
    return rng.choice(
        [
            lambda: nn.ConvTranspose2d(shape[0], shape[0], 3, padding=1),
            lambda: nn.LocalResponseNorm(2, alpha=0.5),
            lambda: nn.ChannelShuffle(2),
            lambda: nn.Softmax2d(),
            lambda: nn.RMSNorm(shape, 0.05),
        ]
    )()


@block(ODD)
def changed_through_a_view(rng, shape):
    def forward(m, x):
        x = m.layer(x)
        x.flatten(1).mul_(0.5) if m.flattens else x[:, :1].add_(0.5)
        return x

    return Block(forward, layer=layer(shape), flattens=rng.random() < 0.5)


# Attention and recurrent layers


@block(USUAL, TOKENS)
def attention(rng, shape):
    tokens, width = shape
    if rng.random() < 0.3:
        return nn.TransformerEncoderLayer(width, 2, 8, 0.0, batch_first=True, norm_first=rng.random() < 0.5)
    if rng.random() < 0.4:
        heads = nn.MultiheadAttention(width, 2, batch_first=True)
        return Block(lambda m, x: x + m.heads(x, x, x)[0], heads=heads)

    def by_hand(m, x):
        query, key, value = m.project(x).chunk(3, -1)
        if m.fused:
            return x + functional.scaled_dot_product_attention(query, key, value, m.mask)
        return x + (query @ key.mT + m.mask).softmax(-1) @ value

    mask = torch.full((tokens, tokens), -torch.inf).triu(1)
    return Block(by_hand, project=nn.Linear(width, 3 * width), mask=mask, fused=rng.random() < 0.5)


@block(ODD, TOKENS)
def recurrent(rng, shape):
    width = shape[1]
    if rng.random() < 0.3:
        return Block(_cell_by_cell, cell=rng.choice([nn.GRUCell, nn.RNNCell])(width, width))
    both_ways = rng.random() < 0.3
    kind = rng.choice([nn.LSTM, nn.GRU, nn.RNN])
    inner = kind(width, width // (1 + both_ways), batch_first=rng.random() < 0.8, bidirectional=both_ways)
    return Block(lambda m, x: x + m.inner(x)[0], inner=inner)


def _cell_by_cell(m, x):
    state = None
    for token in x.unbind(1)[:3]:
        state = m.cell(token, state)
    return x + state[:, None]


@block(ODD, TOKENS, FEATURES)
def table_through_a_layer(rng, shape):
    """A linear layer's rows are not the samples. They are fixed, or they are learnt too."""
    rows, width = rng.choice([3, 4, 8]), rng.choice([16, 384])

    def forward(m, x):
        keys = m.project(m.table.weight)
        return x + (m.query(x) @ keys.T * 0.3).softmax(-1) @ keys[:, : shape[-1]].tanh()

    out = max(width, shape[-1])
    table = nn.Embedding(rows, width) if rng.random() < 0.6 else Block(None, weight=torch.randn(rows, width))
    return Block(forward, project=nn.Linear(width, out), table=table, query=nn.Linear(shape[-1], out))


@block(ODD, FEATURES)
def looked_up(rng, shape):
    return Block(lambda m, x: x + m.table((x[:, 0] > 0).long()), table=nn.Embedding(2, shape[0], max_norm=1.0))


# Hooks, and functions with a backward pass of their own


@block(ODD)
def module_hook(rng, shape):
    inner = layer(shape)
    rng.choice(
        [
            lambda: inner.register_forward_hook(lambda _, inputs, out: out - 0.5 * out.mean(0)),
            lambda: inner.register_forward_pre_hook(lambda _, inputs: inputs[0].tanh()),
            lambda: inner.register_full_backward_pre_hook(lambda _, grads: (_clipped(grads[0]),)),
        ]
    )()
    return nn.Sequential(inner, nn.Tanh())


def _clipped(gradient):
    return gradient * (0.02 / (gradient.norm() + 1e-9)).clamp(max=1)


@block(ODD)
def parameter_hook(rng, shape):
    inner = layer(shape)
    if rng.random() < 0.5:
        inner.weight.register_hook(rng.choice([_clipped, torch.zeros_like]))
    else:
        inner.weight.register_post_accumulate_grad_hook(_doubled_in_place)
    return inner


def _doubled_in_place(weight):
    weight.grad.mul_(2)


@block(ODD)
def hook_set_in_a_pass(rng, shape):
    def forward(m, x):
        out = m.layer(x)
        if m.training and m.on_output:
            out.register_hook(_clipped)
        elif m.training and not m.is_hooked:
            m.layer.weight.register_hook(lambda gradient: 0.5 * gradient)
            m.is_hooked = True
        return out

    return Block(forward, layer=layer(shape), on_output=rng.random() < 0.5, is_hooked=False)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, style):
        if style == "in place":
            ctx.mark_dirty(x)
        return x.clone() if style == "copy" else x

    @staticmethod
    def backward(ctx, gradient):
        return gradient - 0.05 * gradient.mean(0) - 0.05 * gradient.mean(1, keepdim=True), None


@block(ODD)
def own_function(rng, shape):
    style = rng.choice(["copy", "same", "in place"])
    return Block(lambda m, x: Reversal.apply(m.layer(x), style) * 1.0, layer=layer(shape))


@block(ODD)
def checkpointed(rng, shape):
    return Block(lambda m, x: checkpoint(m.layer, x, use_reentrant=False), layer=layer(shape))


# Aliases, and weights that are used in other ways


@block(ODD)
def alias(rng, shape):
    scale = parameter(shape[-1], mean=1)
    return rng.choice(
        [
            lambda: Block(lambda m, x: x * m.listed[0], scale=scale, listed=[scale]),
            lambda: Block(lambda m, x: x * m.scale + m.named["scale"], scale=scale, named={"scale": scale}),
            lambda: Block(lambda m, x: x * scale, scale=scale),
            lambda: Block(lambda m, x: x * m.scale * m.again, scale=scale, again=scale),
            lambda: Block(lambda m, x: x * m.scale + m.views[0], scale=scale, views=[scale.detach()]),
            lambda: Block(lambda m, x: x * next(m.parameters()), scale=scale),
        ]
    )()


@block(ODD, TOKENS, FEATURES)
def tied_transpose(rng, shape):
    return Block(
        lambda m, x: functional.linear(m.encode(x).tanh(), m.encode.weight.T), encode=nn.Linear(shape[-1], 150)
    )


@block(ODD)
def reparametrised(rng, shape):
    return rng.choice([parametrizations.weight_norm, parametrizations.spectral_norm])(layer(shape))


@block(ODD)
def capped_weights(rng, shape):
    def in_data(m, x):
        weight = m.layer.weight.data
        weight.mul_((m.cap / weight.norm()).clamp(max=1))
        return m.layer(x)

    def without_autograd(m, x):
        with torch.no_grad():
            m.layer.weight.clamp_(-0.1 * m.cap, 0.1 * m.cap)
        return m.layer(x)

    def in_the_graph(m, x):
        return m.layer(x) * (m.cap / m.layer.weight.norm()).clamp(max=1)

    return Block(rng.choice([in_data, without_autograd, in_the_graph]), layer=layer(shape), cap=rng.choice([1.0, 3.0]))


@block(ODD)
def frozen_or_unused(rng, shape):
    inner = layer(shape)
    if rng.random() < 0.5:
        return Block(lambda m, x: x, unused=inner)
    rng.choice([inner, inner.weight, inner.bias]).requires_grad_(False)
    return inner


@block(ODD)
def frozen_after_some_steps(rng, shape):
    def forward(m, x):
        m.calls += 1
        if m.calls == 3:
            m.layer.weight.requires_grad_(False)
        return m.layer(x)

    return Block(forward, layer=layer(shape), calls=0)


@block(ODD)
def mean_teacher(rng, shape):
    """The teacher starts as a copy, so it only moves once the student has."""

    def forward(m, x):
        if m.training:
            for follower, leader in zip(m.teacher.parameters(), m.student.parameters()):
                follower.data.lerp_(leader.data, 0.5)
        return m.student(x) + m.teacher(x.detach())

    student = layer(shape)
    return Block(forward, student=student, teacher=copy.deepcopy(student).requires_grad_(False))


# Branches


@block(ODD)
def branch(rng, shape):
    """Another block runs only sometimes, and often never in a trial before the first round."""
    size = rng.choice([1, 2, 3, 5])
    level = rng.choice([0.0, 0.02, 0.3])
    condition = rng.choice(
        [
            lambda m, x: len(x) == size,
            lambda m, x: x.shape[0] < size,
            lambda m, x: x.size(0) in {size, 7},
            lambda m, x: x.numel() > size * math.prod(shape),
            lambda m, x: m.training,
            lambda m, x: not m.training,
            lambda m, x: x.flatten()[0] > level,
            lambda m, x: x.mean().item() > level,
            lambda m, x: len(x[x > 1.5]) > 2,
        ]
    )
    inner = rng.choice(rng.choice([USUAL, ODD])[ANY[3 - len(shape)]])(rng, shape)
    return Block(lambda m, x: m.inner(x) if condition(m, x) else x, inner=inner)


# State that changes


@block(USUAL)
def step_counter(rng, shape):
    def forward(m, x):
        if m.training:
            m.steps += 1
        return x * m.steps.float().mul(0.1).cos() if m.is_read else x

    steps = torch.zeros((), dtype=rng.choice([torch.long, torch.float]))
    return Block(forward, steps=steps, is_read=rng.random() < 0.4)


@block(ODD)
def moving_buffer(rng, shape):
    def in_place(m, x):
        if m.training:
            m.mean.lerp_(x.detach().mean(0), 0.3)
        return x - m.mean

    def replaced(m, x):
        if m.training:
            m.mean = 0.7 * m.mean + 0.3 * x.detach().mean(0)
        return x - m.mean

    def counted(m, x):
        m.mean += (x > 0.123).sum(0)
        return x

    forward = rng.choice([in_place, replaced, counted])
    module = Block(forward)
    first = torch.zeros(shape, dtype=torch.long if forward is counted else torch.float)
    module.register_buffer("mean", first, persistent=rng.random() < 0.7)
    return module


@block(ODD)
def python_counter(rng, shape):
    """The count shows only after a few calls."""

    def in_an_attribute(m, x):
        m.calls += 1
        return x * (0.5 if m.calls > 2 else 1)

    def in_a_list(m, x):
        m.sizes.append(x.size(0))
        return x * (0.5 if len(m.sizes) > 2 else 1)

    def in_a_global(m, x):
        OUTSIDE["calls"] += 1
        return x * (0.5 if OUTSIDE["calls"] % 16 > 9 else 1)

    return Block(rng.choice([in_an_attribute, in_a_list, in_a_global]), calls=0, sizes=[])


# Whole models


@dataclass(frozen=True)
class Case:
    seed: int
    shape: tuple[int, int, int]
    """This is height × width × channels."""
    sizes: list[int]
    settings: dict
    rounds: int
    own_starts: bool

    @property
    def factory(self):
        return functools.partial(build, self.seed, self.shape[0])


def case(seed):
    """Draw the clients and the settings. Each case has enough steps of one shape for a replay."""
    rng = random.Random(f"case {seed}")
    settings = {"local.batch_size": rng.choice([4, 4, 6]), "local.lr": rng.choice([0.02, 0.05])}
    settings |= rng.choice(
        [
            *[{}] * 5,
            {"local.momentum": 0.5},
            {"local.weight_decay": 0.3},
            {"local.momentum": 0.8, "local.weight_decay": 0.05, "local.lr": 0.01},
            {"local.clip": 0.3},
            {"local.steps": 3},
            {"algorithm.kind": "fedprox", "algorithm.mu": 1.0},
            {"algorithm.kind": "scaffold"},
            {"local.optimizer": "adamw", "local.lr": 0.002, "local.weight_decay": 0.3},
        ]
    )
    batch = settings["local.batch_size"]
    sizes = [rng.randint(batch + 1, 2 * batch + 1), rng.randint(batch + 1, 2 * batch), rng.randint(1, 2 * batch)]
    # A step is recorded when it comes for the sixth time. A deferred step comes only once in a job.
    rounds = rng.choice([4, 8])
    if "local.steps" not in settings:
        settings["local.epochs"] = 8 // rounds
    side = rng.choice([4, 6, 8, 8, 9])
    shape = (side, side, rng.choice([1, 3]))
    return Case(seed, shape, sorted(sizes, reverse=True), settings, rounds, own_starts=rng.random() < 0.3)


def build(seed, side, channels, classes):
    """Give a chain of a stem, blocks on images, perhaps on tokens, and on features, and a head."""
    rng = random.Random(f"model {seed}")
    torch.manual_seed(seed)
    odd_share = rng.choice([0, 0, 0.3, 0.5])
    model = nn.Sequential()

    def add_blocks(stage, shape, most):
        for _ in range(rng.randint(0, most)):
            maker = rng.choice((ODD if rng.random() < odd_share else USUAL)[stage])
            model.add_module(f"{maker.__name__}_{len(model)}", maker(rng, shape))

    # Wide layers take the accelerator's other forms: Winograd's, products on tiny images, and deferred steps.
    width = rng.choice([2, 4, 6, 6, 16, 64 if side == 4 else 18])
    model.append(nn.Conv2d(channels, width, 3, padding=1))
    add_blocks(IMAGE, (width, side, side), 2)
    if rng.random() < 0.6:
        side //= 2
        model.append(rng.choice([nn.MaxPool2d, nn.MaxPool2d, nn.AvgPool2d])(2))
        add_blocks(IMAGE, (width, side, side), 1)
    features = width * side**2
    if rng.random() < 0.25:
        model.append(Block(lambda _, x: x.flatten(2).transpose(1, 2)))
        add_blocks(TOKENS, (side**2, width), 3)
        model.append(Block(lambda _, x: x.mean(1)))
        features = width
    elif rng.random() < 0.3:
        model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        features = width
    else:
        model.append(rng.choice([nn.Flatten(), Block(lambda _, x: x.reshape(x.size(0), -1))]))
    hidden = rng.choice([6, 10, 96])
    model.extend([nn.Linear(features, hidden), nn.Tanh()])
    add_blocks(FEATURES, (hidden,), 2)
    return model.append(nn.Linear(hidden, classes))
