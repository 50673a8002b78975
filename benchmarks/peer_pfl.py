"""pfl-research at its best: tensors in memory, one single-threaded worker a core, no evaluation."""

import functools
import itertools
import os
import time

import peer
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, FedProx, FedProxParams, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel


def train(path):
    job, clients, ends = peer.read(path), peer.client_tensors(path), []
    module = peer.build(job)

    def loss(images, labels):
        if not module.training:
            module.train()
        return torch.nn.functional.cross_entropy(module(images), labels)

    module.loss, module.metrics = loss, lambda *batch, **options: {}

    def dataset(client):
        images, labels = clients[client]
        order = torch.randperm(len(labels))
        return Dataset((images[order], labels[order]))

    class Stopwatch(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            ends.append(time.time())
            return False, Metrics()

    draws = itertools.cycle(client for cohort in job["cohorts"] for client in cohort)
    sizes = {client: len(rows) for client, rows in enumerate(job["partition"])}  # Lets pfl balance its workers.
    data = FederatedDataset(dataset, lambda: next(draws), sizes)
    local_optimiser = functools.partial(torch.optim.SGD, momentum=job["momentum"], fused=True)
    rounds = {
        "central_num_iterations": len(job["cohorts"]),
        "evaluation_frequency": 10**9,
        "train_cohort_size": len(job["cohorts"][0]),
        "val_cohort_size": 0,
    }
    (FedProx() if job["mu"] else FederatedAveraging()).run(
        algorithm_params=FedProxParams(**rounds, mu=job["mu"]) if job["mu"] else NNAlgorithmParams(**rounds),
        backend=SimulatedBackend(data, data, postprocessors=[WeightByDatapoints()]),
        model=PyTorchModel(module, local_optimiser, torch.optim.SGD(module.parameters(), lr=1.0)),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=job["epochs"], local_learning_rate=job["lr"], local_batch_size=job["batch_size"]
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[Stopwatch()],
        send_metrics_to_platform=False,
    )
    return (ends, peer.accuracy(module, job)) if os.environ.get("RANK", "0") == "0" else (None, None)


if __name__ == "__main__":
    peer.main(train)
