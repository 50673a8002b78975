"""This module gives Numba a SIMD vector of floats, and access to raw memory.

Numba has no vector type, and it cannot vectorise loops that are as short as a layer's channels. The functions marked
`intrinsic` are called from compiled code, without their first argument. Each returns its signature and a function that
emits its LLVM instructions.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from fedray.accel.kernels.compiling import inlined

# The width follows Numba's target and not PyTorch's, since Numba's cache is keyed by that target.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8
"""One register holds this many floats."""
FLOAT_BYTES = 4
OFFSET_BYTES = 8
"""One entry of a table takes this many bytes."""
_CACHE_LINE_BYTES = 64
_INT32 = ir.IntType(32)


@register_jitable(forceinline=True)
def round_up(count: int) -> int:
    """Round a number of floats up to whole vectors. Both Python and compiled code may call this."""
    return -(-count // LANES) * LANES


@inlined
def allocate(count: int) -> tuple[np.ndarray, np.intp]:
    """Return an array with room for `count` floats, and an address in it that begins a cache line.

    The caller must pass the array to `keep_alive` after its last use of the address.
    """
    memory = np.empty(count + _CACHE_LINE_BYTES // FLOAT_BYTES, np.float32)
    return memory, (address_of(memory) + _CACHE_LINE_BYTES - 1) // _CACHE_LINE_BYTES * _CACHE_LINE_BYTES


@inlined
def address_of(array: np.ndarray) -> np.intp:
    return np.intp(array.ctypes.data)


@inlined
def keep_alive(array: np.ndarray) -> None:
    """Keep an array allocated up to this call, and spoil its first entry.

    Numba frees an array after the last use of its name, even if its address is still in use.
    """
    array[0] = 0


class Floats(types.Type):
    """This is Numba's type for a vector. A vector lies in one register, or in several if it is wider than `LANES`."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Floats{width}")


@register_model(Floats)
class _FloatsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, floats: Floats) -> None:
        super().__init__(manager, floats, ir.VectorType(ir.FloatType(), floats.width))


def _emit_broadcast(builder: Any, value: Any, width: int) -> Any:
    in_first_lane = builder.insert_element(ir.VectorType(value.type, width)(None), value, _INT32(0))
    return builder.shuffle_vector(in_first_lane, in_first_lane, ir.VectorType(_INT32, width)(None))


def _emit_call(builder: Any, name: str, result_type: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _emit_mask(builder: Any, count: Any, width: int) -> Any:
    """Emit a mask in which the first `count` lanes are set."""
    lanes = ir.VectorType(_INT32, width)(list(range(width)))
    return builder.icmp_signed("<", lanes, _emit_broadcast(builder, builder.trunc(count, _INT32), width))


def emit_entry(builder: Any, table: Any, index: Any) -> Any:
    return builder.load(builder.gep(builder.inttoptr(table, index.type.as_pointer()), [index]))


def emit_load(builder: Any, fill: Any, pointer: Any, count: Any) -> Any:
    width = fill.type.count
    source = builder.bitcast(pointer, fill.type.as_pointer())
    mask = _emit_mask(builder, count, width)
    return _emit_call(builder, f"llvm.masked.load.v{width}f32.p0", fill.type, source, _INT32(FLOAT_BYTES), mask, fill)


def emit_store(builder: Any, pointer: Any, values: Any, count: Any) -> None:
    width = values.type.count
    target = builder.bitcast(pointer, values.type.as_pointer())
    # A masked store is slow on some processors, even with every lane set.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(width))) as (all_lanes, some_lanes):
        with all_lanes:
            builder.store(values, target, align=FLOAT_BYTES)
        with some_lanes:
            mask = _emit_mask(builder, count, width)
            name = f"llvm.masked.store.v{width}f32.p0"
            _emit_call(builder, name, ir.VoidType(), values, target, _INT32(FLOAT_BYTES), mask)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return _emit_call(builder, f"llvm.fma.v{left.type.count}f32", left.type, left, right, addend)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    for_reading = _INT32(0)
    into_all_levels = _INT32(3)
    data_cache = _INT32(1)
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_all_levels, data_cache)


@intrinsic
def at(typing: Any, address: Any, offset: Any) -> Any:
    """Return a pointer to the float that lies `offset` floats past an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, offset = args
        return builder.gep(builder.inttoptr(address, ir.FloatType().as_pointer()), [offset])

    return types.CPointer(types.float32)(types.intp, types.intp), emit


@intrinsic
def entry(typing: Any, table: Any, index: Any) -> Any:
    """Return an entry of the table at an address. If the array itself were passed, Numba would count references."""
    return types.intp(types.intp, types.intp), lambda context, builder, _, args: emit_entry(builder, *args)


@intrinsic(prefer_literal=True)
def zeros(typing: Any, width: Any) -> Any:
    """Return a vector of zeros. The width must be a constant."""
    floats = Floats(width.literal_value)
    return floats(width), lambda context, *_: context.get_value_type(floats)(None)


@intrinsic
def full(typing: Any, like: Any, value: Any) -> Any:
    """Return a vector as wide as `like`, with `value` in every lane."""
    return like(like, types.float32), lambda context, builder, _, args: _emit_broadcast(builder, args[1], like.width)


@intrinsic
def load(typing: Any, fill: Any, pointer: Any, count: Any) -> Any:
    """Return a vector whose first `count` lanes come from memory, and the rest from `fill`."""
    return fill(fill, pointer, types.intp), lambda context, builder, _, args: emit_load(builder, *args)


@intrinsic
def store(typing: Any, pointer: Any, values: Any, count: Any) -> Any:
    """Write the first `count` lanes of a vector, or all of them if it has no more."""
    return types.none(pointer, values, types.intp), lambda context, builder, _, args: emit_store(builder, *args)


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    """Ask for a cache line that will soon be needed. Any address is safe."""
    return types.none(pointer), lambda context, builder, _, args: emit_prefetch(builder, *args)


@intrinsic
def transpose(typing: Any, target: Any, stride: Any, source: Any, table: Any, count: Any) -> Any:
    """Write the transpose of a block of `LANES` × `LANES` floats, with its rows `stride` floats apart.

    The table gives the offset from `source` of each row that is read. Past `count` rows, the last one is read again.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, stride, source, table, count = args
        integer = count.type
        vector_pointer = ir.VectorType(ir.FloatType(), LANES).as_pointer()
        rows = []
        for row in map(integer, range(LANES)):
            index = builder.select(builder.icmp_signed("<", row, count), row, builder.sub(count, integer(1)))
            start = builder.gep(source, [emit_entry(builder, table, index)])
            rows.append(builder.load(builder.bitcast(start, vector_pointer), align=FLOAT_BYTES))

        # Interleaving the upper half of the rows with the lower half, log2(LANES) times over, transposes them.
        half = LANES // 2
        interleavings = [
            ir.VectorType(_INT32, LANES)([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)])
            for first in (0, half)
        ]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:])
            rows = [builder.shuffle_vector(upper, lower, order) for upper, lower in pairs for order in interleavings]

        for row, values in enumerate(rows):
            start = builder.gep(target, [builder.mul(stride, integer(row))])
            builder.store(values, builder.bitcast(start, vector_pointer), align=FLOAT_BYTES)

    return types.none(target, types.intp, source, types.intp, types.intp), emit


@intrinsic
def where_above(typing: Any, value: Any, bound: Any, then: Any, otherwise: Any) -> Any:
    """Choose each lane by `value > bound`. NaN counts as above everything, as it does in PyTorch's maximum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, bound, then, otherwise = args
        is_above = builder.fcmp_ordered(">", value, bound)
        is_nan = builder.fcmp_unordered("!=", value, value)
        return builder.select(builder.or_(is_above, is_nan), then, otherwise)

    return value(value, bound, then, otherwise), emit


@intrinsic
def where_equal(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Choose each lane by `left == right`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right, then, otherwise = args
        return builder.select(builder.fcmp_ordered("==", left, right), then, otherwise)

    return left(left, right, then, otherwise), emit


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, rounded once."""
    return left(left, right, addend), lambda context, builder, _, args: emit_fma(builder, *args)


def _define_operator(python_operator: Callable, emit_instruction: Callable) -> None:
    """Make a binary operator work on vectors."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        return left(left, right), lambda context, builder, _, args: emit_instruction(builder, *args)

    # The outer function gets the operands' types, and returns the implementation if they are vectors.
    overload(python_operator)(
        lambda left, right: (lambda left, right: apply(left, right)) if isinstance(left, Floats) else None
    )


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
