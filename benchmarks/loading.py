"""Time a cold load of many small image files, with several source trees in turns.

Run: python benchmarks/loading.py OLD_TREE . --files 100000
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 10
LOAD = """
import json, sys, time
from pathlib import Path

import fedray.data

if Path(fedray.data.__file__).with_name("readers").is_dir():
    from fedray.data.readers import sources
else:
    from fedray.data import sources
from fedray.settings.loading import load

data = load({"data": sys.argv[1]}).data
wall, cpu = time.perf_counter(), time.process_time()
dataset = sources.load(data)
times = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
print(json.dumps({**times, "fingerprint": dataset.fingerprint}))
"""


def write_files(folder: Path, count: int, bits: int) -> None:
    """Write 28 × 28 grey PNG files into class folders, and a table that lists them."""
    rng = np.random.default_rng(0)
    lines = ["path,label,patient"]
    for label in range(CLASSES):
        (folder / f"class{label}").mkdir(parents=True)
    for row in range(count):
        pixels = rng.integers(2**bits, size=(28, 28), dtype=np.uint8 if bits == 8 else np.uint16)
        name = f"class{row % CLASSES}/{row}.png"
        Image.fromarray(pixels).save(folder / name, compress_level=1)
        lines.append(f"{name},class{row % CLASSES},p{row // 3}")
    (folder / "labels.csv").write_text("\n".join(lines))


def cold_load(tree: Path, source: Path) -> dict:
    """Load a source in a new process with an empty cache. The system's own file cache stays warm."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "PYTHONPATH": str(tree.resolve()), "FEDRAY_CACHE": cache}
        output = subprocess.check_output([sys.executable, "-c", LOAD, source], cwd=cache, env=environment)
    return json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trees", nargs="+", type=Path, help="Source trees; ratios are to the first.")
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--bits", type=int, default=8, choices=(8, 12, 16))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "scans")
        write_files(folder, options.files, options.bits)
        for name, source in (("folder", folder), ("table", folder / "labels.csv")):
            turns = [[cold_load(tree, source) for tree in options.trees] for _ in range(options.repeats)]
            if len({load["fingerprint"] for turn in turns for load in turn}) > 1:
                sys.exit(f"The trees read the {name} differently.")
            for clock in ("wall", "cpu"):
                medians = [statistics.median(load[clock] for load in loads) for loads in zip(*turns)]
                for tree, seconds in zip(options.trees, medians):
                    print(f"{name:6}  {clock:4}  {seconds:6.2f} s  {seconds / medians[0]:.2f}×  {tree}")


if __name__ == "__main__":
    main()
