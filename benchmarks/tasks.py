"""Run each task's pipeline on public data through `fedray run`, and print the table of docs/benchmarks.md.

DATA holds heart_flamby.csv, ag_news.csv and shakespeare.csv, and polyps96.zip and hippocampus60.zip.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import psutil

PIPELINES = Path(__file__).resolve().parents[1] / "pipelines"
FEDRAY = [sys.executable, "-m", "fedray"]


def run(pipeline, output, *words):
    """Give the result, with the command's seconds and the server's peak memory. A finished run is not run again."""
    measured = Path(output, "measured.json")
    if not measured.exists():
        began = time.monotonic()
        peak = 0
        with Path(f"{output}.log").open("w") as log:
            command = [*FEDRAY, "run", PIPELINES / f"{pipeline}.yaml", f"output={output}", *words]
            process = psutil.Popen(command, stdout=log, stderr=log)
            while process.poll() is None:
                peak = max(peak, server_memory(process))
                time.sleep(0.2)
        if process.returncode:
            sys.exit(Path(f"{output}.log").read_text()[-3000:])
        measured.write_text(json.dumps({"seconds": time.monotonic() - began, "server_mb": peak / 1e6}))
    return json.loads(Path(output, "result.json").read_text()) | json.loads(measured.read_text())


def server_memory(process):
    with contextlib.suppress(psutil.Error):
        for child in process.children(recursive=True):
            if child.name().startswith("ray::Server"):
                return child.memory_info().rss
    return 0


def unpacked(data, name, table):
    if not Path(name).exists():
        with zipfile.ZipFile(data / f"{name}.zip") as archive:
            archive.extractall(name)
    return Path(name, table)


def with_splits(table, output):
    """Give a table with the splits that a run cut, so that other runs can have the same."""
    splits = pd.read_csv(Path(output, "splits.csv")).set_index("row")["split"].replace("guide", "val")
    return pd.read_csv(table).assign(split=splits)


def heart(data):
    words = [f"data={data}/heart_flamby.csv", "runtime.actors=0"]
    scores = [run("heart", f"heart-{seed}", *words, f"seed={seed}")["test_accuracy"] for seed in range(5)]
    return f"accuracy {statistics.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})"


def polyps(data):
    table = unpacked(data, "polyps96", "polyps_grouped.csv")
    federated = run("polyps", "polyps", f"data={table}")
    frame = with_splits(table, "polyps")
    one_client = ["partition=iid", "clients=1", "runtime.actors=0"]
    central = run("polyps", "polyps-central", f"data={table}", *one_client)
    alone = {}
    for site in frame.query("split == 'train'")["site"].unique():
        own = table.with_name(f"{site}.csv")
        frame[(frame["site"] == site) | (frame["split"] != "train")].to_csv(own, index=False)
        alone[site] = run("polyps", f"polyps-{site}", f"data={own}", *one_client)["test_dice"]
    by_site = ", ".join(f"{site} {dice:.3f}" for site, dice in alone.items())
    return (
        f"Dice {federated['test_dice']:.3f} in {federated['seconds']:.0f} s; centralised {central['test_dice']:.3f}; "
        f"alone {statistics.mean(alone.values()):.3f} ({by_site})"
    )


def hippocampus(data):
    table = unpacked(data, "hippocampus60", "hippocampus.csv")
    result = run("hippocampus", "hippocampus", f"data={table}")
    test = with_splits(table, "hippocampus").query("split == 'test'")
    test.to_csv(table.with_name("test.csv"), index=False)
    predict = [*FEDRAY, "predict", "hippocampus", table.with_name("test.csv"), "--output", "masks"]
    subprocess.run(predict, check=True, stdout=subprocess.DEVNULL)
    scores = []
    for image, mask in test[["path", "mask"]].to_numpy():
        paths = (next(Path("masks").rglob(Path(image).name)), table.parent / mask)
        found, wanted = (np.asarray(nibabel.load(path).dataobj) for path in paths)
        pairs = [(found == label, wanted == label) for label in (1, 2)]
        scores.append(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]))
    return f"Dice {result['test_dice']:.4f} in {result['seconds']:.0f} s; {np.mean(scores):.4f} from predict's masks"


def news(data):
    result = run("news", "news", f"data={data}/ag_news.csv")
    return f"accuracy {result['test_accuracy']:.3f} in {result['seconds']:.0f} s"


def speeches(data):
    import peft
    import torch
    import transformers

    result = run("speeches", "speeches", f"data={data}/shakespeare.csv")
    name = "EleutherAI/pythia-14m"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, "speeches/adapter").eval()
    texts = with_splits(data / "shakespeare.csv", "speeches").query("split == 'test'")["text"].tolist()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=48).input_ids
    rows = [torch.tensor([row]) for row in tokens if len(row) > 1]

    @torch.no_grad()
    def perplexity():
        losses = [model(row, labels=row).loss.item() for row in rows]
        return np.exp(np.average(losses, weights=[row.numel() - 1 for row in rows]))

    tuned = perplexity()
    with model.disable_adapter():
        untuned = perplexity()
    return (
        f"perplexity {result['test_perplexity']:.2f} in {result['seconds']:.0f} s; "
        f"{tuned:.2f} in plain peft; the base {untuned:.2f}"
    )


def memory(data):
    """The server's peak, in one round on a small part of the data with 150 test rows and with 1,500."""
    tables = {"polyps": unpacked(data, "polyps96", "polyps_grouped.csv"), "speeches": data / "shakespeare.csv"}
    figures = []
    for pipeline, table in tables.items():
        frame = pd.read_csv(table).sample(frac=1, random_state=0)
        peaks = []
        for rows in (150, 1500):
            part = (table.parent if pipeline == "polyps" else Path()) / f"memory-{rows}.csv"
            frame[: 120 + rows].assign(split=["train"] * 100 + ["val"] * 20 + ["test"] * rows).to_csv(part, index=False)
            words = [f"data={part}", "rounds=1", "partition=iid", "clients=5", "tracking.report=false"]
            peaks.append(run(pipeline, f"memory-{pipeline}-{rows}", *words)["server_mb"])
        figures.append(f"{pipeline} {peaks[0]:.0f} MB and {peaks[1]:.0f} MB")
    return "; ".join(figures)


def main():
    parts = {part.__name__: part for part in (heart, polyps, hippocampus, news, speeches, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("output", type=Path, metavar="OUTPUT")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    options = parser.parse_args()
    data = options.data.resolve()
    options.output.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(options.output):
        for name in options.parts or parts:
            print(f"| {name} | {parts[name](data)} |", flush=True)


if __name__ == "__main__":
    main()
