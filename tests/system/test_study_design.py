"""Folds, sites that are held out, the split's seed, and one dataset a client."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, ROOT, blobs, model_bytes, refusal, save_blobs, train
from task_files import patients, saved, short_run

import fedray
from fedray.data.readers import sources
from fedray.settings.loading import load


def splits_of(settings):
    loaded = load(settings)
    return sources.load(loaded.data, loaded.reading).splits


def visits():
    frame = patients(300)
    return frame.assign(patient=frame["site"] + (frame.index % 25).astype(str))


@pytest.mark.parametrize("task", ["table", "regression", "text", "segmentation", "archive"])
def test_the_folds_test_every_row_once(task):
    data = save_blobs() if task == "archive" else short_run(task)["data"]
    folds = [splits_of({"data": {"name": data, "folds": 3, "fold": fold}}) for fold in range(3)]
    count = sum(map(len, folds[0].values()))
    assert sorted(np.concatenate([fold["test"].origins for fold in folds])) == list(range(count))
    assert all(sorted(np.concatenate([s.origins for s in fold.values()])) == list(range(count)) for fold in folds)


def test_a_patient_stays_in_one_fold_and_the_splits_seed_moves_it():
    data = {"name": saved(visits()), "folds": 4, "fold": 1}
    splits, other = splits_of({"data": data}), splits_of({"data": {**data, "split_seed": 1}})
    assert not set(splits["test"].patients) & {*splits["train"].patients, *splits["val"].patients}
    assert set(splits["test"].patients) != set(other["test"].patients)
    assert set(splits["test"].sites) == {"graz", "lyon", "oslo"}


def test_nothing_of_a_test_site_reaches_the_model():
    frame = visits()
    changed = frame.copy()
    is_oslo = frame["site"] == "oslo"
    changed.loc[is_oslo, ["age", "label"]] = (500, "ill")
    first, second = (
        train({"data": {"name": saved(table, name), "test_sites": "Oslo"}, "partition": "site"})
        for table, name in ((frame, "a.csv"), (changed, "b.csv"))
    )
    assert sorted(pd.read_csv(first.folder / "predictions.csv")["row"]) == frame.index[is_oslo].tolist()
    assert first.clients["name"].tolist() == ["graz", "lyon"] and first["test_client_accuracy"] is None
    assert model_bytes(first) == model_bytes(second) and first["val_loss"] == second["val_loss"]


def test_the_whole_validation_split_selects_unless_something_needs_the_guide_set():
    class Peeking(fedray.Weighting):
        def score(self, update):
            return update.guide.loss

    settings = {"data": {"name": save_blobs(), "validation": "whole"}, "clients": 3, "model": "linear"}
    assert "needs the guide half" in refusal({**settings, "weighting": "fedvg"})
    assert train(settings).clients["val_rows"].sum() == 24
    with pytest.raises(fedray.InputError, match="reads the guide set"):
        train({**settings, "weighting": Peeking})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"test_sites": "olso"}, "Did you mean oslo"),
        ({"test_sites": ["oslo", "lyon", "graz"]}, "Leave at least one out"),
        ({"folds": 5}, "choose the fold to test on"),
        ({"fold": 1}, "without data.folds"),
        ({"folds": 500, "fold": 0}, "only 75 patients"),
    ],
)
def test_a_design_that_cannot_work_is_refused(keys, cause):
    assert cause in refusal({"data": {"name": saved(visits()), **keys}})


def test_one_dataset_a_client_gives_the_same_run_in_every_form():
    pairs = [blobs(30 + 3 * client, seed=client) for client in range(11)]
    scored = {"val": blobs(24, seed=20), "test": blobs(24, seed=21)}
    datasets = [torch.utils.data.TensorDataset(*map(torch.from_numpy, pair)) for pair in pairs]
    named = {f"site {number:02}": pair for number, pair in enumerate(pairs)}
    runs = [train({"model": "linear"}, data={"clients": form, **scored}) for form in (pairs, datasets, named)]
    assert runs[0].clients["size"].tolist() == [len(labels) for _, labels in pairs]
    assert len(set(map(model_bytes, runs))) == 1 and runs[2].clients["name"].tolist() == list(named)


def test_one_dataframe_a_client_is_the_table_by_site():
    frame = patients(300).sort_values("site", kind="stable")
    by_site = {site: rows.drop(columns="site") for site, rows in frame.groupby("site")}
    assert model_bytes(train(data={"clients": by_site})) == model_bytes(train({"partition": "site"}, data=frame))


@pytest.mark.parametrize(("name", "runs"), [("leave-one-site-out", 2 * 3), ("cross-validation", 3 * 5)])
def test_a_design_is_one_comparison_file_with_results_by_site(name, runs):
    small = {**QUICK, "data.name": saved(visits()), "seeds": [0], "output": "out", "runtime.accelerate": False}
    result = fedray.compare(ROOT / "pipelines" / f"{name}.yaml", small, quiet=True)
    sites = pd.read_csv("out/sites.csv")
    assert len(result.runs) == runs and not result.failed
    assert (sites.groupby("method")["test_rows"].sum() == 300).all()
    assert "Test accuracy by site" in Path("out/report.html").read_text()


@pytest.mark.parametrize(("sites", "rows", "classes"), [(5, 100, 10), (4, 36, 3), (4, 125, 10), (10, 60, 2)])
def test_small_sites_of_one_size_all_get_rows_of_every_split(sites, rows, classes):
    frame = pd.DataFrame({"site": np.repeat(list("abcdefghij"[:sites]), rows), "x": np.arange(sites * rows) % 17 / 3})
    splits = splits_of({"data": saved(frame.assign(label=[f"c{row % classes}" for row in frame.index]))})
    assert all(len(set(split.sites)) == sites for split in splits.values())
    assert len(set(splits["val"].labels)) == classes
