"""These write a tiny, learnable set for each task."""

from pathlib import Path

import numpy as np
import pandas as pd

TOPICS = {"heart": "pulse valve artery beat", "lung": "cough breath airway wheeze", "skin": "rash itch mole scar"}


def patients(count=160, seed=0):
    """The label follows the dose and the ward, and the stay follows the age."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.integers(20, 90, count), "dose": rng.normal(5, 2, count).round(2)})
    frame["ward"] = rng.choice(["north", "south", "east"], count)
    frame["site"] = rng.choice(["lyon", "oslo", "graz"], count, p=[0.5, 0.3, 0.2])
    frame["label"] = np.where(frame["dose"] + 2 * (frame["ward"] == "east") > 6.5, "ill", "well")
    return frame


def stays(count=160):
    frame = patients(count)
    return frame.assign(label=(frame["age"] / 7 + frame["dose"] / 3).round(2))


def notes(count=90):
    rng = np.random.default_rng(0)
    labels = rng.choice(list(TOPICS), count)
    texts = [" ".join(rng.choice(f"{TOPICS[label]} the a".split(), rng.integers(2, 7))) for label in labels]
    return pd.DataFrame({"text": texts, "label": labels})


def pairs(count=90):
    return notes(count).rename(columns={"text": "prompt", "label": "response"})


def saved(frame, name="table.csv"):
    frame.to_csv(name, index=False)
    return Path(name).absolute()


def short_run(task):
    """Give the settings of a short run of any task but the classifying of images."""
    small = {"clients": 3, "local.batch_size": 16}
    if task == "segmentation":
        from segmentation_files import write_cases

        return {**small, "data": write_cases(Path("cases").absolute(), 24)}
    frames = {"table": patients(), "regression": stays(), "text": notes(), "language": pairs(40)}
    loss = {"task.loss": "balanced"} if task == "table" else {}
    return {**small, **loss, "data": saved(frames[task], f"{task}.csv")}
