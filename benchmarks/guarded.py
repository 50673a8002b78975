"""Measure privacy, secure aggregation and robust rules, and print the tables of docs/benchmarks.md."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lockstep
import numpy as np
import peer_rules
from against_itself import summary
from harness import CORES, HERE, PEERS, install_peers, peer_environment, peer_job, run_fedray, run_parts, run_peer
from workloads import USER_MODELS, workloads

import fedray
from fedray.base.layout import Layout
from fedray.methods.aggregator_kinds import AGGREGATORS
from fedray.methods.updates import Updates


def client_level(fashion, blood, scratch):
    plain = {**workloads(fashion, blood, scratch)["devices-cnn"], "rounds": 30}
    seconds, private = lockstep.rounds([plain, {**plain, "privacy": {"kind": "client", "noise": 1}}])
    print(f"| Client level, devices-cnn | {np.median(private):.3g} s | {summary(private / seconds)} |", flush=True)


def sample_level(fashion, blood, scratch):
    private = {"data.name": fashion, "partition.kind": "iid", "privacy": {"kind": "sample", "noise": 1}, "rounds": 3}
    normed = {"clients": 180, "clients_per_round": 4, "local.batch_size": 10}
    work = {
        "silos-cnn": {**private, "clients": 10, "model.name": "lenet"},
        "fedavg-cnn with GroupNorm": {**private, **normed, "model.name": f"{USER_MODELS}:fedavg_cnn_normed"},
    }
    for name, settings in work.items():
        ours = run_fedray(settings, scratch)
        job = peer_job(ours.folder, scratch)
        job.write_text(json.dumps({**(whole := json.loads(job.read_text())), "cohorts": whole["cohorts"][:2]}))
        theirs = {mode: _opacus_round(job, mode, scratch) for mode in ("hooks", "ghost", "ew")}
        modes = ", ".join(f"{mode} {seconds:.3g} s" for mode, seconds in theirs.items())
        print(f"| {name} | {ours.round:.3g} s | {modes} | {min(theirs.values()) / ours.round:.2f}× |", flush=True)


def _opacus_round(job, mode, scratch):
    environment = {**os.environ, **peer_environment(scratch)}
    commands = [[sys.executable, HERE / "peer_opacus.py", job, mode, str(rank), str(CORES)] for rank in range(CORES)]
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for command in commands]
    return max(json.loads(process.communicate()[0] or "[Infinity]")[-1] for process in processes)


def secure(fashion, blood, scratch):
    """Fifty clients have 60 images each, so that the protocol is most of a round."""
    install_peers()
    with np.load(fashion) as arrays:
        np.savez("few.npz", **{name: arrays[name][:3000] for name in arrays if name.startswith(("train", "test"))})
    settings = {"data.name": str(Path("few.npz").resolve()), "partition.kind": "iid", "local.batch_size": 10}
    settings |= {"clients": 50, "clients_per_round": 50, "model.name": f"{USER_MODELS}:fedavg_cnn", "rounds": 3}
    plain = run_fedray(settings, scratch)
    ours = run_fedray({**settings, "aggregator": {"kind": "secure", "neighbours": 18, "threshold": 10}}, scratch)
    job = peer_job(ours.folder, scratch)
    job.write_text(json.dumps({**(whole := json.loads(job.read_text())), "cohorts": whole["cohorts"][:2]}))
    theirs = run_peer("secagg", job, scratch)
    cells = [f"{timing.round:.3g} s, {timing.peak_gb:.1f} GB" for timing in (plain, ours, theirs)]
    print(f"| Secure aggregation | {' | '.join(cells)} | {theirs.round / ours.round:.2f}× |", flush=True)


def rules(fashion, blood, scratch):
    install_peers()
    environment = {**os.environ, **peer_environment(scratch), "OMP_NUM_THREADS": str(CORES)}
    theirs = {
        name: json.loads(subprocess.check_output([python, HERE / "peer_rules.py", name], env=environment))
        for name, python in (("flower", PEERS / "bin/python"), ("byzfl", sys.executable))
    }
    rows, ones = list(peer_rules.updates()), np.ones(peer_rules.COUNT)
    for kind in theirs["byzfl"]:
        updates = Updates(rows, ones, ones, ones / len(ones), Layout((), ()), np.random.default_rng(0))
        rule = AGGREGATORS.kinds[kind]()
        ours = peer_rules.seconds(lambda rule=rule, updates=updates: rule.combination(updates, None))
        others = [times.get(kind, np.inf) for times in theirs.values()]
        print(
            f"| {kind} | {ours:.3g} s | {others[0]:.3g} s | {others[1]:.3g} s | {min(others) / ours:.1f}× |", flush=True
        )


def attacked(fashion, blood, scratch):
    """Twenty IID clients all train in each round, and four flip their signs at a factor of 10."""
    base = {"data": blood, "partition": "iid", "clients_per_round": 20, "rounds": 30, "evaluate.every": 30}
    attack = {"attack": {"kind": "sign_flip", "factor": 10}}
    methods = {"clean": {}} | {kind: {**attack, "aggregator": kind} for kind in ("mean", "median", "trimmed", "krum")}
    plan = {"output": "attacked", "base": {**base, "tracking.enabled": False}, "methods": methods}
    runs = fedray.compare(plan, quiet=True).runs
    print(runs[["method", "test_accuracy", "bad_weight", "error"]].to_string(), flush=True)


if __name__ == "__main__":
    run_parts(__doc__, client_level, sample_level, secure, rules, attacked)
