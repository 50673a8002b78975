import json
from pathlib import Path

import numpy as np
import pytest
from helpers import real_data, refusal, save_blobs, train

from fedray.data.partitions import Dirichlet, Iid, Quantity, Shards
from fedray.data.split import Split


def split(labels, **columns):
    return Split(np.zeros((len(labels), 1, 1, 1), np.uint8), np.arange(len(labels)), labels, **columns)


def test_each_kind_skews_what_it_should():
    train_split = split(np.arange(10_000) % 10)

    def counts(partition):
        return partition.divide(train_split, 10, np.random.default_rng(0)).class_counts(train_split, 10).dense()

    def purity(table):
        return table.max(axis=1).sum() / table.sum()

    assert purity(counts(Dirichlet(alpha=0.05))) > 0.45 > 0.15 > purity(counts(Dirichlet(alpha=100)))
    assert (np.count_nonzero(counts(Shards()), axis=1) <= 2).all()
    assert purity(counts(Quantity())) < 0.15 and np.ptp(counts(Quantity()).sum(axis=1)) > 1000
    assert set(counts(Iid()).sum(axis=1)) == {1000}


def test_topping_up_takes_from_the_largest_and_says_how_much():
    shares = Dirichlet(alpha=1e-6).divide(split(np.zeros(200, int)), 4, np.random.default_rng(0))
    assert sorted(shares.sizes) == [10, 10, 10, 170] and shares.notes[0].startswith("30 rows")


def test_label_noise_touches_only_the_noisy_clients():
    rng, clean, partition = (
        np.random.default_rng(0),
        split(np.arange(4000) % 4),
        Iid(label_noise=0.5, noisy_clients=0.25),
    )
    shares = partition.divide(clean, 4, rng)
    wrong = partition.labels(clean, shares, 4, rng) != clean.labels
    assert [wrong[shares[client]].mean() for client in range(4)] == pytest.approx([0.5, 0, 0, 0], abs=0.05)


def test_a_cut_is_stratified_and_keeps_patients_on_one_side():
    rest, taken = split(np.repeat([0, 1], [900, 100]), patients=np.arange(1000) // 5).cut(0.1, "val")
    assert np.bincount(taken.labels).tolist() == [90, 10]
    assert not set(rest.patients) & set(taken.patients)


def test_546_images_over_100_clients_at_extreme_skew_train():
    run = train({"data": real_data("breastmnist"), "clients": 100, "partition.alpha": 0.01})
    assert min(map(len, json.loads((run.folder / "partition.json").read_text()))) >= 1
    assert run.history["accepted"].tolist() == [10, 10]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("[[0], [0]]", "row 0 is used 2"), ("[[0], []]", "client 1"), ("[" * 10**5, "JSON"), ("[[60]]", "0 to 59")],
    ids=range(4),
)
def test_a_bad_partition_file_is_named(content, cause):
    Path("p.json").write_text(content)
    message = refusal({"data": save_blobs(), "partition": {"kind": "file", "path": "p.json"}})
    assert "p.json" in message and cause in message
