"""Some settings follow the data unless they are given, and some suit only one kind of it."""

from collections.abc import Iterator
from typing import Any

from fedray.base import hub, references
from fedray.base.errors import InputError
from fedray.data import spelling
from fedray.data.dataset import Dataset
from fedray.data.own_rows import NOBODY
from fedray.data.partitions import Partition, Sites
from fedray.data.store import Roster, Store
from fedray.methods.privacy import ClientLevel, Private
from fedray.models.settings import Model, suited_models
from fedray.settings.loading import validate
from fedray.settings.schema import Settings
from fedray.tasks.kinds import Automatic
from fedray.tasks.segmentation import Segmentation
from fedray.tasks.task import BY_CLIENT, Labels
from fedray.training.personal import FedBN

PATCHES_IN_A_BATCH = {2: 8, 3: 2}
"""Images and volumes have these by default. The usual 32 would be a whole client's cases, and one step a round."""


def fitted(settings: Settings, dataset: Dataset) -> Settings:
    """Settle the task, the model and the metric that picks the best round. The task then knows the data's labels."""
    partition = settings.partition
    if dataset.by_client and partition.model_fields_set <= Partition.model_fields.keys() - {"kind"}:
        settings = settings.model_copy(update={"partition": Sites(**partition.model_dump(exclude_unset=True))})
    if isinstance(settings.task, Automatic):
        keys = settings.task.model_dump(exclude_defaults=True)
        settings = validate(Settings, {**dict(settings), "task": {**keys, "kind": dataset.task}})
    if dataset.task == "segmentation" and not isinstance(settings.task, Segmentation):
        raise InputError("task.kind: a task of your own for masks must be a subclass of fedray.Segmentation.")
    task = settings.task.bound(Labels.of(dataset.about()))
    model = settings.model
    if "name" not in model.model_fields_set:
        model = model.model_copy(update={"name": suited_models(dataset.inputs, dataset.task)[0]})
    if _takes_group_norm(settings, model):
        model = model.model_copy(update={"norm": "group"})
    evaluate = settings.evaluate
    if "best_by" not in evaluate.model_fields_set:
        main = task.main_metric
        evaluate = evaluate.model_copy(update={"best_by": BY_CLIENT + main if settings.personal.personalises else main})
    local = settings.local
    if dataset.task == "segmentation" and "batch_size" not in local.model_fields_set:
        local = local.model_copy(update={"batch_size": PATCHES_IN_A_BATCH[dataset.train.axes]})
    settings = settings.model_copy(update={"task": task, "model": model, "evaluate": evaluate, "local": local})

    task.check_metric("evaluate.best_by", evaluate.best_by)
    if settings.stop.val_accuracy and "accuracy" not in task.all_metrics():
        raise InputError(f"stop.val_accuracy: {task.kind} has no accuracy. Use stop.target, with evaluate.best_by.")
    _check_model(settings, dataset)
    _check_keys(settings, dataset)
    return settings


def _takes_group_norm(settings: Settings, model: Model) -> bool:
    """Privacy does not cover BatchNorm's statistics, unless they stay with a client that it hides whole."""
    stay_local = isinstance(settings.privacy, ClientLevel) and isinstance(settings.personal, FedBN)
    is_open = "norm" not in model.model_fields_set and not (model.pretrained or model.weights or settings.lora)
    has_batch_norm = model.name in ("cnn", "resnet18", "resnet50")
    return isinstance(settings.privacy, Private) and has_batch_norm and is_open and not stay_local


def check_own_rows(settings: Settings, store: Store) -> None:
    """Refuse a run that could not score the rows of a site that does not train, or that would select on nothing."""
    for split in ("val", "test") if settings.personal.splits_model else ():
        sites = store.examples(split).sites
        if sites is not None and (strangers := sorted(set(map(str, sites[store.owners(split) == NOBODY])))):
            raise InputError(
                f"personal: under {settings.personal.kind} only a site that trains has a model, and these have {split} "
                f"rows but none to train on: {spelling.listed(strangers)}. Remove those rows, or use ditto or finetune."
            )
    if settings.evaluate.best_by.startswith(BY_CLIENT) and (store.owners("val") == NOBODY).all():
        raise InputError(
            f"evaluate.best_by: no client has validation rows of its own for {settings.evaluate.best_by}. Choose "
            f"{settings.evaluate.best_by.removeprefix(BY_CLIENT)}, or validate at the sites that train."
        )


def own_row_notes(roster: Roster) -> Iterator[str]:
    """Name the sites that train and will have no score of their own."""
    for split, advice in (("val", " data.validation=whole keeps twice as many."), ("test", "")):
        if lacking := [name for name, rows in zip(roster.client_names or (), roster.own_sizes[split]) if not rows]:
            yield f"These sites have no {split} rows, and so no such score: {spelling.listed(lacking)}.{advice}"


def _check_model(settings: Settings, dataset: Dataset) -> None:
    name = settings.model.name
    suited = suited_models(dataset.inputs, dataset.task)
    family = f"{name.partition('/')[0]}/NAME" if hub.is_named(name) or name.startswith("timm/") else name
    if family not in suited and not references.is_reference(name):
        raise InputError(
            f"model.name: {name} is not a model for {dataset.task} on {dataset.noun}. "
            f"Use {', '.join(suited)} or module:function."
        )


def _check_keys(settings: Settings, dataset: Dataset) -> None:
    """Refuse a key that this data would ignore."""
    is_images = dataset.inputs == "images"
    has_classes = dataset.task == "classification"
    applies = {
        "local.flip": is_images,
        "local.crop": is_images,
        "model.input_size": is_images and dataset.task != "segmentation",
        "weighting.shift": is_images and dataset.task != "segmentation",
        "partition.shift": is_images,
        "partition.label_noise": has_classes,
        "weighting.label_map": has_classes,
        "weighting.imbalance": has_classes,
    }
    for key, is_used in applies.items():
        name, field = key.split(".")
        section: Any = getattr(settings, name)
        if not is_used and field in section.model_dump(exclude_defaults=True):
            raise InputError(f"{key}: {dataset.task} on {dataset.noun} would ignore this key. Remove it.")
