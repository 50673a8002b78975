"""Watching a pass for what a recording of its tensor operations would miss."""

import contextlib
import inspect
import io
import random
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import cloudpickle
import numpy as np
from torch import Tensor, nn

_READERS = ("numpy", "tolist", "__dlpack__")
"""These hand a tensor's values to Python without an operation."""
_GLOBAL_STATE = (np.random.Generator, np.random.RandomState, random.Random, int, float)


def is_steady(module: nn.Module, action: Callable[[], None]) -> bool:
    """Run an action. True if it read no tensor in Python, and changed no Python state that the model can reach."""
    before, seen = _State(module), []

    def watched(name: str) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            # A copy that does not block would be replayed on a GPU from memory that has long been freed.
            seen.append(name in _READERS or kwargs.get("non_blocking"))
            return method(*args, **kwargs)

        method = getattr(Tensor, name)
        return call

    # A `TorchFunctionMode` would be off during the backward pass.
    with contextlib.ExitStack() as undo:
        for name in (*_READERS, "to", "cuda"):
            undo.enter_context(patch.object(Tensor, name, watched(name)))
        action()
    return not any(seen) and before.text is not None and before.text == _State(module).text


class _State(cloudpickle.Pickler):
    """A module's attributes, the global generators, and the generators and numbers in its layers' own files.

    A tensor counts by its identity alone. The text is None if the rest cannot be told.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(file := io.BytesIO())
        self.tensors: list[Tensor] = []
        kinds = dict.fromkeys(kind for layer in module.modules() for kind in type(layer).__mro__[:-2])
        methods = (method for kind in kinds for method in vars(kind).values() if inspect.isfunction(method))
        files = {id(method.__globals__): method.__globals__ for method in methods}.values()
        values = [value for names in files for value in names.values() if isinstance(value, _GLOBAL_STATE)]
        self.text: bytes | None = None
        with contextlib.suppress(Exception):
            self.dump((module, random.getstate(), np.random.get_state(), values))
            self.text = file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value)  # While it lives, no other tensor can take its identity.
        return id(value)
