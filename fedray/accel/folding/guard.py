"""Every call that a model makes in the accelerator passes these checks, in every step that runs its Python.

They hold for one client too. `apart.py` adds those that keep several clients apart.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, overrides
from torch.nn import functional

from fedray.accel.folding.leaves import Leaf
from fedray.accel.unsupported import Unsupported

CLIENT_AXIS = "_fedray_client_axis"
"""Each tensor that an allowed call gives has this attribute. It names the axis along which the clients lie."""

CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)

_SEE_AUTOGRAD = (
    "backward grad grad_fn is_leaf register_hook register_post_accumulate_grad_hook requires_grad_ retain_grad"
)
_SEE_MEMORY = (
    "data data_ptr storage untyped_storage storage_offset stride is_contiguous is_set_to as_strided as_strided_ "
    "as_strided_copy as_strided_scatter set_ resize_ resize_as_ _base _version share_memory_ detach_ "
    "squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_"
)
_LEAVE_PYTORCH = (
    "numpy tolist __array__ __cuda_array_interface__ __dlpack__ __repr__ __format__ __deepcopy__ __reduce_ex__ "
    "apply_ map_ map2_ tensor_split"
)
_REFUSED_NAMES = {*_SEE_AUTOGRAD.split(), *_SEE_MEMORY.split(), *_LEAVE_PYTORCH.split()}
_VIEW_OR_COPY = {
    *(Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel, Tensor.contiguous),
    *(Tensor.unflatten, Tensor.squeeze, Tensor.unsqueeze),
    *(torch.reshape, torch.flatten, torch.ravel, torch.unflatten, torch.squeeze, torch.unsqueeze),
}


def name_of(func: Callable) -> str:
    """A property's getter is named for the property."""
    name = getattr(func, "__name__", str(func))
    if name not in ("__get__", "__set__"):
        return name
    descriptor = func.__self__  # type: ignore[attr-defined]
    return getattr(descriptor, "fget", descriptor).__name__


@functools.cache
def allowed_functions() -> frozenset[Callable]:
    """These are PyTorch's own functions of tensors' values. Extensions and the setters of properties are not."""
    own = {func for group in overrides.get_overridable_functions().values() for func in group}
    own |= {func for func in overrides.get_ignored_functions() if callable(func)}
    own |= {torch._assert, torch._C._nn.scaled_dot_product_attention}  # type: ignore[attr-defined]
    own -= {torch.batch_norm, torch.native_batch_norm, torch.instance_norm}  # These would bypass their folded forms.
    return frozenset(func for func in own if name_of(func) not in _REFUSED_NAMES)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class Guard:
    """A guard watches one forward pass."""

    def __init__(self, leaves: dict[int, Leaf], known: set[int], reordered: bool) -> None:
        self.leaves = leaves
        self.known = known
        """Beside the leaves and its own results, the model may use the tensors with these identities."""
        self.reordered = reordered
        """Whether tensors lie in memory in another order than they would in the plain trainer."""
        self.allowed = allowed_functions()
        self.grad_enabled = torch.is_grad_enabled()
        self.maybe_views: list[tuple[Tensor, int]] = []
        """In PyTorch's own memory order these might share memory where here they do not, or the other way round."""

    def admit(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
        """Refuse a call, or give its tensors."""
        if func not in self.allowed or kwargs.get("out") is not None or kwargs.get("non_blocking"):
            if name_of(func) == "_set_grad_enabled":
                raise Unsupported("it switches autograd on or off")
            raise Unsupported(f"it uses {name_of(func)}")
        if torch.is_grad_enabled() != self.grad_enabled:
            raise Unsupported("it has an autograd.Function of its own")
        tensors = tensors_in((*args, *kwargs.values()))
        for tensor in tensors:
            leaf = self.leaves.get(id(tensor))
            if leaf is None:
                self.check_known(tensor)
            elif leaf.is_incomplete and not _is_only_the_weight(tensor, func, args, tensors):
                raise Unsupported(f"it uses {leaf.slot.name} in more than one way")
        return tensors

    def check_known(self, tensor: Tensor) -> None:
        if id(tensor) in self.known or hasattr(tensor, CLIENT_AXIS):
            return
        if isinstance(tensor, torch.nn.Parameter):
            raise Unsupported("it reaches a parameter by another way than its name")
        raise Unsupported("it uses a tensor that none of PyTorch's functions gave it")

    def note(self, func: Callable, args: tuple, result: Any, client_axis: int) -> None:
        for tensor in tensors_in((result,)):
            setattr(tensor, CLIENT_AXIS, client_axis)
        if self.reordered and func in _VIEW_OR_COPY and sum(side > 1 for side in args[0].shape[1:]) > 1:
            self.maybe_views += [(args[0], args[0]._version), (result, result._version)]

    def check_end(self, output: Tensor) -> None:
        self.check_known(output)
        if any(tensor._version != version for tensor, version in self.maybe_views):
            raise Unsupported("it changes a reshaped image in place")


def _is_only_the_weight(tensor: Tensor, func: Callable, args: tuple, tensors: list[Tensor]) -> bool:
    is_layer = func is functional.linear or func in CONVOLUTIONS
    return is_layer and len(args) > 1 and args[1] is tensor and sum(other is tensor for other in tensors) == 1
