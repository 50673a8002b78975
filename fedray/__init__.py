"""Federated learning on Ray. Start with `fedray.run`; the classes are the bases for methods of your own."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedray.api import Run, plan, predict, resume, run, sync, warm
    from fedray.base.errors import InputError, RunError
    from fedray.methods.aggregators import Aggregator
    from fedray.methods.algorithms import Algorithm, Correction
    from fedray.methods.attacks import Attack
    from fedray.methods.compression import Compressor
    from fedray.methods.optimisers import ServerOptimiser
    from fedray.methods.weighting import Guided, Weighting
    from fedray.studies.comparing import compare
    from fedray.studies.tuning import tune
    from fedray.tasks.classification import Classification
    from fedray.tasks.metrics import Metric
    from fedray.tasks.regression import Regression
    from fedray.tasks.segmentation import Segmentation
    from fedray.tasks.task import Task
    from fedray.timing.schedules import Schedule
    from fedray.timing.selection import Selection

__all__ = [
    "Aggregator",
    "Algorithm",
    "Attack",
    "Classification",
    "Compressor",
    "Correction",
    "Guided",
    "InputError",
    "Metric",
    "Regression",
    "Run",
    "RunError",
    "Schedule",
    "Segmentation",
    "Selection",
    "ServerOptimiser",
    "Task",
    "Weighting",
    "compare",
    "plan",
    "predict",
    "resume",
    "run",
    "sync",
    "tune",
    "warm",
]
# Names are imported when first used, so that `fedray --help` and Ray's workers load only what they need.
_HOMES = (
    *("base.errors", "api", "methods.algorithms", "methods.compression", "methods.optimisers", "methods.weighting"),
    *("methods.aggregators", "methods.attacks", "tasks.classification", "tasks.regression", "tasks.segmentation"),
    *("timing.schedules", "timing.selection", "studies.comparing", "studies.tuning"),
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := importlib.import_module(f"fedray.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'fedray' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
