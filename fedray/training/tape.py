"""What a CUDA graph is to a GPU: the operations of one step on the CPU, bound to fixed memory.

Playing a tape skips the model's Python, autograd, views and allocation, which are a third of a small model's step.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedray import kernels

_aten = torch.ops.aten
_UNWRITTEN = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_ZEROS = {_aten.zeros, _aten.zeros_like, _aten.new_zeros}
_COPIES = {_aten.clone, _aten._to_copy}
_MOVING = {_aten.lift_fresh, _aten.resize_, _aten.resize_as_, _aten.set_}
"""These bring in memory from Python, or move a tensor to other memory."""
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Blocks(defaultdict[int, list[torch.UntypedStorage]]):
    """Scratch memory, by the power of two that its length is."""

    def __init__(self) -> None:
        super().__init__(list)


class Tape(TorchDispatchMode):
    """Watches a step, which runs as it always does. Each tensor that the step makes gets a block while it lives."""

    def __init__(self, blocks: Blocks) -> None:
        super().__init__()
        self.blocks, self.free = blocks, defaultdict(list, {power: list(some) for power, some in blocks.items()})
        self.places: dict[int, torch.UntypedStorage] = {}
        self.calls: list[Callable[[], Any]] = []
        self.kept: list[torch.UntypedStorage] = []
        self.whole = True
        """False if the step did something that playing the calls would not repeat."""

    def play(self) -> None:
        with torch.inference_mode():
            for call in self.calls:
                call()

    def __enter__(self) -> "Tape":
        self.token = kernels.listener.set(self._kernel)
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        kernels.listener.reset(self.token)
        super().__exit__(*details)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch would import its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result, kwargs = op(*args, **(kwargs or {})), kwargs or {}
        results = tree_leaves(result)
        dense = all(t.layout is torch.strided for t in (*given, *results) if isinstance(t, Tensor))
        self.whole &= dense and op.overloadpacket not in _MOVING and _DATA_DEPENDENT.isdisjoint(op.tags)
        if not self.whole:
            return result
        old = {id(tensor.untyped_storage()) for tensor in given}
        made = [t for t in results if isinstance(t, Tensor) and id(t.untyped_storage()) not in old]
        for tensor in made:
            self._place(tensor.untyped_storage())
        writes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if writes or (made and op.overloadpacket not in _UNWRITTEN):
            self.calls.append(_bound(op, *tree_map_only(Tensor, self._twin, (args, kwargs, results if made else []))))
        return result

    def _kernel(self, kernel: Callable, args: tuple) -> None:
        def address(tensor: Tensor) -> int:
            self.kept.append(storage := self._storage(tensor))
            return storage.data_ptr() + int(tensor.storage_offset()) * tensor.element_size()

        numbers = [0 if arg is None else address(arg) if isinstance(arg, Tensor) else arg for arg in args]
        self.calls.append(functools.partial(kernel, *numbers))

    def _place(self, storage: torch.UntypedStorage) -> None:
        power, key = storage.nbytes().bit_length(), id(storage)
        if not self.free[power]:
            self.free[power].append(torch.UntypedStorage(2**power))
            self.blocks[power].append(self.free[power][0])
        self.places[key], places, free = self.free[power].pop(), self.places, self.free[power]
        weakref.finalize(storage, lambda: free.append(places.pop(key))).atexit = False

    def _storage(self, tensor: Tensor) -> torch.UntypedStorage:
        return self.places.get(id(storage := tensor.untyped_storage()), storage)

    def _twin(self, tensor: Tensor) -> Tensor:
        """The tensor that stands for this one when the tape plays."""
        twin = torch.empty(0, dtype=tensor.dtype)
        return twin.set_(self._storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())


def _bound(op: Any, args: tuple, kwargs: dict, outs: list) -> Callable[[], Any]:
    """A call that leaves the operation's results in `outs`."""
    if not outs:
        return functools.partial(op._op, *args, **kwargs)
    if op.overloadpacket in _ZEROS:
        return outs[0].zero_
    if op.overloadpacket in _COPIES:
        return functools.partial(outs[0].copy_, args[0])
    if (writer := _writing_form(op)) and len(writer[1]) == len(outs) and all(isinstance(out, Tensor) for out in outs):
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
