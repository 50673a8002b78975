"""What each feature costs, and how fedray scales. Settings that are compared run in lockstep."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import lockstep
import numpy as np
import torch
from harness import CORES, run_fedray, timed
from workloads import save

import fedray
from fedray.data.readers import sources
from fedray.data.settings import Data
from fedray.models import catalogue

NO_EXTRAS = {"tracking.enabled": False, "tracking.report": False, "evaluate.every": 10**6}
ROUNDS = 30
"""A default run's. The first rounds of a method with client states also pay to fill their memory."""


def row(name, figure):
    print(f"| {name} | {figure} |", flush=True)


def summary(ratios):
    return f"{statistics.median(ratios):.2f}×" + f" ({min(ratios):.2f}–{max(ratios):.2f})" * (len(ratios) > 1)


def ratios(base, variants, repeats):
    """Each variant's median round over the base's, and the same for rounds 2 to 10 alone."""
    runs, turns = [base, *({**base, **variant} for variant in variants.values())], []
    for turn in range(repeats):
        order = np.roll(np.arange(len(runs)), turn)  # Each takes each place in the order.
        turns.append(lockstep.rounds([runs[index] for index in order])[np.argsort(order)])
    whole, early = (np.median(np.array(turns)[..., :end], axis=2).T for end in (None, 9))
    return "; ".join(
        f"{name} {summary(whole[index] / whole[0])}, early {summary(early[index] / early[0])}"
        for index, name in enumerate(variants, 1)
    )


def plain_scoring():
    torch.set_num_threads(CORES)
    model, images, labels = catalogue.resnet("resnet18", 1, 10), torch.randn(512, 1, 28, 28), torch.arange(512) % 10
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        model.zero_grad()
        for batch, targets in zip(images.split(32), labels.split(32)):
            (torch.nn.functional.cross_entropy(model(batch), targets) / 16).backward()
        sum(parameter.grad.abs().sum().item() for parameter in model.parameters())
        seconds.append(time.perf_counter() - began)
    return 10 * statistics.median(seconds)


def scoring(settings, repeats):
    """FedVG's share of a round, against the plain loop just before and after it."""
    seconds, speeds, before = [], [], plain_scoring()
    for _ in range(repeats):
        unscored, scored = np.median(lockstep.rounds([settings, {**settings, "weighting": "fedvg"}]), axis=1)
        seconds.append(scored - unscored)
        after = plain_scoring()
        speeds.append((before + after) / 2 / seconds[-1])
        before = after
    return f"{statistics.median(seconds):.1f} s; {summary(speeds)} as fast as a plain loop"


def methods(workloads, repeats):
    devices, resnet = ({**workloads[name], "rounds": ROUNDS} for name in ("devices-cnn", "silos-resnet"))
    stateful = {"top-Q": {"compression": "topq"}, "SCAFFOLD": {"algorithm": "scaffold"}}
    asynchronous = {kind: {"schedule": kind} for kind in ("fedasync", "fedbuff")}
    run_fedray({**devices, "rounds": 1}, Path.cwd())  # So that none of the runs has to make MLflow's database.
    row("devices-cnn, against sync", ratios(devices, asynchronous, repeats))
    row("devices-cnn, against FedAvg", ratios(devices, stateful, repeats))
    row("silos-resnet, against FedAvg", ratios(resnet, stateful, repeats))
    row("FedVG's scoring", scoring({**resnet, "rounds": 5}, repeats))
    median = float(np.median(fedray.plan(devices).experiment.timeline().durations))
    late = {f"quorum {share:.0%}": {"schedule": {"kind": "quorum", "fraction": share}} for share in (0.5, 0.2)}
    late["timeout at the median job"] = {"schedule": {"kind": "timeout", "seconds": median}}
    row("devices-cnn with late jobs, against sync", ratios(devices, late, 1))


def overheads(blood, scratch, repeats):
    shares = {False: [], True: []}
    for _ in range(repeats):
        bare = run_fedray({"data.name": blood, **NO_EXTRAS, "runtime.checkpoint_seconds": 10**6}, scratch)
        for report, found in shares.items():
            fresh = tempfile.mkdtemp(dir=scratch)  # So that MLflow has to make its database.
            full = run_fedray({"data.name": blood, "tracking.report": report}, fresh, only_last_evaluation=False)
            found.append(1 - bare.seconds / full.seconds)
    for name, found in zip(("Evaluation, tracking and checkpoints", "The same and the report"), shares.values()):
        row(name, f"{statistics.median(found):.1%} ({min(found):.0%} to {max(found):.0%})")
    row("The default BloodMNIST run", f"{full.seconds:.0f} s")
    row(
        "The default run",
        "{0.seconds:.0f} s, {0.accuracy:.1%}".format(run_fedray({}, tempfile.mkdtemp(dir=scratch), False)),
    )
    for words in ("--help", "run local.lrr=1"):
        row(
            f"fedray {words}",
            f"{timed([['sh', '-c', f'{sys.executable} -m fedray {words}; true']], scratch).seconds:.2f} s",
        )


def tiled(source, images, scratch):
    splits, path = sources.read_images("data", Data(name=source)).splits, Path(scratch, f"tiled-{images}.npz")
    sizes = {"train": images, "val": images // 10, "test": images // 10}
    save(path, {name: splits[name].take(np.arange(size) % len(splits[name])) for name, size in sizes.items()})
    return str(path)


def scale(workloads, fashion, scratch, repeats):
    few, many = ({"clients": clients, "data.name": tiled(fashion, 10 * clients, scratch)} for clients in (1000, 50_000))
    row(
        "Against 1,000 clients",
        ratios({**workloads["devices-cnn"], "rounds": ROUNDS, **few}, {"50,000": many}, repeats),
    )

    long = run_fedray({"rounds": 1000, "compression.kind": "topq", "tracking.report": False}, scratch, False)
    moments = {number: long.round_ends[number - 1] for number in (10, 250, 500, 1000)}
    memory = ", ".join(f"{np.interp(when, *zip(*long.memory)) / 1e9:.2f} GB at {n}" for n, when in moments.items())
    early, late = np.median(np.diff(long.round_ends[200:300])), np.median(np.diff(long.round_ends[-100:]))
    row(
        "1,000 rounds",
        f"{memory}; {early * 1e3:.0f} ms a round at 250, {late * 1e3:.0f} ms at the end; {long.spilled} files spilled",
    )

    large = {**few, "model.name": "resnet18", "compression.kind": "topq", "rounds": 20, "partition.kind": "iid"}
    large = run_fedray(large, scratch)
    row("resnet18 with error feedback, 1,000 clients", f"{large.peak_gb:.1f} GB at most; {large.spilled} files spilled")


def others(blood, scratch):
    """Everything else that users call, at the usual size and at ten times it."""
    from PIL import Image

    from fedray.federation.experiment import prepare
    from fedray.settings.loading import load

    found = {}

    def clock(name, work):
        began = time.perf_counter()
        result = work()
        found.setdefault(name, []).append(f"{time.perf_counter() - began:.2f} s")
        return result

    def at(factor):
        settings = {"data.name": tiled(blood, 12_000 * factor, scratch), "clients": 100 * factor, "rounds": 100}
        dataset = clock("Loading an .npz of 14,400 images", lambda: sources.load(load(settings).data))
        clock("Partitioning among 100 clients", lambda: prepare(load(settings), dataset))
        clock(
            "plan, 100 rounds of 50 under FedAsync",
            lambda: fedray.plan(settings, {"clients_per_round": 50 * factor, "schedule": "fedasync"}),
        )
        run = clock(
            "fedray.run of one round, tested on 1,200 images",
            lambda: fedray.run(NO_EXTRAS, {**settings, "rounds": 1}, quiet=True),
        )
        folder = Path(scratch, f"images-{factor}")
        for number, (image, label) in enumerate(zip(dataset.train.pixels[: 2000 * factor], dataset.train.labels)):
            (folder / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / str(label) / f"{number}.png")
        for name in ("Decoding 2,000 PNG files", "The same from the cache"):
            clock(name, lambda: sources.load(load({"data": folder}).data))
        clock("predict on those files", lambda: fedray.predict(run.folder, folder))
        lora = {
            "data.name": tiled(blood, 320 * factor, scratch),
            "clients": 2,
            "rounds": 1,
            "partition": "iid",
            "lora": True,
        }
        vit = {"model.name": "timm/vit_tiny_patch16_224", "model.input_size": 64}
        clock(
            "A LoRA run of ViT-tiny at 64 pixels on 320 images",
            lambda: fedray.run(NO_EXTRAS, {**lora, **vit}, quiet=True),
        )

    with fedray.warm():
        fedray.run(
            NO_EXTRAS,
            {"model": "timm/vit_tiny_patch16_224", "model.input_size": 16, "lora": True, "rounds": 1},
            quiet=True,
        )
        at(1)
        at(10)
    for name, seconds in found.items():
        row(name, " | ".join(seconds))
