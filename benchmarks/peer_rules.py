"""Time the robust rules of Flower and of ByzFL on 50 updates of 11 million values, and print them as JSON."""

import json
import sys
import time

import numpy as np

COUNT, LENGTH, BAD = 50, 11_000_000, 10


def updates():
    rng = np.random.default_rng(0)
    rows = np.empty((COUNT, LENGTH), np.float32)
    for row in rows:
        rng.random(out=row, dtype=np.float32)
    return rows


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def of_flower(rows):
    from flwr.server.strategy import aggregate

    results = [([row], 1) for row in rows]
    return {
        "median": lambda: aggregate.aggregate_median(results),
        "trimmed": lambda: aggregate.aggregate_trimmed_avg(results, BAD / COUNT),
        "krum": lambda: aggregate.aggregate_krum(results, BAD, COUNT - BAD),
    }


def of_byzfl(rows):
    """Its geometric median takes three steps, and does not converge."""
    import byzfl
    import torch

    rules = {
        "median": byzfl.Median(),
        "trimmed": byzfl.TrMean(BAD),
        "krum": byzfl.MultiKrum(BAD),
        "geomedian": byzfl.GeometricMedian(),
    }
    return {name: lambda rule=rule: rule(torch.from_numpy(rows)) for name, rule in rules.items()}


if __name__ == "__main__":
    rules = {"flower": of_flower, "byzfl": of_byzfl}[sys.argv[1]](updates())
    print(json.dumps({name: seconds(work) for name, work in rules.items()}))
