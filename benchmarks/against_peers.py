"""fedray beside Flower and pfl-research, taking turns."""

import json
import statistics
import sys
import time
from pathlib import Path

import optuna
import peer
import torch
from harness import CORES, HERE, PEERS, install_peers, peer_environment, peer_job, run_fedray, run_peer, timed
from torch.utils.flop_counter import FlopCounterMode

NAMED = ("devices-mlp", "devices-cnn", "silos-cnn", "silos-resnet")


def product_rate():
    """Float32 operations a second on large matrix products, by the faster of PyTorch's two libraries."""
    torch.set_num_threads(CORES)
    matrix = torch.randn(2048, 2048, device=peer.DEVICE)
    forms = [lambda: matrix @ matrix]
    if peer.DEVICE == "cpu":
        forms.append(lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""))

    def seconds(form):
        began = time.perf_counter()
        form()[0, 0].item()
        return time.perf_counter() - began

    return 2 * 2048**3 / min(seconds(form) for form in forms * 8)


def operations_a_round(job):
    """As the plain model would do them, so taps that fedray leaves out count as done."""
    job = json.loads(job.read_text())
    with FlopCounterMode(display=False) as counter:
        peer.build(job)(torch.zeros(2, job["channels"], 28, 28, device=peer.DEVICE)).sum().backward()
    samples = [sum(len(job["partition"][client]) for client in cohort) for cohort in job["cohorts"][1:]]
    return counter.get_total_flops() / 2 * statistics.median(samples)


def rounds(workloads, scratch, repeats, peers):
    install_peers()
    rate, ratios = product_rate(), {}
    print(f"Matrix products: {rate / 1e9:.0f} GFLOP/s\n")
    print(f"| Workload | fedray | {' | '.join(peers)} | Ratio (range) | Share of rate | Launch to round 1, s |")
    print("|---" * (5 + len(peers)) + "|")
    for name, settings in workloads.items():
        times, rivals = {who: [] for who in ("fedray", *peers)}, peers
        for _ in range(repeats):
            times["fedray"].append(run_fedray(settings, scratch))
            job = peer_job(times["fedray"][-1].folder, scratch)
            for rival in rivals:
                times[rival].append(run_peer(rival, job, scratch))
            # A peer that is far behind the other is not run again.
            rivals = [r for r in rivals if times[r][0].round < 1.4 * min(times[other][0].round for other in rivals)]
        fastest = min(rivals, key=lambda rival: statistics.median(t.round for t in times[rival]))
        paired = [theirs.round / ours.round for ours, theirs in zip(times["fedray"], times[fastest])]
        ratios[name] = statistics.median(paired)
        seconds = {who: statistics.median(t.round for t in runs) for who, runs in times.items()}
        cells = [
            f"{seconds[who]:#.3g} s, {runs[0].peak_gb:.1f} GB, {runs[0].accuracy:.0%}" for who, runs in times.items()
        ]
        cells.append(f"{ratios[name]:.2f}× ({min(paired):.1f}–{max(paired):.1f})")
        cells.append(f"{operations_a_round(job) / seconds['fedray'] / rate:.0%}")
        cells.append(" / ".join(f"{runs[0].round_ends[0] - runs[0].launched:.1f}" for runs in times.values()))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if ratios.keys() >= set(NAMED):
        print(f"\nGeometric mean of the named four: {statistics.geometric_mean(ratios[name] for name in NAMED):.2f}×")


def trials(data, scratch, count, repeats):
    """The μ, E, Q study without pruning, in turns with the peers; and before that, once with it."""
    install_peers()

    def tune(name, pruning):
        words = [f"data={data}", f"trials={count}", f"pruning={pruning}", f"output={name}"]
        command = [sys.executable, "-m", "fedray", "tune", HERE.parent / "tuning/mu-e-q.yaml", *words]
        return timed([command], scratch).seconds

    print(f"With pruning: {count * 3600 / tune('pruned', 'true'):.0f} trials an hour\n")
    print("| Trials an hour | fedray | flower | pfl |\n|---|---|---|---|", flush=True)
    for turn in range(1, repeats + 1):
        seconds = tune(f"study-{turn}", "false")
        theirs = [peers_seconds(rival, Path(scratch, f"study-{turn}"), scratch) for rival in ("flower", "pfl")]
        cells = [f"{count * 3600 / each:.0f} ({each / seconds:.2f}×)" for each in theirs]
        print(f"| Turn {turn} | {count * 3600 / seconds:.0f} | {' | '.join(cells)} |", flush=True)


def peers_seconds(rival, output, scratch):
    """A study's very trials under Optuna around a peer, which is spared the compression.

    pfl is at its best with a warm process and a trial of its own on each core. Flower's simulation takes all cores, and
    gets every sixth trial: its time inside those is scaled by their share of the time inside fedray's.
    """
    folders = sorted((output / "trials").iterdir())
    own = {folder: json.loads((folder / "result.json").read_text())["wall_seconds"] for folder in folders}
    workers, sample = (CORES, folders) if rival == "pfl" else (1, folders[::-6])
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    queue = optuna.create_study(storage=(storage := f"sqlite:///{output}-{rival}.db"))
    for folder in sample:
        queue.enqueue_trial({}, {"job": str(peer_job(folder, scratch, "val"))})
    command = [PEERS / "bin/python", HERE / f"peer_{rival}.py", storage]
    whole = timed([command] * workers, scratch, peer_environment(scratch)).seconds
    inside = sum(trial.duration.total_seconds() for trial in queue.trials)
    return whole if sample == folders else inside * sum(own.values()) / sum(own[folder] for folder in sample)
