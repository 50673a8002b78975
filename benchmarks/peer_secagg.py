"""Flower's SecAgg+, with tensors in memory, one model and one thread a worker, and no evaluation."""

import os
import time

import peer
import torch
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation

NEIGHBOURS, THRESHOLD = 18, 10


def arrays_of(model):
    return [parameter.detach().numpy().copy() for parameter in model.parameters()]


class Client(NumPyClient):
    def __init__(self, number):
        self.number = number

    def fit(self, parameters, config):
        import peer_flower

        job, model = peer.read(config["job"]), peer_flower.reused_model(config["job"])
        images, labels = peer.client_tensors(config["job"])[self.number]
        for parameter, values in zip(model.parameters(), parameters):
            parameter.data.copy_(torch.from_numpy(values))
        optimiser = torch.optim.SGD(model.parameters(), job["lr"], fused=True)
        for rows in torch.randperm(len(labels)).split(job["batch_size"]):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimiser.step()
        return arrays_of(model), len(labels), {}


def client_fn(context):
    return Client(context.node_config["partition-id"]).to_client()


def train(path):
    job, ends, server_app = peer.read(path), [], ServerApp()
    model, nodes = peer.build(job), len(job["partition"])

    class Timed(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            assert len(results) == nodes
            ends.append(time.time())
            return parameters, metrics

    @server_app.main()
    def serve(grid, context):
        strategy = Timed(
            fraction_evaluate=0,
            min_fit_clients=nodes,
            min_available_clients=nodes,
            initial_parameters=ndarrays_to_parameters(arrays_of(model)),
            on_fit_config_fn=lambda _: {"job": path},
        )
        legacy = LegacyContext(context, ServerConfig(num_rounds=len(job["cohorts"])), strategy)
        # Flower counts a client among its own neighbours.
        DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(NEIGHBOURS + 1, THRESHOLD))(grid, legacy)

    resources = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": len(os.sched_getaffinity(0))}}
    run_simulation(server_app, ClientApp(client_fn, mods=[secaggplus_mod]), nodes, backend_config=resources)
    return ends, float("nan")


if __name__ == "__main__":
    peer.main(train)
