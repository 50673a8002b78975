"""What was observed of some rows is reduced to statistics: of them all, of each site, and of each client."""

import numpy as np

from fedray.data.own_rows import NOBODY, grouped
from fedray.data.split import Split
from fedray.federation.experiment import Setup
from fedray.federation.messages import Group, Measurement

MOST_CLIENTS_IN_FULL = 200
"""With more clients than this, each gets only the main metric and the loss."""


def measurement(
    setup: Setup, split: str, examples: Split, rows: np.ndarray, owners: np.ndarray, outputs: np.ndarray, in_full: bool
) -> Measurement:
    """`owners` and `outputs` have an entry for each of the `rows`."""
    task = setup.task
    targets = examples.targets[rows]

    def groups(keys: np.ndarray, metrics: tuple[str, ...] | None = None) -> dict:
        return {
            key: Group(len(own), task.measure(outputs[own], targets[own], metrics))
            for key, own in grouped(keys).items()
        }

    is_owned = owners != NOBODY
    owned = None
    if setup.roster.unowned(split) and is_owned.any():
        owned = task.measure(outputs[is_owned], targets[is_owned])
    sites, clients = {}, {}
    if in_full:
        is_crowd = len(setup.roster.sizes) > MOST_CLIENTS_IN_FULL
        clients = groups(owners, (task.main_metric, "loss") if is_crowd else None)
        clients.pop(NOBODY, None)
        if examples.sites is not None and split == "test":
            sites = groups(examples.sites[rows].astype(str))
    observed = [(rows, outputs)] if in_full and split == "test" else []
    return Measurement(task.is_finite(outputs), task.measure(outputs, targets), owned, sites, clients, observed)
