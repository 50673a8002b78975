"""Measure fedray, and print the tables of docs/benchmarks.md. With a GPU, everything runs on it."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import against_commit
import against_itself
import against_peers
from workloads import workloads

PARTS = ("peers", "methods", "overheads", "scale", "others", "trials")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}, or workloads' names; default: all")
    parser.add_argument("--fashion", default="fashionmnist", help="a name or an .npz")
    parser.add_argument("--blood", default="bloodmnist")
    parser.add_argument("--pneumonia", default="pneumoniamnist")
    parser.add_argument("--peers", default="pfl,flower", help="for the workloads; pfl:5 has five workers")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--commit", help="time the workloads against this commit of fedray, and not against the peers")
    options = parser.parse_args()
    names = (options.fashion, options.blood, options.pneumonia)
    fashion, blood, pneumonia = (str(Path(name).resolve()) if Path(name).is_file() else name for name in names)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["FEDRAY_CACHE"] = scratch
        work, repeats = workloads(fashion, blood, scratch), options.repeats
        peers = options.peers.split(",")
        parts = {
            "peers": lambda: against_peers.rounds(work, scratch, repeats, peers),
            "methods": lambda: against_itself.methods(work, repeats),
            "overheads": lambda: against_itself.overheads(blood, scratch, repeats),
            "scale": lambda: against_itself.scale(work, fashion, scratch, repeats),
            "others": lambda: against_itself.others(blood, scratch),
            "trials": lambda: against_peers.trials(pneumonia, scratch, options.trials, repeats),
        }
        if unknown := set(options.parts) - {*parts, *work}:
            parser.error(f"unknown part {min(unknown)}; the workloads are {', '.join(work)}")
        chosen = {name: work[name] for name in options.parts if name in work}
        if options.commit:
            against_commit.rounds(chosen or work, options.commit, scratch, repeats)
            return
        if chosen:
            against_peers.rounds(chosen, scratch, repeats, peers)
        for name in options.parts or PARTS:
            if name in parts:
                parts[name]()


if __name__ == "__main__":
    main()
