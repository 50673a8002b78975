"""A model whose Python reads the clock, a file or the environment must run at every step, so it is never recorded."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from fedray.accel.folding.mode import Folding
from fedray.accel.stack import Stack

_PURE_STANDARD_MODULES = {
    *("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "numbers"),
    *("collections", "_collections", "_collections_abc", "abc", "_abc", "typing", "_typing", "enum", "types"),
    *("contextlib", "dataclasses", "warnings", "_warnings", "weakref", "_weakrefset", "importlib", "re"),
}
_PURE_EXTENSIONS = {"torch", "numpy"}
_IMPURE_NAMES = {"print", "input", "eval", "exec", "globals", "vars", "id", "fromfile", "manual_seed", "set_state"}


def runs_pure_python(step: Callable[[], None]) -> bool:
    """Take a step, and say whether all that the model's Python called is known to depend on its arguments alone."""
    if sys.getprofile():  # The user's profiler could not be put back, so the step goes unwatched.
        step()
        return False
    profile = _Profile()
    sys.setprofile(profile)
    try:
        step()
    finally:
        sys.setprofile(None)
    return profile.pure


class _Profile:
    """Calls count while the model runs, but not while the mode handles a call of PyTorch for it."""

    def __init__(self) -> None:
        self.pure = True
        self.in_model = False
        self.depth_in_mode = 0

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if frame.f_code is Stack.run_module.__code__:
            self.in_model = event != "return"
        elif frame.f_code is Folding.__torch_function__.__code__:
            self.depth_in_mode += {"call": 1, "return": -1}.get(event, 0)
        elif self.in_model and not self.depth_in_mode:
            if event == "call":
                package = _package(frame.f_globals.get("__name__"))
                self.pure &= package in _PURE_STANDARD_MODULES or package not in sys.stdlib_module_names
            elif event == "c_call":
                self.pure &= _is_pure_extension(function)


def _is_pure_extension(function: Any) -> bool:
    owner = function.__self__
    package = _package(function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__)
    return (package in _PURE_STANDARD_MODULES or package in _PURE_EXTENSIONS) and function.__name__ not in _IMPURE_NAMES


def _package(module_name: str | None) -> str:
    return str(module_name).partition(".")[0]
