"""A run divides a dataset among its clients, and gives each its labels, its scanner and its own rows."""

from dataclasses import replace

import numpy as np

from fedray.base.errors import InputError
from fedray.base.randomness import stream
from fedray.data.backdoor import PATCHED_TEST, Backdoor
from fedray.data.dataset import Dataset
from fedray.data.own_rows import owners_of
from fedray.data.partitions import ClientRows
from fedray.data.scanners import Scanners
from fedray.data.split import Split
from fedray.data.store import Division
from fedray.methods import attacks
from fedray.settings.schema import Settings


def division_of(settings: Settings, dataset: Dataset, client_rows: ClientRows, guide: Split | None) -> Division:
    seed = settings.seed
    train = dataset.train
    labels = settings.partition.labels(train, client_rows, len(dataset.classes), stream(seed, "label noise"))
    owners = {
        split: owners_of(dataset.splits[split], train, client_rows, stream(seed, f"owners of {split}"))
        for split in ("val", "test")
    }
    shift = settings.partition.shift
    scanners = Scanners.drawn(shift, len(client_rows), train.shape[-1], stream(seed, "scanners")) if shift else None
    return _attacked(Division(client_rows, labels, guide, owners, scanners), settings, dataset)


def _attacked(division: Division, settings: Settings, dataset: Dataset) -> Division:
    """Change the bad clients' training rows, if the attack is on those."""
    attack = settings.attack
    if not (attack.relabels or isinstance(attack, attacks.Backdoor)):
        return division
    if dataset.task != "classification" or dataset.multi_label:
        raise InputError(f"attack: {attack.kind} needs one class an example. Use sign_flip, or another on updates.")
    rng = stream(settings.seed, "attack")
    labels = division.labels.copy()
    is_bad = division.client_rows.owners < attack.count(len(division.client_rows))
    if not isinstance(attack, attacks.Backdoor):
        given = np.asarray(attack.relabel(labels[is_bad], dataset.classes, rng))
        if given.shape != labels[is_bad].shape or not np.isin(given, range(len(dataset.classes))).all():
            raise InputError(f"attack: {attack.kind} must give each row a class from 0 to {len(dataset.classes) - 1}.")
        labels[is_bad] = given
        return replace(division, labels=labels)

    if dataset.inputs != "images":
        raise InputError("attack: backdoor needs images to put its patch on. Use label_flip.")
    backdoor = Backdoor(attack.target_among(dataset.classes), is_bad & (rng.random(len(labels)) < attack.share))
    labels[backdoor.patched] = backdoor.target
    is_other = dataset.splits["test"].labels != backdoor.target
    if not is_other.any():
        raise InputError("attack.target: every test image has that class, so none could show the backdoor.")
    owners = {**division.owners, PATCHED_TEST: division.owners["test"][is_other]}
    return replace(division, labels=labels, owners=owners, backdoor=backdoor)
