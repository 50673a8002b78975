"""Does every pair of choices learn on real data? Usage: python benchmarks/pairs.py DATA.npz OUTPUT"""

import itertools
import sys
from pathlib import Path

from workloads import save

import fedray
from fedray.data.readers import sources
from fedray.data.settings import Data
from fedray.settings import loading

CHOICES = {
    "schedule": [{"kind": "timeout", "seconds": 1.2}, "quorum", "fedasync", "fedbuff"],
    "algorithm": ["fedprox", "scaffold", "feddyn", "fednova", "elastic"],
    "compression": ["topq", "binary"],
    "weighting": ["uniform", "fedvg"],
    "server": ["momentum", "adam", "yogi", "adagrad"],
    "lora": [{"rank": 8}, {"rank": 8, "freeze_a": True}],
}


def label(section, choice):
    return choice if isinstance(choice, str) else choice.get("kind") or section + "-frozen-a" * ("freeze_a" in choice)


def main(data, output):
    splits, small = sources.read_images("DATA", Data(name=data)).splits, Path(output) / "data.npz"
    small.parent.mkdir(parents=True, exist_ok=True)
    save(small, {name: split.cut(0.15, "pairs")[1] for name, split in splits.items()})
    singles = [(section, choice) for section, choices in CHOICES.items() for choice in choices]
    methods = {"fedavg": {}}
    for chosen in [*zip(singles), *itertools.combinations(singles, 2)]:
        if len(dict(chosen)) == len(chosen):
            try:
                loading.load(dict(chosen))
                methods[" + ".join(label(*one) for one in chosen)] = dict(chosen)
            except fedray.InputError:
                pass  # Refused by name.
    plan = {"base": {"data": small, "tracking.enabled": False}, "methods": methods, "output": Path(output) / "pairs"}
    runs = fedray.compare(plan, quiet=True).runs
    print(runs.sort_values("test_accuracy")[["method", "test_accuracy", "best_test_accuracy", "error"]].to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
