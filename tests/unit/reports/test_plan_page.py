import tracemalloc
from pathlib import Path

import numpy as np
from page_text import answer_of, figure_texts, table_of
from scipy.sparse import csr_array

from fedray.reports.clients import Clients
from fedray.reports.run import write_plan
from fedray.settings import loading

TOTALS = {"round": 2, "sim_seconds": 4.0, "bytes_up": 2_000_000, "bytes_down": 3_000_000}


def images_of(classes):
    return {"task": "classification", "noun": "images", "classes": classes, "multi_label": False}


def job(client, seconds, status="accepted", round_number=1):
    started = 2.0 * (round_number - 1)
    times = {"round": round_number, "started": started, "finished": started + seconds}
    return {"client": client, "status": status, "weight": 0.0, "staleness": 0, **times}


def test_a_plan_names_the_sites_that_are_always_dropped_slow_or_never_picked():
    events = [
        job(0, 1),
        job(1, 9, "late"),
        job(2, 2),
        job(0, 1, "lost", 2),
        job(1, 9, "late", 2),
        job(2, 2, "accepted", 2),
    ]
    counts = csr_array([[10, 0], [5, 25], [20, 20], [0, 20]])
    names = ["Lyon", "서울대병원", "<b>Oslo</b>", "Bell\x07"]
    settings = loading.load({"data": "bloodmnist", "rounds": 2})
    page = write_plan(Path("plan.html"), TOTALS, Clients(events, counts, names, images_of(["정상", "폐렴"])), settings)
    assert answer_of(page) == (
        "This run would take 2 rounds and 4.0 simulated seconds, and its clients would upload 2.0 MB. "
        "Always dropped, and so never heard: 서울대병원. That is 1 of 4 clients, with 30% of the training images. "
        "Every such job is late. Never picked for a round: Bell\x07. Dropped jobs: 3 of 6. "
        "Slowest: 서울대병원, at 9.00 s a job, where the median is 2.00 s. "
        "Data: bloodmnist. Model: cnn. Budget: 2 rounds."
    )
    assert table_of(page, "Clients")[:2] == [
        ["site", "images", "main class", "job seconds", "accepted", "late", "lost"],
        ["서울대병원", "30", "폐렴 (83%)", "9.00", "0", "2", "0"],
    ]
    assert {"정상", "폐렴", "서울대병원", "<b>Oslo</b>"} <= set(figure_texts(page)["Who holds what"])
    assert "<b>" not in page.read_text()


def test_very_many_clients_are_named_and_their_counts_stay_sparse():
    clients = np.arange(30_000)
    counts = csr_array((np.full(len(clients), 3), (clients, clients % 1000)))
    events = [job(7, 1), job(28_765, 9, "late")]
    tracemalloc.start()
    page = write_plan(Path("plan.html"), TOTALS, Clients(events, counts, None, images_of(list(map(str, range(1000))))))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 120e6  # The dense counts alone would take 240 MB.
    assert "never heard: client 28765." in answer_of(page)
    assert table_of(page, "Clients")[1][:3] == ["28765", "3", "765 (100%)"]
