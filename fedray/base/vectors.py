"""Models and updates travel between server and clients as flat float32 vectors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import GetPydanticSchema
from pydantic_core import core_schema

STRETCH = 2**16
"""This many entries of a few vectors fit in a core's cache."""


def _set_aside(array: np.ndarray, info: Any) -> str:
    name, _ = info.context.setdefault(id(array), (str(len(info.context)), array))
    return name


# In JSON a vector is only a name. The values go to, and come from, pydantic's context.
_BY_NAME = core_schema.with_info_plain_validator_function(
    lambda name, info: info.context[name],  # type: ignore[index]
    serialization=core_schema.plain_serializer_function_ser_schema(_set_aside, info_arg=True),
)
Vector = Annotated[np.ndarray, GetPydanticSchema(lambda *_: _BY_NAME)]


@dataclass(frozen=True)
class Weights:
    """One version of a model, as two float32 vectors. Neither is ever changed in place."""

    parameters: Vector
    buffers: Vector


def finite(*vectors: np.ndarray) -> bool:
    """A sum of squares is the quickest look at every entry. Where it overflows, each entry is looked at."""
    return all(np.isfinite(np.vdot(vector, vector)) or np.isfinite(vector).all() for vector in vectors)


def norm(vector: Vector) -> float:
    """Give the L2 norm. Its stretches are summed in float64, and so is any whose squares pass float32's range."""
    total = 0.0
    for start in range(0, len(vector), STRETCH):
        part = vector[start : start + STRETCH]
        squares = float(part @ part)
        total += squares if math.isfinite(squares) else float(np.square(part, dtype=np.float64).sum())
    return math.sqrt(total)


def change_between(before: Vector, after: Vector) -> Vector:
    """An entry that stays the same has no change, even if it is infinite."""
    return np.subtract(after, before, out=np.zeros_like(before), where=~equal_entries(after, before))


def equal_entries(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Say for each entry whether it is the same in both. NaN counts as the same as NaN."""
    return (left == right) | (np.isnan(left) & np.isnan(right))


def finite_where_changed(now: np.ndarray, before: np.ndarray) -> bool:
    """A buffer may hold infinities from the start, as an attention mask does. Only new ones mean divergence."""
    return finite(now) or bool((np.isfinite(now) | equal_entries(now, before)).all())


def read_only(vector: Vector) -> Vector:
    """Users' methods get such views of whatever outlives their call."""
    view = vector.view()
    view.flags.writeable = False
    return view


def entrywise(formula: Callable[..., Any], *vectors: np.ndarray, out: Vector | None = None) -> Vector:
    """Work out a formula a stretch at a time, so that its partial results stay in the cache.

    The formula is given a stretch of each vector, and last the stretch to write.
    """
    out = np.empty(len(vectors[0]), np.float32) if out is None else out
    for start in range(0, len(out), STRETCH):
        part = slice(start, start + STRETCH)
        formula(*(vector[part] if vector.ndim else vector for vector in vectors), out[part])
    return out


def share_of(share: float, total: int) -> int:
    """`ceil(share × total)` as worked on paper: 0.07 × 100 is 7, though a little more in floating point."""
    return math.ceil(round(share * total, 9))
