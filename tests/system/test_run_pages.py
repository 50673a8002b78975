"""The page of a real run says what happened in it."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import blobs, train, write_devices
from page_text import answer_of, figure_texts, table_of
from PIL import Image

import fedray
from fedray.reports.run import write_report
from fedray.storage.folder import RunFolder

REPORTED = {"model": "mlp", "tracking.report": True, "output": "run"}
PAGE = Path("run/report.html")


def test_sites_and_korean_classes_are_named_in_every_figure():
    classes = ["정상", "폐렴", "결핵"]
    sites = ["서울대병원", "Oslo"]
    rows = []
    for number, (image, label) in enumerate(zip(*blobs(180))):
        Image.fromarray(image).save(f"{number}.png")
        rows.append({"path": f"{number}.png", "label": classes[label], "site": sites[number % 2]})
    pd.DataFrame(rows).to_csv("chest.csv", index=False)
    run = train({**REPORTED, "data": "chest.csv", "partition": "site", "rounds": 10, "local.batch_size": 8})

    answer = answer_of(PAGE)
    assert answer.startswith(f"The model learnt. After 10 rounds, its test accuracy is {run['test_accuracy']:.3f}")
    assert answer.endswith("Data: chest.csv. Model: mlp. Clients: 2, with 2 in a round. Budget: 10 rounds.")
    figures = figure_texts(PAGE)
    details = RunFolder(run.folder).read("details.json")
    recalls = [f"{recall:.1%}" for recall in details["test_recall"].values()]
    assert {*classes, *recalls} <= set(figures["Test results by class and client"])
    diagonal = [str(row[place]) for place, row in enumerate(details["confusion"])]
    assert {*classes, *diagonal, "false positive rate"} <= set(figures["Test confusion matrix and ROC curves"])
    assert {"loss", "AUC", "F1"} <= set(figures["Loss, balanced accuracy, AUC, F1 and AUPRC"])
    for heading in (
        "Test results by class and client",
        "Who holds what",
        "Timeline",
        "Participation, weight and staleness",
    ):
        assert set(sites) <= set(figures[heading])


def test_among_a_hundred_clients_the_one_that_is_never_heard_is_named():
    devices = write_devices([50 if client == 73 else 1 for client in range(100)], samples=12)
    train({**REPORTED, **devices, "clients_per_round": 100, "schedule": {"kind": "timeout", "seconds": 10}})
    assert "Always dropped, and so never heard: client 73. That is 1 of 100 clients" in answer_of(PAGE)
    rows = table_of(PAGE, "Clients")
    assert len(rows) == 101 and rows[1][0] == "73"


def test_a_model_that_does_not_learn_is_called_that():
    train({**REPORTED, "local.lr": 1e-9})
    assert answer_of(PAGE).startswith("The model did not learn.")
    assert "better than a constant" in answer_of(PAGE)
    assert "The last model finds no test image of classes" in answer_of(PAGE)


def test_a_failed_run_has_a_page_that_says_so():
    with pytest.raises(fedray.RunError):
        train({**REPORTED, "local.lr": 1e12})
    answer = answer_of(PAGE)
    assert answer.startswith("The run failed in its first round") and "Lower local.lr" in answer
    assert answer_of(write_report(RunFolder(Path("run")))) == answer
