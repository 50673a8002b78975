"""What a CUDA graph is to a GPU: the operations of one step on the CPU, bound to fixed memory.

Playing a tape skips the model's Python, autograd, views and allocation, which are a third of a small model's step.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedray.accel import kernels

_aten = torch.ops.aten
_UNWRITTEN = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_ZEROS = {_aten.zeros, _aten.zeros_like, _aten.new_zeros}
_ONES = {_aten.ones, _aten.ones_like, _aten.new_ones}
_COPIES = {_aten.clone, _aten._to_copy}
_MOVING = {_aten.lift_fresh, _aten.resize_, _aten.resize_as_, _aten.set_}
"""These bring in memory from Python, or move a tensor to other memory."""
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_LINE = 64


@dataclass
class Scratch:
    """Memory that tapes share. One that needs more puts a larger block here, and earlier tapes keep the old."""

    block: torch.UntypedStorage = field(default_factory=torch.UntypedStorage)


@dataclass(frozen=True)
class _Place:
    """Where a tensor lies when the tape plays."""

    storage: torch.UntypedStorage | None
    """None for the scratch memory."""
    offset: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


class Tape(TorchDispatchMode):
    """Watches a step, which runs as it always does. Each tensor that the step makes gets a place while it lives."""

    def __init__(self, scratch: Scratch) -> None:
        super().__init__()
        self.scratch, self.needed = scratch, 0
        self.live: dict[int, tuple[int, int]] = {}
        """The span of scratch memory of each storage."""
        self.seen: list[tuple] = []
        self.calls: list[Callable[[], Any]] = []
        self.block = scratch.block
        """Kernels hold bare addresses, so the tape keeps their memory: this, and the storages in `seen`."""
        self.whole = True
        """False if the step did something that playing the tape would not repeat."""

    def play(self) -> None:
        with torch.inference_mode():
            for call in self.calls:
                call()

    def __enter__(self) -> "Tape":
        self.token = kernels.listener.set(lambda kernel, args: self._note(kernel, args, {}, []))
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        kernels.listener.reset(self.token)
        super().__exit__(*details)
        if self.needed > len(self.scratch.block):
            self.scratch.block = torch.UntypedStorage(2 * self.needed)
        self.block = self.scratch.block
        self.calls = [_bound(op, *tree_map_only(_Place, self._tensor, rest)) for op, *rest in self.seen]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch would import its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result, kwargs = op(*args, **(kwargs or {})), kwargs or {}
        results = tree_leaves(result)
        tensors = [t for t in (*given, *results) if isinstance(t, Tensor)]
        plain = all(t.layout is torch.strided and not (t.is_conj() or t.is_neg()) for t in tensors)
        self.whole &= plain and op.overloadpacket not in _MOVING and _DATA_DEPENDENT.isdisjoint(op.tags)
        if not self.whole:
            return result
        old = {id(tensor.untyped_storage()) for tensor in given}
        made = [t for t in results if isinstance(t, Tensor) and id(t.untyped_storage()) not in old]
        for tensor in made:
            self._allot(tensor.untyped_storage())
        writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if writes or (made and op.overloadpacket not in _UNWRITTEN):
            # A mean loss lies in the memory of its terms, and would take as much in any tensor it was told to write.
            snug = all(len(tensor.untyped_storage()) <= tensor.nbytes for tensor in made)
            self._note(op, args, kwargs, results if made else [], snug)
        return result

    def _allot(self, storage: torch.UntypedStorage) -> None:
        """Take the first gap that fits. Memory that was used a moment ago is still in the cache."""
        start, length = 0, -(-len(storage) // _LINE) * _LINE
        for low, high in sorted(self.live.values()):
            if low - start >= length:
                break
            start = high
        self.live[id(storage)], self.needed = (start, start + length), max(self.needed, start + length)
        weakref.finalize(storage, self.live.pop, id(storage), None).atexit = False

    def _note(self, op: Callable, *arguments: Any) -> None:
        self.seen.append((op, *tree_map_only(Tensor, self._place, arguments)))

    def _place(self, tensor: Tensor) -> _Place:
        span = self.live.get(id(storage := tensor.untyped_storage()))
        offset = int(tensor.storage_offset()) + (span[0] // tensor.element_size() if span else 0)
        return _Place(None if span else storage, offset, tensor.dtype, tensor.shape, tensor.stride())

    def _tensor(self, place: _Place) -> Tensor:
        storage = self.block if place.storage is None else place.storage
        return torch.empty(0, dtype=place.dtype).set_(storage, place.offset, place.shape, place.strides)


def _bound(op: Any, args: tuple, kwargs: dict, outs: list, snug: bool = True) -> Callable[[], Any]:
    """A call that leaves the operation's results in `outs`."""
    if not isinstance(op, torch._ops.OpOverload):
        return functools.partial(op, *kernels.addresses(args))
    if not outs:
        return functools.partial(op._op, *args, **kwargs)
    if op.overloadpacket in _ZEROS:
        return outs[0].zero_
    if op.overloadpacket in _ONES:
        return functools.partial(outs[0].fill_, 1)
    if op.overloadpacket in _COPIES:
        return functools.partial(outs[0].copy_, args[0])
    writer = _writing_form(op) if snug else None
    if writer and len(writer[1]) == len(outs) and all(isinstance(out, Tensor) for out in outs):
        return functools.partial(writer[0]._op, *args, **kwargs, **dict(zip(writer[1], outs)))

    def run_and_copy() -> None:
        for out, result in zip(outs, tree_leaves(op._op(*args, **kwargs))):
            if isinstance(out, Tensor):
                out.copy_(result)

    return run_and_copy


@functools.cache
def _writing_form(op: Any) -> tuple[Any, list[str]] | None:
    """The overload that takes the same arguments and then tensors to write to, with the names of those."""
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments]
    for other in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        inputs = [(argument.name, str(argument.type)) for argument in other._schema.arguments if not argument.is_out]
        outs = [argument for argument in other._schema.arguments if argument.is_out]
        if outs and inputs == wanted and all(str(out.type) == "Tensor" for out in outs):
            return other, [out.name for out in outs]
    return None
