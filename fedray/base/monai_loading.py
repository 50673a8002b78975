"""MONAI is imported here. That takes seconds, so it is put off until a segmentation needs it."""

import functools
import os
import random
from typing import Any


@functools.cache
def monai() -> Any:
    """Give the package, whose import leaves no trace.

    It imports MLflow and transformers, which would report their use. It also draws from Python's generator, which
    would make a process's first job differ from the same job elsewhere.
    """
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    state = random.getstate()
    import monai

    random.setstate(state)
    return monai
