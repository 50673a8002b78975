"""An attack and an aggregator of your own. Run: python pipelines/own_defence.py"""

import numpy as np

import fedray


class Shuffle(fedray.Attack):
    """Send the update's entries in a random order, three times as large."""

    def send(self, delta, rng):
        return 3 * rng.permutation(delta)


class Shortest(fedray.Aggregator):
    """Average the shorter half of a step's updates."""

    def combine(self, updates):
        lengths = np.linalg.norm(updates.deltas, axis=1)
        return updates.deltas[lengths <= np.median(lengths)].mean(axis=0)


if __name__ == "__main__":
    fedray.run({"attack": Shuffle(clients=0.1), "aggregator": Shortest(), "partition": "iid", "rounds": 5})
