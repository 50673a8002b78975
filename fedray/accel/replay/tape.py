"""A tape records the operations of one training step on the CPU and binds them to fixed memory, as a CUDA graph does.

Playing a tape skips the model's Python, autograd, views and allocation, which are a third of a small model's step.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedray.accel import kernels

_aten = torch.ops.aten
_ONLY_ALLOCATING = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_ZEROS = {_aten.zeros, _aten.zeros_like, _aten.new_zeros}
_ONES = {_aten.ones, _aten.ones_like, _aten.new_ones}
_COPIES = {_aten.clone, _aten._to_copy}
_MOVING = {_aten.lift_fresh, _aten.resize_, _aten.resize_as_, _aten.set_}
"""These operations bring in memory from Python, or move a tensor to other memory."""
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CACHE_LINE_BYTES = 64
_STALE = 99
"""This stands for whatever an earlier operation left in the scratch memory."""


@dataclass
class Scratch:
    """Tapes share this memory. A tape that needs more puts a larger block here, and earlier tapes keep the old one."""

    block: torch.UntypedStorage = field(default_factory=torch.UntypedStorage)


class _Span(NamedTuple):
    """This is a range of bytes in the scratch memory."""

    start: int
    end: int


@dataclass(frozen=True)
class _Location:
    """This says where a tensor lies when the tape plays."""

    storage: torch.UntypedStorage | None
    """This is None for the scratch memory."""
    offset: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


class _Operation(NamedTuple):
    """This is one recorded call of a PyTorch operator or of a kernel, with a `_Location` in place of each tensor."""

    function: Callable
    args: tuple
    kwargs: dict
    results: list
    """This is empty unless the call made new tensors."""
    out_variant: "_OutVariant | None"
    """This overload has been seen to write the same results into given tensors."""


class Tape(TorchDispatchMode):
    """While it is entered, a tape records the step that runs. The step itself runs as it always does.

    Each tensor that the step makes is assigned a span of the scratch memory, for as long as the tensor lives.
    """

    def __init__(self, scratch: Scratch) -> None:
        super().__init__()
        self.replayable = True
        """This turns false if the step does something that playing the tape would not repeat."""
        self._scratch = scratch
        self._bytes_needed = 0
        self._spans: dict[int, _Span] = {}
        """Each storage that the step has made, and that still lives, has a span here under its `id`."""
        self._calls: list[Callable[[], Any]] = []
        self._listening = contextlib.ExitStack()
        # The calls of kernels hold bare addresses, so these two must keep the memory behind them alive.
        self._block = scratch.block
        self._operations: list[_Operation] = []

    def play(self) -> None:
        with torch.inference_mode():
            for call in self._calls:
                call()

    def __enter__(self) -> "Tape":
        token = kernels.listener.set(self._record_kernel)
        self._listening.callback(kernels.listener.reset, token)
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        self._listening.close()
        super().__exit__(*details)
        if self._bytes_needed > len(self._scratch.block):
            self._scratch.block = torch.UntypedStorage(2 * self._bytes_needed)
        self._block = self._scratch.block
        self._calls = [self._bind(operation) for operation in self._operations]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch would import its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = op(*args, **kwargs)
        results = tree_leaves(result)
        outputs = [leaf for leaf in results if isinstance(leaf, Tensor)]
        if not _can_replay(op, inputs + outputs):
            self.replayable = False
        if not self.replayable:
            return result

        input_storages = {id(tensor.untyped_storage()) for tensor in inputs}
        new_tensors = [tensor for tensor in outputs if id(tensor.untyped_storage()) not in input_storages]
        for tensor in new_tensors:
            self._assign_span(tensor.untyped_storage())
        writes_in_place = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if writes_in_place or (new_tensors and op.overloadpacket not in _ONLY_ALLOCATING):
            variant = _checked_out_variant(op, args, kwargs, results) if new_tensors else None
            self._record(op, args, kwargs, results if new_tensors else [], variant)
        return result

    def _assign_span(self, storage: torch.UntypedStorage) -> None:
        """Give a storage the first gap that fits, since memory that was used a moment ago is still in the cache."""
        length = -(-len(storage) // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        start = 0
        for taken in sorted(self._spans.values()):
            if taken.start - start >= length:
                break
            start = taken.end
        self._spans[id(storage)] = _Span(start, start + length)
        self._bytes_needed = max(self._bytes_needed, start + length)
        weakref.finalize(storage, self._spans.pop, id(storage), None).atexit = False

    def _record_kernel(self, kernel: Callable, args: tuple) -> None:
        self._record(kernel, args, kwargs={}, results=[], variant=None)

    def _record(
        self, function: Callable, args: tuple, kwargs: dict, results: list, variant: "_OutVariant | None"
    ) -> None:
        args, kwargs, results = tree_map_only(Tensor, self._locate, (args, kwargs, results))
        self._operations.append(_Operation(function, args, kwargs, results, variant))

    def _locate(self, tensor: Tensor) -> _Location:
        storage = tensor.untyped_storage()
        offset = int(tensor.storage_offset())
        span = self._spans.get(id(storage))
        if span is None:  # The tensor was there before the step, and stays where it is.
            return _Location(storage, offset, tensor.dtype, tensor.shape, tensor.stride())
        offset += span.start // tensor.element_size()
        return _Location(None, offset, tensor.dtype, tensor.shape, tensor.stride())

    def _tensor_at(self, location: _Location) -> Tensor:
        storage = self._block if location.storage is None else location.storage
        return torch.empty(0, dtype=location.dtype).set_(storage, location.offset, location.shape, location.strides)

    def _bind(self, operation: _Operation) -> Callable[[], Any]:
        """Return a function without arguments that repeats an operation on the tape's memory."""
        op = operation.function
        located = (operation.args, operation.kwargs, operation.results)
        args, kwargs, results = tree_map_only(_Location, self._tensor_at, located)
        if not isinstance(op, torch._ops.OpOverload):
            return functools.partial(op, *kernels.addresses(args))
        if not results:
            return functools.partial(op._op, *args, **kwargs)
        if op.overloadpacket in _ZEROS:
            return results[0].zero_
        if op.overloadpacket in _ONES:
            return functools.partial(results[0].fill_, 1)
        if op.overloadpacket in _COPIES:
            return functools.partial(results[0].copy_, args[0])
        if variant := operation.out_variant:
            return functools.partial(variant.op._op, *args, **kwargs, **dict(zip(variant.out_names, results)))

        def run_and_copy() -> None:
            for out, result in zip(results, tree_leaves(op._op(*args, **kwargs))):
                if isinstance(out, Tensor):
                    out.copy_(result)

        return run_and_copy


def _can_replay(op: Any, tensors: list[Tensor]) -> bool:
    """Return whether a call on these inputs and outputs does the same when it is repeated on fixed memory."""
    return (
        all(tensor.layout is torch.strided and not tensor.is_conj() and not tensor.is_neg() for tensor in tensors)
        and op.overloadpacket not in _MOVING
        and _DATA_DEPENDENT.isdisjoint(op.tags)
    )


class _OutVariant(NamedTuple):
    op: Any
    out_names: list[str]


def _checked_out_variant(op: Any, args: tuple, kwargs: dict, results: list) -> _OutVariant | None:
    """Return the overload that writes to given tensors, if it gives these very results.

    Some do not for every memory order. BatchNorm's, for one, miscomputes the mean of an input that is not contiguous.
    """
    variant = _out_variant(op)
    if variant is None or len(variant.out_names) != len(results):
        return None
    if op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    # A mean loss lies in the memory of its terms. As `out=`, it would be given that much again, over its neighbours.
    if not all(isinstance(result, Tensor) and len(result.untyped_storage()) <= result.nbytes for result in results):
        return None
    if op.overloadpacket is _aten.native_batch_norm:  # It moves the running statistics, though its schema denies it.
        args = (*args[:3], *(None if running is None else running.clone() for running in args[3:5]), *args[5:])
    outs = [result.new_empty_strided(result.shape, result.stride()).fill_(_STALE) for result in results]
    variant.op._op(*args, **kwargs, **dict(zip(variant.out_names, outs)))
    return variant if all(map(torch.equal, outs, results)) else None


@functools.cache
def _out_variant(op: Any) -> _OutVariant | None:
    """Return the overload that takes the same arguments and also tensors to write its results to, if there is one."""
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        inputs = [(argument.name, str(argument.type)) for argument in other._schema.arguments if not argument.is_out]
        outs = [argument for argument in other._schema.arguments if argument.is_out]
        if outs and inputs == wanted and all(str(out.type) == "Tensor" for out in outs):
            return _OutVariant(other, [out.name for out in outs])
    return None
