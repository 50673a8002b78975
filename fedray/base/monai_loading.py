"""MONAI is imported here. That takes seconds, so it is put off until a segmentation needs it."""

import contextlib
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
    import torch

    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if not hasattr(torch.jit, "interface"):
            # MONAI 1.6 marks two classes of an unrelated network with this decorator, which PyTorch 2.16 lacks.
            vars(torch.jit)["interface"] = lambda marked: marked
            undo.callback(delattr, torch.jit, "interface")
        import monai
    return monai
