"""Opacus at its best: tensors in memory, one thread a process, and no federation to pay for.

Usage: peer_opacus.py JOB.json MODE RANK WORKERS. Each process trains its part of each cohort, and prints its times.
"""

import json
import math
import sys
import time
import warnings

import peer
import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset


def main(path, mode, rank, workers):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    job, size = peer.read(path), peer.read(path)["batch_size"]
    clients, model = peer.client_tensors(path), peer.build(job)
    criterion = torch.nn.CrossEntropyLoss()
    made = PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), job["lr"], fused=True),
        data_loader=DataLoader(TensorDataset(*clients[0]), size),
        criterion=criterion,
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
    )
    model, optimiser = made[:2]
    criterion = made[2] if mode == "ghost" else criterion
    seconds = []
    for cohort in job["cohorts"]:
        began = time.perf_counter()
        for images, labels in (clients[client] for client in cohort[int(rank) :: int(workers)]):
            for _ in range(math.ceil(len(labels) / size)):
                rows = torch.rand(len(labels)) < size / len(labels)
                if rows.any():
                    optimiser.zero_grad()
                    criterion(model(images[rows].flatten().view(-1, *images.shape[1:])), labels[rows]).backward()
                    optimiser.step()
        seconds.append(time.perf_counter() - began)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
