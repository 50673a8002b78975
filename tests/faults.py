"""Kill something at a seeded random moment, and check that no bit of the result changes.

Usage: python tests/faults.py TRIALS
"""

import contextlib
import os
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

from helpers import (
    FEDRAY,
    MODELS,
    NO_REPORTING,
    UNTRACKED,
    actors,
    background,
    cli,
    record_of,
    rounds_in,
    train,
    wait_for,
    words,
)

import fedray

ROUNDS = 36
GUIDED = {"compression": "topq", "weighting": "fedvg"}
METHODS = [
    {**GUIDED, "schedule": "sync"},
    {**GUIDED, "schedule": {"kind": "timeout", "seconds": 0.5}},
    {**GUIDED, "schedule": "fedasync"},
    {"algorithm": "scaffold", "server": "adam"},
]
VICTIMS = ("ClientActor", "ServerActor", "everything")


def trial(number):
    """Returns the record of the broken run, and of an unbroken one."""
    rng, victim, output = random.Random(number), VICTIMS[number % 3], Path(f"trial-{number}")
    settings = {
        **METHODS[number % 4],
        "model": f"{MODELS}:noisy",
        "rounds": ROUNDS,
        "seed": number,
        "devices.dropout": 0.1,
    }
    broken = {
        **UNTRACKED,
        **settings,
        "runtime.actors": 2,
        "runtime.checkpoint_seconds": rng.choice([0, 0.1]),
        "output": output,
    }

    def moment():
        after = rng.randrange(ROUNDS // 2)
        wait_for(lambda: (output / "config.yaml").exists() and rounds_in(output) >= after)
        time.sleep(rng.uniform(0, 0.03))

    if victim == "everything":
        with background([*FEDRAY, "run", *words(broken)]):
            moment()
        assert not (output / "result.json").exists()
        cli("resume", output)
    else:
        killed_in = []

        def kill():
            moment()
            rng.choice(wait_for(lambda: actors(victim))).kill()
            killed_in.append(rounds_in(output))

        threading.Thread(target=kill, daemon=True).start()
        fedray.run(broken, quiet=True)
        assert killed_in and killed_in[0] < ROUNDS
    return record_of(output), record_of(train(settings))


if __name__ == "__main__":
    os.environ.update(NO_REPORTING)
    count, same = int(sys.argv[1]), 0
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for victims in (VICTIMS[:2], VICTIMS[2:]):
            with fedray.warm():
                for number in range(count):
                    if VICTIMS[number % 3] in victims:
                        found, wanted = trial(number)
                        same += found == wanted
                        print(number, VICTIMS[number % 3], "same" if found == wanted else "DIFFERENT", flush=True)
    print(f"{same} of {count} trials gave the unbroken run's model, history and events")
    sys.exit(same != count)
