"""This tree runs beside an earlier commit of fedray, in lockstep."""

import io
import subprocess
import tarfile
from pathlib import Path

import lockstep
import numpy as np
from against_itself import summary
from harness import HERE


def rounds(workloads, commit, scratch, repeats):
    earlier = Path(scratch, "earlier")
    archive = subprocess.run(["git", "-C", HERE.parent, "archive", commit], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(earlier, filter="data")
    print(f"| Workload | Now | At {commit} | Ratio (range) |\n|---|---|---|---|")
    for name, settings in workloads.items():
        turns = []
        for turn in range(repeats):
            order = slice(None, None, -1 if turn % 2 else 1)
            turns.append(lockstep.rounds([settings] * 2, [HERE.parent, earlier][order])[order])
        now, then = np.median(turns, axis=2).T
        print(f"| {name} | {np.median(now):#.3g} s | {np.median(then):#.3g} s | {summary(now / then)} |", flush=True)
