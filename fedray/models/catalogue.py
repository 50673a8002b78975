"""Each built-in model is a plain `nn.Module`, and gets no help that a user's own would not."""

import math
from collections import OrderedDict

from torch import Tensor, nn

from fedray.base.errors import InputError
from fedray.base.monai_loading import monai

_CONV = {2: nn.Conv2d, 3: nn.Conv3d}
_NORM = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
_POOL = {2: nn.MaxPool2d, 3: nn.MaxPool3d}


def _chain(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def mlp(channels: int, classes: int, size: tuple[int, ...] = (28, 28)) -> nn.Module:
    """Two hidden layers of 200 (McMahan et al., 2017)."""
    return _chain(
        flatten=nn.Flatten(),
        fc1=nn.Linear(channels * math.prod(size), 200),
        relu1=nn.ReLU(),
        fc2=nn.Linear(200, 200),
        relu2=nn.ReLU(),
        head=nn.Linear(200, classes),
    )


def linear(channels: int, classes: int, size: tuple[int, ...] = ()) -> nn.Module:
    """Logistic or linear regression."""
    return _chain(flatten=nn.Flatten(), head=nn.Linear(channels * math.prod(size), classes))


class Lstm(nn.Module):
    """One LSTM layer reads tokens, of which 0 is padding. To classify a text, its outputs are max-pooled."""

    def __init__(self, vocabulary: int, classes: int, each_token: bool) -> None:
        super().__init__()
        width = 256 if each_token else 64
        self.embedding = nn.Embedding(vocabulary, 32, padding_idx=0)
        nn.init.normal_(self.embedding.weight[1:], std=0.1)  # At PyTorch's own 1, rare words stay noise for long.
        self.lstm = nn.LSTM(32, width, batch_first=True)
        self.head = nn.Linear(width, classes)
        self.each_token = each_token

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(tokens))
        if not self.each_token:
            states = states.masked_fill(tokens[..., None] == 0, -1).amax(dim=1)
        return self.head(states)


def lenet(channels: int, classes: int, size: tuple[int, ...] = (28, 28)) -> nn.Module:
    """LeNet-5, with ReLU and max-pooling."""
    if min(size) < 12:
        raise InputError("model.input_size: lenet needs 12 pixels or more. Raise it.")
    conv = _CONV[len(size)]
    pool = _POOL[len(size)]
    return _chain(
        conv1=conv(channels, 6, 5, padding=2),
        relu1=nn.ReLU(),
        pool1=pool(2),
        conv2=conv(6, 16, 5),
        relu2=nn.ReLU(),
        pool2=pool(2),
        flatten=nn.Flatten(),
        fc1=nn.Linear(16 * math.prod((side // 2 - 4) // 2 for side in size), 120),
        relu3=nn.ReLU(),
        fc2=nn.Linear(120, 84),
        relu4=nn.ReLU(),
        head=nn.Linear(84, classes),
    )


def cnn(channels: int, classes: int, size: tuple[int, ...] = (28, 28)) -> nn.Module:
    """Stages of convolution, BatchNorm and pooling, from 16 channels up, until the image is under 4 pixels.

    The normalised hidden layer keeps the head's curvature low. Without it, SCAFFOLD and LoRA need a lower rate.
    """
    rank = len(size)
    stages: dict[str, nn.Module] = {}
    while not stages or max(size) >= 4:
        width = min(16 * 2 ** len(stages), 128)
        halve = tuple(min(2, side) for side in size)
        stages[f"stage{len(stages) + 1}"] = _chain(
            conv=_CONV[rank](channels, width, 3, padding=1, bias=False),
            norm=_NORM[rank](width),
            pool=_POOL[rank](halve),
            relu=nn.ReLU(),
        )
        channels = width
        size = tuple(side // step for side, step in zip(size, halve))
    hidden = _chain(fc=nn.Linear(channels * math.prod(size), 64), norm=nn.LayerNorm(64), relu=nn.ReLU())
    return _chain(**stages, flatten=nn.Flatten(), hidden=hidden, head=nn.Linear(64, classes))


def unet(channels: int, classes: int, size: tuple[int, ...] = (96, 96)) -> nn.Module:
    """MONAI's U-Net, with 16 to 128 channels and two residual units a level. `classes` counts the background."""
    if any(side % 8 for side in size) or max(size) < 16:
        raise InputError(
            f"data.patch: unet halves a patch three times, so {list(size)} will not do. Use multiples of 8, from 16."
        )
    widths = (16, 32, 64, 128)
    return monai().networks.nets.UNet(len(size), channels, classes, widths, strides=(2, 2, 2), num_res_units=2)


SMALL_MODELS = {"cnn": cnn, "mlp": mlp, "linear": linear, "lenet": lenet, "unet": unet}


def resnet(name: str, channels: int, classes: int, rank: int = 2, small_stem: bool = False) -> nn.Module:
    """torchvision's ResNet. The small stem, as in the MedMNIST paper, is 3×3 with no stride and no pooling."""
    import torchvision

    model = torchvision.models.get_model(name, num_classes=classes)
    kernel, stride = (3, 1) if small_stem else (7, 2)
    model.conv1 = _kaiming(nn.Conv2d(channels, 64, kernel, stride, kernel // 2, bias=False))
    if small_stem:
        model.maxpool = nn.Identity()
    if rank == 3:
        for path, layer in list(model.named_modules()):
            if (volumetric := _in_3d(layer)) is not None:
                model.set_submodule(path, volumetric)
    return model


def use_group_norm(model: nn.Module) -> None:
    """Put GroupNorm, in two groups (Hsieh et al., 2020), in place of each BatchNorm."""
    batch_norms = {path: m for path, m in model.named_modules() if type(m) in (nn.BatchNorm1d, *_NORM.values())}
    if not batch_norms:
        raise InputError("model.norm: this model has no plain BatchNorm to replace, so it would ignore the key.")
    for path, layer in batch_norms.items():
        model.set_submodule(path, nn.GroupNorm(math.gcd(2, layer.num_features), layer.num_features))


def _kaiming(conv: nn.Conv2d | nn.Conv3d) -> nn.Module:
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _in_3d(layer: nn.Module) -> nn.Module | None:
    if isinstance(layer, nn.Conv2d):
        kernel, stride = layer.kernel_size[0], layer.stride[0]
        return _kaiming(nn.Conv3d(layer.in_channels, layer.out_channels, kernel, stride, kernel // 2, bias=False))
    if isinstance(layer, nn.BatchNorm2d):
        return nn.BatchNorm3d(layer.num_features)
    if isinstance(layer, nn.MaxPool2d):
        return nn.MaxPool3d(3, 2, 1)
    return nn.AdaptiveAvgPool3d(1) if isinstance(layer, nn.AdaptiveAvgPool2d) else None
