"""Flower's simulation at its best: tensors in memory, one model and one thread a worker, no evaluation."""

import functools
import os
import time

import peer
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

client_app = ClientApp()


@functools.cache
def reused_model(path):
    torch.set_num_threads(1)
    return peer.build(peer.read(path))


@client_app.train()
def fit(message, context):
    import peer_flower  # This function is pickled anew for each message; the module's cache lasts.

    config = message.content["config"]
    job, model = peer.read(config["job"]), peer_flower.reused_model(config["job"])
    images, labels = peer.client_tensors(config["job"])[config["client"]]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    anchors = [parameter.detach().clone() for parameter in model.parameters()] if job["mu"] else []
    optimiser = torch.optim.SGD(model.parameters(), job["lr"], job["momentum"], fused=True)
    for _ in range(job["epochs"]):
        for rows in torch.randperm(len(labels)).split(job["batch_size"]):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            for parameter, anchor in zip(model.parameters(), anchors):
                parameter.grad.add_(parameter.detach() - anchor, alpha=job["mu"])
            optimiser.step()
    reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(reply), reply_to=message)


def train(path):
    job, ends, server_app = peer.read(path), [], ServerApp()
    model, nodes = peer.build(job), len(job["partition"])

    class Replay(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            while len(ids := sorted(grid.get_node_ids())) < nodes:
                time.sleep(0.01)
            return [
                Message(
                    RecordDict({"arrays": arrays, "config": ConfigRecord({"job": path, "client": client})}),
                    message_type="train",
                    dst_node_id=ids[client],
                )
                for client in job["cohorts"][server_round - 1]
            ]

        def aggregate_train(self, server_round, replies):
            aggregate = super().aggregate_train(server_round, replies)
            ends.append(time.time())
            return aggregate

    @server_app.main()
    def serve(grid, context):
        result = Replay(fraction_evaluate=0).start(grid, ArrayRecord(model.state_dict()), len(job["cohorts"]))
        model.load_state_dict(result.arrays.to_torch_state_dict())

    workers = int(os.environ.get("PEER_WORKERS", len(os.sched_getaffinity(0))))
    resources = {"num_cpus": 1, "num_gpus": torch.cuda.device_count() / workers}
    run_simulation(server_app, client_app, nodes, backend_config={"client_resources": resources})
    return ends, peer.accuracy(model, job)


if __name__ == "__main__":
    peer.main(train)
