"""A selection policy of your own. Run: python pipelines/own_selection.py"""

import numpy as np

import fedray


class LossPerSecond(fedray.Selection):
    """Prefer the clients with the highest loss for the time that their jobs take. New clients come first."""

    def choose(self, clients, count):
        among = clients.rng.permutation(clients.available)
        value = clients.losses[among] / clients.job_seconds[among]
        return among[np.argsort(-value, kind="stable")[:count]]


if __name__ == "__main__":
    fedray.run({"selection": LossPerSecond(), "rounds": 5})
