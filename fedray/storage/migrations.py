"""What was written in an earlier format is brought up to today's as it is read."""

import math
from typing import Any

import numpy as np
import xxhash

from fedray.data.settings import Data

_NEW_CHOICES = {
    "aggregator.kind": "mean",
    "personal.kind": "none",
    "privacy.kind": "none",
    "attack.kind": "none",
    "availability.kind": "always",
    "selection.kind": "uniform",
    **dict.fromkeys(("partition.shift", "local.sam", "local.transform")),
}
"""Format 1 had none of these keys, and ran as these values do."""
_ADDED_TO_CAMPAIGNS = {
    "runtime.accelerate": True,
    "data.legacy": True,
    "task.kind": "auto",
    "task.metrics": [],
}
_NO_CODE = xxhash.xxh3_64_hexdigest(b"")
FORMAT_1_DEFAULTS = {"local.lr": 0.05, "data.legacy": True}
"""These defaults have changed since. A study or comparison that began under them goes on under them."""


def checkpoint(saved: dict[str, Any], vectors: dict[str, np.ndarray]) -> None:
    """Change a checkpoint's JSON, and the vectors that it names, in place. Those of format 1 do not say so."""
    if "format" in saved:
        return
    length = math.prod(saved["clients"].pop("shape"))
    places = saved["clients"]["places"]
    places.update({client: (name, row * length, length) for client, (name, row) in places.items()})
    model = saved["state"]["model"]
    sums = model.pop("tally")
    model["partial"] = {"scores": list(map(_score, sums["claims"])), "sums": sums["sums"]}
    if sums["claims"]:
        vectors["no buffers in common"] = np.full_like(vectors[sums["sums"]["buffers"]], np.nan)
        model["partial"]["common_buffers"] = "no buffers in common"
    model["recent_scores"] = list(map(_score, model.pop("window")))
    for result in saved["state"]["trained_ahead"].values():
        if result["update"]:
            result["update"]["score"] = _score(result["update"].pop("claim"))


def _score(claim: dict[str, Any]) -> dict[str, Any]:
    return {"job": claim["job"], "values": claim["scores"], "size": claim["size"], "steps": claim["steps"]}


def data_settings(data: Data, first_format: int) -> Data:
    """A run goes on reading its data by the rules that it began under."""
    return data.model_copy(update={"legacy": True}) if first_format == 1 else data


def fingerprints(stored: dict[str, str]) -> dict[str, str]:
    added = ("aggregator", "task", "personal", "availability", "selection", "privacy", "attack")
    return {
        **{f"the code of {name}": _NO_CODE for name in (*added, "a loss, metric or transform")},
        "availability": _NO_CODE,
        **stored,
    }


def settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Give the dotted keys that a run is held to."""
    return {**_NEW_CHOICES, **({"lora.aggregate": "mean"} if "lora.rank" in stored else {}), **stored}


def model_description(stored: dict[str, Any]) -> dict[str, Any]:
    """Give the contents of `model.json`. Format 1 only classified images."""
    metrics = {**dict.fromkeys(("accuracy", "balanced_accuracy", "auc"), "higher"), "loss": "lower"}
    first = {"task": "classification", "inputs": "images", "noun": "images", "metrics": metrics, "outputs": "logits"}
    return {**first, **stored}


def identity(stored: dict[str, Any]) -> dict[str, Any]:
    """Give the contents of a study's or a comparison's `identity.json`."""
    if stored["format"] > 1:
        return stored
    groups = {}
    for name, keys in stored["groups"].items():
        is_whole_run = "runtime.clock" in keys and "seed" in keys and name != "base"
        groups[name] = {**_ADDED_TO_CAMPAIGNS, **settings(keys)} if is_whole_run else keys
        if "the code of algorithm" in keys:
            groups[name] = fingerprints(groups[name])
    return {"format": 2, "groups": groups, "defaults": FORMAT_1_DEFAULTS}
