"""The arrays that travel between server and clients, and how checkpoints refer to them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import GetPydanticSchema
from pydantic_core import core_schema

STRETCH = 2**16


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
    """A sum of squares is the quickest look at every entry, but it can overflow."""
    return all(np.isfinite(np.vdot(vector, vector)) or np.isfinite(vector).all() for vector in vectors)


def entrywise(formula: Callable[..., Any], *vectors: np.ndarray, out: Vector | None = None) -> Vector:
    """A formula of several steps, a stretch at a time, so that its partial results stay in the cache.

    It is given a stretch of each vector, and last the stretch to write.
    """
    out = np.empty(len(vectors[0]), np.float32) if out is None else out
    for start in range(0, len(out), STRETCH):
        part = slice(start, start + STRETCH)
        formula(*(vector[part] if vector.ndim else vector for vector in vectors), out[part])
    return out


def share_of(share: float, total: int) -> int:
    """`ceil(share × total)` as worked on paper: 0.07 × 100 is 7, though a little more in floating point."""
    return math.ceil(round(share * total, 9))
