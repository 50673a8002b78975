"""What both peers share: a fedray run, replayed with its own data, partition, cohorts and model."""

import functools
import json
import os
import sys
from pathlib import Path

import numpy as np
import optuna
import torch
import user_models

from fedray.base.randomness import stream
from fedray.models import catalogue

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if 0 < torch.cuda.device_count() < int(os.environ.get("WORLD_SIZE", 0)):
    # pfl takes one worker a GPU, since NCCL allows no more. Through Gloo several can share one. It joins on import.
    os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    join = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend: join("gloo")


@functools.cache
def read(path):
    return json.loads(Path(path).read_text())


@functools.cache
def tensors(folder, split):
    images = torch.from_numpy(np.load(Path(folder) / f"{split}_images.npy")).movedim(-1, 1).contiguous()
    return images.to(DEVICE) / 127.5 - 1, torch.from_numpy(np.load(Path(folder) / f"{split}_labels.npy")).to(DEVICE)


@functools.cache
def client_tensors(path):
    job = read(path)
    images, labels = tensors(job["data"], "train")
    return [(images[rows], labels[rows]) for rows in job["partition"]]


def build(job):
    name, shape = job["model"].rpartition(":")[2], {"channels": job["channels"], "classes": job["classes"]}
    torch.manual_seed(int(stream(0, "model").integers(2**32)))  # The same first model as fedray's.
    if name.startswith("resnet"):
        return catalogue.resnet(name, **shape).to(DEVICE)
    return (getattr(catalogue, name, None) or getattr(user_models, name))(**shape).to(DEVICE)


@torch.no_grad()
def accuracy(model, job):
    images, labels = tensors(job["data"], job["split"])
    model.eval()
    return (torch.cat([model(batch) for batch in images.split(256)]).argmax(1) == labels).float().mean().item()


def main(train):
    """`SCRIPT JOB.json` trains one job. `SCRIPT STORAGE` works through an Optuna study's queue of jobs."""
    torch.set_num_threads(1)

    def run(path):
        ends, score = train(path)
        if ends:
            Path(path).with_suffix(".out").write_text(json.dumps({"round_ends": ends, "accuracy": score}))
        return score

    if sys.argv[1].endswith(".json"):
        run(sys.argv[1])
        return
    study = optuna.load_study(study_name=None, storage=sys.argv[1])
    while study.get_trials(states=[optuna.trial.TrialState.WAITING]):
        study.optimize(lambda trial: run(trial.user_attrs["job"]), n_trials=1)
