"""Each validation and test row belongs to a client, which is scored on it."""

import numpy as np

from fedray.data.partitions import ClientRows
from fedray.data.split import Split

NOBODY = -1


def owners_of(split: Split, train: Split, client_rows: ClientRows, rng: np.random.Generator) -> np.ndarray:
    """A site gets its own rows, and those of a site that does not train are nobody's. Other clients are dealt rows."""
    if client_rows.names is not None and split.sites is not None:
        clients = {name: client for client, name in enumerate(client_rows.names)}
        sites, places = np.unique(split.sites, return_inverse=True)
        return np.array([clients.get(str(site), NOBODY) for site in sites])[places]
    return _dealt(split, train, client_rows, rng)


def _dealt(split: Split, train: Split, client_rows: ClientRows, rng: np.random.Generator) -> np.ndarray:
    """Deal each class out in the shares in which the clients hold its training rows, or else by the clients' sizes."""
    holders = client_rows.owners
    trained = {label: holders[rows] for label, rows in grouped(train.strata).items()}
    owners = np.empty(len(split), np.int64)
    for label, rows in grouped(split.strata_as_in(train)).items():
        # Evenly spaced picks among the sorted holders give each its share, to within one row.
        among = np.sort(trained.get(label, holders))
        picks = (np.arange(len(rows)) + rng.random()) * len(among) / len(rows)
        owners[rng.permutation(rows)] = among[np.minimum(picks.astype(np.int64), len(among) - 1)]
    return owners


def grouped(keys: np.ndarray) -> dict:
    """Give the places at which each key stands, in order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:])))
