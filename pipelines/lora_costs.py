"""Processor time and memory for a method of lora.yaml. Run: python pipelines/lora_costs.py LoRA"""

import resource
import sys
import time
from pathlib import Path

from ruamel.yaml import YAML

import fedray

plan, ends = YAML(typ="safe").load(Path(__file__).with_name("lora.yaml")), []
alone = {**plan["methods"][sys.argv[1]], "rounds": 3, "runtime.actors": 0, "tracking.enabled": False}


def note(record):
    ends.append((time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


fedray.run(plan["base"], {**alone, "tracking.report": False}, on_round=note, quiet=True)
print(f"{sys.argv[1]}: {ends[1][0] - ends[0][0]:.1f} s a round, {ends[1][1] / 1e6:.2f} GB at the peak")
