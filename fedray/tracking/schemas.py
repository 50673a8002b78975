"""MLflow is told what a run's data looks like, and what its model takes and gives. It all comes from `model.json`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec

from fedray.base import references

About = Mapping[str, Any]
_TASKS_WITHOUT_CLASSES = ("regression", "language")


def profile(about: About) -> dict[str, Any]:
    """Describe the data by its task, its classes and the form of an input. It holds no value of any example."""
    keys = ["task", "inputs", "image_shape", "dtype", "tokenizer"]
    if about["task"] not in _TASKS_WITHOUT_CLASSES:
        keys += ["classes", "multi_label"]
    described = {key: about[key] for key in keys if key in about}
    if columns := _columns(about):
        described["columns"] = [column.name for column in columns]
    return described


def signature(about: About, task_kind: str) -> ModelSignature:
    """State what the model was trained on and what it returns. Only a user's own task knows what that returns."""
    stated = ModelSignature(_inputs(about), None if references.is_reference(task_kind) else _outputs(about))
    # MLflow would refuse inputs of any other size or type, which the model converts. This mark is how MLflow is told
    # that a model checks its own input.
    stated._is_signature_from_type_hint = True
    return stated


def _inputs(about: About) -> Schema:
    if columns := _columns(about):
        return Schema(columns)
    *sides, channels = about["image_shape"]
    if about["task"] == "segmentation":  # Each case keeps its own size.
        sides = [-1] * len(sides)
    return Schema([TensorSpec(np.dtype(about["dtype"]), (-1, *sides, channels), "images")])


def _columns(about: About) -> list[ColSpec]:
    if about["inputs"] == "text":
        return [ColSpec("string", name) for name in (("prompt", "response") if about["has_prompts"] else ("text",))]
    features = about["features"] if about["inputs"] == "table" else []
    return [ColSpec("string" if "categories" in feature else "double", feature["name"]) for feature in features]


def _outputs(about: About) -> Schema | None:
    tensors = {
        "classification": ((-1, len(about["classes"])), "probabilities"),
        "regression": ((-1,), "predictions"),
        "language": ((-1, 3), "tokens_loss_accuracy"),
    }
    return Schema([TensorSpec(np.dtype(np.float64), *tensors[about["task"]])]) if about["task"] in tensors else None
