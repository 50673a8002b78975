"""A server with its client actors: what the driver needs for one run at a time."""

from pathlib import Path
from typing import Any, Protocol

from fedray.base.errors import InputError, contained
from fedray.data.dataset import Dataset
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Blueprint
from fedray.federation.pool import Call, Pool
from fedray.server.loop import Server
from fedray.settings.sections import Runtime


class Backend(Protocol):
    @property
    def description(self) -> str: ...

    def inspect(self, experiment: Experiment, dataset: Dataset) -> Blueprint:
        """Have an actor build the model and look at it."""

    def open(self, experiment: Experiment, dataset: Dataset, blueprint: Blueprint, path: Path, elapsed: float) -> None:
        """Start a server on a run folder, from its newest checkpoint if it has one."""

    def call(self, method: str, *args: Any) -> Any:
        """Call one of `Server`'s methods."""

    def close(self) -> None: ...


class LocalBackend(Pool):
    """The same server and client code in this process, without Ray."""

    def __init__(self, runtime: Runtime) -> None:
        import torch

        from fedray.client.worker import Host

        super().__init__()
        if runtime.gpus_per_actor and not torch.cuda.is_available():
            raise InputError("runtime.gpus_per_actor: PyTorch sees no GPU here. Set it to 0 or auto.")
        self.host = Host("cuda" if runtime.gpus_per_actor != 0 and torch.cuda.is_available() else "cpu")

    @property
    def description(self) -> str:
        return f"this process, on the {'GPU' if self.host.device.type == 'cuda' else 'CPU'}"

    def result(self, call: Call) -> Any:
        if not call.done:
            call.complete(self.host.call(call.method, *call.args))
        return call.result

    def inspect(self, experiment: Experiment, dataset: Dataset) -> Blueprint:
        self.host.load(experiment, dataset)
        return self.host.call("inspect")

    def open(self, experiment: Experiment, dataset: Dataset, blueprint: Blueprint, path: Path, elapsed: float) -> None:
        self.host.load(experiment, dataset)
        with contained():
            self.server = Server(experiment, dataset, self, blueprint, path, elapsed)

    def call(self, method: str, *args: Any) -> Any:
        return self.server.call(method, *args)

    def close(self) -> None:
        vars(self).clear()
