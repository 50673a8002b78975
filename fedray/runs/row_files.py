"""`splits.csv` and `predictions.csv` say what became of each row of the data. They stay in the run folder."""

import numpy as np
import pandas as pd

from fedray.base import files
from fedray.data.case_data import CaseDataset
from fedray.data.dataset import SPLITS, Dataset
from fedray.data.store import DividedStore
from fedray.federation.experiment import Experiment
from fedray.reports.tables import as_csv, frame_of
from fedray.storage.folder import RunFolder
from fedray.tasks.task import Column

MOST_CLASSES_LISTED = 100


def write_splits(folder: RunFolder, experiment: Experiment, store: DividedStore) -> None:
    dataset = store.dataset
    frames = [
        frame_of([*_identity(dataset, split), ("split", split), ("client", _owners(experiment, store, split))])
        for split in SPLITS
        if len(dataset.splits[split])
    ]
    files.write(folder.path / "splits.csv", as_csv(pd.concat(frames).sort_values("row", kind="stable")))


def write_predictions(folder: RunFolder, experiment: Experiment, store: DividedStore, outputs: np.ndarray) -> None:
    dataset = store.dataset
    task = experiment.task
    predictions = task.predictions(outputs)
    columns = task.columns(predictions)
    if len(columns) > 1 + MOST_CLASSES_LISTED and task.gives_class_scores:
        columns = [columns[0], ("probability", predictions.max(axis=1))]
    frame = frame_of([*_identity(dataset, "test"), *_labels(dataset), *columns])
    files.write(folder.path / "predictions.csv", as_csv(frame))
    if isinstance(dataset, CaseDataset):
        from fedray.runs import outline_cases  # It loads PyTorch.

        outline_cases.write(folder, store, outputs, experiment.settings.runtime.threads)


def _owners(experiment: Experiment, store: DividedStore, split: str) -> np.ndarray:
    """Name each row's client. The last name, which is empty, is `NOBODY`'s."""
    if split == "guide":  # The run's guide set may be another than the dataset's.
        return np.full(len(store.dataset.splits[split]), "", object)
    roster = experiment.roster
    return np.array([*map(roster.name_of, range(len(roster.sizes))), ""], object)[store.owners(split)]


def _identity(dataset: Dataset, name: str) -> list[Column]:
    """Give the columns that tell which row of the source each one is."""
    split = dataset.splits[name]
    given = "val" if name == "guide" else name
    columns: list[Column] = [("row", split.origins)]
    origins = np.concatenate([other.origins for other in dataset.splits.values()])
    if len(np.unique(origins)) < len(origins):  # Each of the source's splits numbers its own rows, as in an `.npz`.
        columns.append(("of", given if given in dataset.given else "train"))
    optional = {"path": split.paths, "site": split.sites}
    return columns + [(title, column) for title, column in optional.items() if column is not None]


def _labels(dataset: Dataset) -> list[Column]:
    test = dataset.splits["test"]
    classes = np.array(dataset.classes, object)
    if dataset.task == "regression":
        return [("label", test.numbers)]
    if dataset.multi_label:
        return [("label", ["; ".join(classes[row > 0]) for row in test.labels])]
    return [("label", classes[test.labels])] if dataset.task == "classification" else []
