"""Every partition, and every store, keeps these promises."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import save_blobs
from implementations import implementations, instances, name

from fedray.data.dataset import SPLITS
from fedray.data.partitions import Dirichlet, Partition, Quantity, Shards
from fedray.data.readers import sources
from fedray.data.split import Split
from fedray.data.store import DividedStore, Store
from fedray.federation.experiment import prepare
from fedray.settings.loading import load

EXTREMES = [Dirichlet(alpha=0.001), Dirichlet(alpha=100), Quantity(alpha=0.05), Shards(per_client=1)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("partition", [*instances(Partition, path="rows.json"), *EXTREMES], ids=name)
def test_every_row_is_dealt_once_and_no_client_is_empty(partition, seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(2, 600))
    clients = int(rng.integers(1, rows // getattr(partition, "per_client", 1) + 1))
    labels = rng.integers(2, size=(rows, 4)) if seed % 2 else rng.integers(5, size=rows)
    train = Split(np.zeros((rows, 1, 1, 1), np.uint8), np.arange(rows), labels, sites=np.arange(rows) % clients)
    Path("rows.json").write_text(json.dumps([list(range(client, rows, clients)) for client in range(clients)]))

    dealt, again = (partition.divide(train, clients, np.random.default_rng(0)) for _ in range(2))
    assert sorted(np.concatenate([dealt[client] for client in range(clients)])) == list(range(rows))
    assert len(dealt) == clients and dealt.sizes.min() >= 1
    assert np.array_equal(dealt.order, again.order)


def divided_store():
    settings = load({"data": save_blobs(), "clients": 4})
    return prepare(settings, sources.load(settings.data))[1]


STORES = {DividedStore: divided_store}


@pytest.mark.parametrize("kind", implementations(Store))
def test_the_roster_describes_the_store_and_holds_no_example(kind):
    store = STORES[kind]()
    roster = store.describe()
    train = store.examples("train")
    rows = [store.rows(client) for client in range(len(roster.sizes))]
    assert list(map(len, rows)) == roster.sizes.tolist()
    assert sorted(np.concatenate(rows)) == list(range(len(train)))
    assert roster.split_sizes == {split: len(store.examples(split)) for split in SPLITS}
    counts = [np.bincount(train.labels[own], minlength=len(roster.classes)) for own in rows]
    assert np.array_equal(roster.class_counts.dense(), counts)
    assert train.pixels[0].tobytes() not in pickle.dumps(roster)
