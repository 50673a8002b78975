"""Vectors of floats for Numba, which has no such type and cannot vectorise loops as short as a layer's channels.

Numba's cache notices changes only in a kernel's own file. After editing this one, delete `__pycache__` beside it.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from fedray.accel.kernels import addresses, listener

# From Numba's own target, since that is what its cache is keyed by.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8
_INNER = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
routine, helper = numba.njit(**_INNER), numba.njit(**_INNER, forceinline=True)
_INT = ir.IntType(32)


def kernel(function: Callable) -> Callable[..., None]:
    """Compile a function that returns nothing."""
    compiled = numba.njit(cache=True, nogil=True, error_model="numpy")(function)

    def run(*args: Any) -> None:
        if listen := listener.get():
            listen(compiled, args)
        compiled(*addresses(args))

    return run


@register_jitable(forceinline=True)
def whole(count: int) -> int:
    """Rounded up to whole vectors. Python may call it too."""
    return -(-count // LANES) * LANES


@helper
def aligned(count: int) -> tuple[np.ndarray, np.intp]:
    """Memory for some floats, and their address, which begins a cache line."""
    memory = np.empty(count + 16, np.float32)
    return memory, (np.intp(memory.ctypes.data) + 63) // 64 * 64


class Floats(types.Type):
    """Lives in one register, or in several if it is wider than `LANES`."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Floats{width}")


@register_model(Floats)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, floats: Floats) -> None:
        super().__init__(manager, floats, ir.VectorType(ir.FloatType(), floats.width))


def _repeat(builder: Any, value: Any, width: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, width)(None), value, _INT(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INT, width)(None))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _first(builder: Any, count: Any, width: int) -> Any:
    places = ir.VectorType(_INT, width)(list(range(width)))
    return builder.icmp_signed("<", places, _repeat(builder, builder.trunc(count, _INT), width))


@intrinsic
def at(typing: Any, address: Any, offset: Any) -> Any:
    """A pointer to the float `offset` places past an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(builder.inttoptr(args[0], ir.FloatType().as_pointer()), [args[1]])

    return types.CPointer(types.float32)(types.intp, types.intp), emit


@intrinsic
def entry(typing: Any, table: Any, index: Any) -> Any:
    """An entry of the table of offsets at an address. Passing the array itself would count references to it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], args[1].type.as_pointer()), [args[1]]))

    return types.intp(types.intp, types.intp), emit


@intrinsic(prefer_literal=True)
def zeros(typing: Any, width: Any) -> Any:
    floats = Floats(width.literal_value)
    return floats(width), lambda context, *_: context.get_value_type(floats)(None)


@intrinsic
def full(typing: Any, like: Any, value: Any) -> Any:
    return like(like, types.float32), lambda context, builder, _, args: _repeat(builder, args[1], like.width)


def emit_load(builder: Any, rest: Any, pointer: Any, count: Any) -> Any:
    width, place = rest.type.count, builder.bitcast(pointer, rest.type.as_pointer())
    mask = _first(builder, count, width)
    return _call(builder, f"llvm.masked.load.v{width}f32.p0", rest.type, place, _INT(4), mask, rest)


def emit_store(builder: Any, pointer: Any, values: Any, count: Any) -> None:
    width, place = values.type.count, builder.bitcast(pointer, values.type.as_pointer())
    # A masked store is slow on some processors, even with every lane set.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(width))) as (whole, part):
        with whole:
            builder.store(values, place, align=4)
        with part:
            mask = _first(builder, count, width)
            _call(builder, f"llvm.masked.store.v{width}f32.p0", ir.VoidType(), values, place, _INT(4), mask)


def emit_fused(builder: Any, *factors_and_term: Any) -> Any:
    vector = factors_and_term[0].type
    return _call(builder, f"llvm.fma.v{vector.count}f32", vector, *factors_and_term)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(3), _INT(1))


@intrinsic
def load(typing: Any, like: Any, pointer: Any, count: Any) -> Any:
    """The first `count` lanes from memory, and the rest from `like`."""
    return like(like, pointer, types.intp), lambda context, builder, _, args: emit_load(builder, *args)


@intrinsic
def store(typing: Any, pointer: Any, values: Any, count: Any) -> Any:
    """Write the first `count` lanes."""
    return types.none(pointer, values, types.intp), lambda context, builder, _, args: emit_store(builder, *args)


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    """Ask for a line of memory that will soon be needed. Any address is safe."""
    return types.none(pointer), lambda context, builder, _, args: emit_prefetch(builder, *args)


@intrinsic
def transpose(typing: Any, target: Any, stride: Any, source: Any, table: Any, count: Any) -> Any:
    """Turn a square of `LANES`. Its rows lie where a table says, the last of `count` standing in for any more."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (target, stride, source, table, count), half, rows = args, LANES // 2, []
        number, vector = count.type, ir.VectorType(ir.FloatType(), LANES).as_pointer()
        for row in map(number, range(LANES)):
            index = builder.select(builder.icmp_signed("<", row, count), row, builder.sub(count, number(1)))
            offset = builder.load(builder.gep(builder.inttoptr(table, number.as_pointer()), [index]))
            rows.append(builder.load(builder.bitcast(builder.gep(source, [offset]), vector), align=4))
        zips = [ir.VectorType(_INT, LANES)([i + j // 2 + j % 2 * LANES for j in range(LANES)]) for i in (0, half)]
        for _ in range(half.bit_length()):
            rows = [builder.shuffle_vector(a, b, order) for a, b in zip(rows[:half], rows[half:]) for order in zips]
        for row, values in enumerate(rows):
            builder.store(values, builder.bitcast(builder.gep(target, [builder.mul(stride, number(row))]), vector), 4)

    return types.none(target, types.intp, source, types.intp, types.intp), emit


@intrinsic
def where_above(typing: Any, value: Any, bound: Any, then: Any, otherwise: Any) -> Any:
    """NaN counts as above everything, as it does in PyTorch's maximum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        above, undefined = builder.fcmp_ordered(">", *args[:2]), builder.fcmp_unordered("!=", args[0], args[0])
        return builder.select(builder.or_(above, undefined), *args[2:])

    return value(value, bound, then, otherwise), emit


@intrinsic
def where_equal(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", *args[:2]), *args[2:])

    return left(left, right, then, otherwise), emit


@intrinsic
def fused(typing: Any, left: Any, right: Any, added: Any) -> Any:
    """`left * right + added`, rounded once."""
    return left(left, right, added), lambda context, builder, _, args: emit_fused(builder, *args)


def _define(symbol: Callable, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        return left(left, right), lambda context, builder, _, args: getattr(builder, instruction)(*args)

    overload(symbol)(lambda left, right: (lambda left, right: apply(left, right)) if isinstance(left, Floats) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
