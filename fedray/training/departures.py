"""Every trainer departs from PyTorch's own functions in these places, and in no other."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def each_axis(value: Any, image: Tensor) -> tuple:
    """Give a layer's size, stride or padding as one number for each axis of the image."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * (image.dim() - 2) if len(values) == 1 else values


class Departures(TorchFunctionMode):
    """The plain trainer runs a model's forward pass under this mode."""

    def __init__(self, batch_counters: dict[int, Tensor], records_statistics: bool) -> None:
        super().__init__()
        self.batch_counters = batch_counters
        self.records_statistics = records_statistics

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is functional.batch_norm:
            return self.batch_norm(*args, **(kwargs or {}))
        if func is functional.instance_norm:
            return safe_on_one_image(func, *args, **(kwargs or {}))
        if func is functional.max_pool3d and args[0].is_cuda and args[0].dim() == 5:
            return repeatable_max_pool3d(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """An input of one row uses the running statistics, and leaves them and their counter alone."""
        if training and len(input) == 1 and running_mean is not None:
            training = False
            self.uncount(running_mean, 1)
        momentum = momentum if self.records_statistics else 0.0
        arguments = (running_mean, running_var, weight, bias, training, momentum, eps)
        return safe_on_one_image(functional.batch_norm, input, *arguments)

    def uncount(self, running_mean: Tensor | None, batches: Tensor | int) -> None:
        """Take back the batch that a BatchNorm layer counted just before it called its function."""
        if (counter := self.batch_counters.get(id(running_mean))) is not None:
            counter.sub_(batches).clamp_(min=0)


def safe_on_one_image(norm: Callable, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Give BatchNorm or InstanceNorm a single image as a sequence of pixels.

    On the CPU, PyTorch's backward pass is wrong if only one of that image and its gradient has its channels last.
    """
    if len(input) == 1 and input.dim() > 3:
        return norm(input.flatten(2), *args, **kwargs).view(input.shape)
    return norm(input, *args, **kwargs)


def repeatable_max_pool3d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Pool within each slice, and then across slices.

    On a GPU, PyTorch's own function adds the gradients of overlapping windows in any order.
    """
    sizes: Sequence[tuple] = [
        each_axis(size, input) for size in (kernel_size, stride or kernel_size, padding, dilation)
    ]
    pool = functools.partial(functional.max_pool2d, ceil_mode=ceil_mode)
    planes = pool(input.flatten(1, 2), *(size[1:] for size in sizes))
    across = ((size[0], unit) for size, unit in zip(sizes, (1, 1, 0, 1)))
    return pool(planes.reshape(*input.shape[:3], -1), *across).unflatten(3, planes.shape[2:])
