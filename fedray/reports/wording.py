"""How pages and tables name metrics, keys, data sets and budgets."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedray.base import references
from fedray.base.terminal import byte_size
from fedray.methods.privacy import ClientLevel
from fedray.settings.schema import Settings
from fedray.tasks.task import WORST_TENTH

NAMES_LISTED = 8

_METRIC_WORDS = {"val": "validation", "sim": "simulated", "r2": "R²", "dice": "Dice", "iou": "IoU"}
_METRIC_WORDS |= {word: word.upper() for word in ("auc", "auprc", "f1", "rmse", "mae")}
"""Any other word of a metric's name is written as it is."""
_METRIC_NAMES = {
    "epsilon": "ε",
    "bytes_up": "bytes uploaded",
    "bytes_down": "bytes downloaded",
}
_KEY_NAMES = {
    "partition.alpha": "α",
    "algorithm.mu": "μ",
    "compression.q": "Q",
    "data.name": "data set",
    "model.name": "model",
    "local.lr": "learning rate",
    "local.epochs": "local epochs",
    "local.steps": "local steps",
    "local.batch_size": "batch size",
    "server.lr": "server learning rate",
    "lora.rank": "LoRA rank",
}
_LIMITS = {
    "rounds": "{amount} round{s}",
    "stop.sim_seconds": "{amount} simulated second{s}",
    "stop.val_accuracy": "a validation accuracy of {amount}",
    "stop.target": "a validation {metric} of {amount}",
    "stop.patience": "{amount} evaluation{s} with no gain",
}


def metric_name(metric: str) -> str:
    """Turn a key such as `val_auc` into words such as "validation AUC"."""
    if metric.startswith("best_test_"):
        return f"{metric_name(metric.removeprefix('best_'))} at the best round"
    if metric.startswith(WORST_TENTH):
        return f"{metric_name(metric.removeprefix(WORST_TENTH))} of the worst tenth of clients"
    return _METRIC_NAMES.get(metric) or " ".join(_METRIC_WORDS.get(word, word) for word in metric.split("_"))


def headline_metrics(metrics: Collection[str]) -> list[str]:
    """A task's metrics come with the main one first. The loss is a headline only if it is that one."""
    return [name for place, name in enumerate(metrics) if place == 0 or name != "loss"]


def without_folders(value: Any) -> Any:
    """Give a setting's value with each absolute path in it cut to its last name."""
    if isinstance(value, list):
        return list(map(without_folders, value))
    if isinstance(value, dict):
        return {key: without_folders(inner) for key, inner in value.items()}
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def key_name(key: str) -> str:
    """Name a setting as a paper would."""
    return _KEY_NAMES.get(key) or key.removesuffix(".kind").replace(".", " ").replace("_", " ")


def cell_name(cell: Mapping[str, Any]) -> str:
    """Name a cell of a grid, as in "bloodmnist, α = 0.1"."""
    return ", ".join(setting_name(key, value) for key, value in cell.items())


def setting_name(key: str, value: Any) -> str:
    if key == "data.name":
        return data_name(str(value)).removesuffix(".npz")
    if isinstance(value, float):
        return f"{key_name(key)} = {value:g}"
    if str(value).startswith(('{"', '["')):  # A section or a list, which a table holds as JSON, reads better as words.
        value = re.sub(r'"kind": |":|[][{}"]', "", value)
    return f"{key_name(key)} = {value}"


def data_name(name: str) -> str:
    if references.is_reference(name) and name.endswith(".given_data"):
        return "a data set from Python"
    return Path(name).name


def conditions(configs: Sequence[Mapping[str, Any]]) -> str:
    """Name the data sets, models and budgets of some runs, each given as its settings with dotted keys."""

    def distinct(texts: Sequence[str]) -> str:
        return listing(list(dict.fromkeys(texts)), "or")

    data = distinct([data_name(config["data.name"]) for config in configs])
    models = distinct([Path(config["model.name"]).name for config in configs])
    clients = distinct([f"{config['clients']:,}" for config in configs if config.get("clients")])
    cohorts = distinct([f"{config['clients_per_round']:,}" for config in configs if config.get("clients_per_round")])
    sentences = [f"Data: {data}.", f"Model: {models}."]
    if clients and cohorts:
        sentences.append(f"Clients: {clients}, with {cohorts} in a round.")
    sentences.append(f"Budget: {_budget(configs)}.")
    return " ".join(sentences)


def privacy_text(spent: Mapping[str, Any], level: str, is_repeatable: bool) -> str:
    """`spent` has `epsilon`, `delta` and `noise`."""
    text = (
        f"ε = {rounded_up(spent['epsilon'])} at δ = {spent['delta']:g} for each {level}, with noise {spent['noise']:g}."
    )
    return f"{text} The noise follows from the seed, so the model is not private." if is_repeatable else text


def rounded_up(epsilon: float) -> str:
    """A printed ε is never below the true one."""
    return f"{math.ceil(round(1000 * epsilon, 9)) / 1000:g}" if epsilon < 1000 else f"{math.ceil(epsilon):,}"


def unforeseeable(settings: Settings) -> str | None:
    """Say why a plan's timeline may not be the run's."""
    if isinstance(settings.privacy, ClientLevel) and not settings.privacy.repeatable:
        return "A private run draws its cohorts in secret, so this timeline is only one that it could have."
    if not settings.selection.reads_losses:
        return None
    return (
        f"A plan cannot foresee selection {without_folders(settings.selection.kind)}, which reads the clients' losses. "
        "This timeline is the one in which no client has reported any."
    )


def _budget(configs: Sequence[Mapping[str, Any]]) -> str:
    limits = []
    metric = metric_name(configs[0].get("evaluate.best_by", ""))
    for key, template in _LIMITS.items():
        values = [config[key] for config in configs if config.get(key) is not None]
        if not values:
            continue
        amount = " to ".join(f"{value:,.10g}" for value in sorted({min(values), max(values)}))
        limit = template.format(amount=amount, metric=metric, s="" if amount == "1" else "s")
        limits.append(limit if len(values) == len(configs) else f"in some runs {limit}")
    return limits[0] if len(limits) == 1 else f"{listing(limits, 'or')}, whichever comes first"


def listing(names: Sequence[str], conjunction: str = "and") -> str:
    """Join names as a sentence would. A long list ends with a count of the rest."""
    shown = list(names)
    if len(names) > NAMES_LISTED + 1:
        shown[NAMES_LISTED:] = [f"{len(names) - NAMES_LISTED:,} more"]
    if len(shown) < 2:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} {conjunction} {shown[-1]}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def capitalised(text: str) -> str:
    """Start with a capital, and leave the rest as it is. A Greek symbol keeps its case."""
    return text[:1].upper() + text[1:] if text[:1].isascii() else text


def score_text(value: float | None, like: float | None = None) -> str:
    """Write three decimals, or three digits of a very small or large score. A spread is written `like` its mean."""
    if value is None or value != value:
        return "n/a"
    size = abs(value if like is None else like)
    return f"{value:.3g}" if 0 < size < 0.01 or size >= 1e5 else f"{value:.3f}"


def value_text(value: Any) -> str:
    """Write a setting or an objective to four digits, and a missing one as nothing."""
    if value is None or value != value:
        return ""
    if not isinstance(value, float):
        return str(without_folders(value))
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def cost_text(name: str, value: float) -> str:
    return byte_size(value) if name.startswith("bytes") else f"{value:,.1f}"
