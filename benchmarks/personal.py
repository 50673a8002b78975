"""Measure what personal models gain and cost, and print the tables of docs/benchmarks.md."""

import lockstep
import numpy as np
from against_itself import summary
from harness import run_fedray, run_parts
from workloads import workloads

import fedray

QUIET = {"tracking.enabled": False}


def label_skew(fashion, blood, scratch):
    """Twenty clients of Fashion-MNIST at Dirichlet 0.1 all train in each round."""
    base = {**QUIET, "data": fashion, "partition.alpha": 0.1, "clients_per_round": 20}
    base |= {"rounds": 15, "evaluate.every": 15, "local.lr": 0.1, "local.lr_schedule": "cosine"}
    methods = {kind: {"personal": kind} for kind in ("none", "local", "fedper", "fedrep", "ditto")}
    runs = fedray.compare({"output": "label-skew", "base": base, "methods": methods}, quiet=True).runs
    print(runs[["method", "test_client_accuracy", "worst_tenth_accuracy", "wall_seconds"]].to_string(), flush=True)


def scanners(fashion, blood, scratch):
    """Ten IID clients of BloodMNIST have scanners that differ as much as they can."""
    base = {**QUIET, "data": blood, "partition": {"kind": "iid", "shift": 1}, "clients": 10}
    base |= {"rounds": 15, "evaluate.every": 15}
    plan = {"output": "scanners", "base": base, "methods": {"FedAvg": {}, "FedBN": {"personal": "fedbn"}}}
    found = fedray.compare({**plan, "seeds": range(6)}, quiet=True).summary
    rows = found[found["metric"].isin(["test_client_accuracy", "worst_tenth_accuracy"])]
    print(rows[["method", "metric", "mean", "std", "p_value"]].to_string(), flush=True)


def rounds(fashion, blood, scratch):
    """`lenet` has no normalisation layers, so FedBN's silos have `cnn`."""
    work = workloads(fashion, blood, scratch)
    cases = [("silos-cnn", "fedper", {}), ("silos-cnn", "fedbn", {"model.name": "cnn"})]
    cases += [("untidy-cnn", "fedper", {}), ("untidy-cnn", "fedbn", {})]
    for name, kind, changes in cases:
        settings = {**work[name], **changes}
        shared, personal = lockstep.rounds([settings, {**settings, "personal": kind}])
        print(f"| {kind} on {name} | {np.median(personal):.3g} s | {summary(personal / shared)} |", flush=True)


def memory(fashion, blood, scratch):
    settings = {"data": fashion, "partition": "iid", "clients": 1000, "model": "resnet18", "personal": "ditto"}
    timing = run_fedray({**settings, "rounds": 10}, scratch)
    print(f"| Ditto, resnet18, 1,000 clients | {timing.peak_gb:.1f} GB | {timing.seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, label_skew, scanners, rounds, memory, fashion="fashionmnist")
