"""A backend is a server with its workers, which is what the driver needs for one run at a time."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedray.base.errors import InputError, contained
from fedray.base.vectors import Weights
from fedray.data.store import DividedStore
from fedray.federation.experiment import Experiment, Setup
from fedray.federation.messages import Inspect, Inspection
from fedray.federation.pool import Call, Pool
from fedray.server.loop import Finished, Progress, Server
from fedray.settings.sections import Runtime

if TYPE_CHECKING:
    from fedray.client.worker import Worker


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """The server's methods run under this. What is not finite is reported in words, and not by NumPy."""
    with contained(), np.errstate(all="ignore"):
        yield


class Backend(ABC):
    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def inspect(self, setup: Setup, store: DividedStore, request: Inspect) -> Inspection:
        """Have a worker build the model and look at it."""

    @abstractmethod
    def open(
        self, experiment: Experiment, store: DividedStore, first_model: Weights, path: Path, elapsed: float
    ) -> Progress:
        """Start a server on a run folder."""

    @abstractmethod
    def play_round(self) -> Progress: ...

    @abstractmethod
    def finish(self, test: bool) -> Finished: ...

    @abstractmethod
    def close(self) -> None: ...


class LocalPool(Pool):
    """One worker answers each call in this process, when its result is asked for."""

    def __init__(self, worker: "Worker") -> None:
        super().__init__()
        self.worker = worker

    def result(self, call: Call) -> Any:
        if call.request is not None:
            from fedray.client.job import Caller

            call.complete(self.worker.handle(call.request, call.downloads, Caller()))
        return call.result


class LocalBackend(Backend):
    """The same server and worker run in this process, without Ray."""

    def __init__(self, runtime: Runtime) -> None:
        import torch

        if runtime.gpus_per_actor and not torch.cuda.is_available():
            raise InputError("runtime.gpus_per_actor: PyTorch sees no GPU here. Set it to 0 or auto.")
        self.device = "cuda" if runtime.gpus_per_actor != 0 and torch.cuda.is_available() else "cpu"
        self.worker: Worker | None = None
        self.server: Server | None = None

    @property
    def description(self) -> str:
        return f"this process, on the {'GPU' if self.device == 'cuda' else 'CPU'}"

    def inspect(self, setup: Setup, store: DividedStore, request: Inspect) -> Inspection:
        pool = LocalPool(self._worker_for(setup, store))
        return pool.result(pool.submit(request))

    def open(
        self, experiment: Experiment, store: DividedStore, first_model: Weights, path: Path, elapsed: float
    ) -> Progress:
        pool = LocalPool(self._worker_for(experiment, store))
        with serving():
            self.server = Server(experiment, first_model, pool, path, elapsed)
            return self.server.progress()

    def play_round(self) -> Progress:
        assert self.server
        with serving():
            return self.server.play_round()

    def finish(self, test: bool) -> Finished:
        assert self.server
        with serving():
            return self.server.finish(test)

    def close(self) -> None:
        self.worker = None
        self.server = None

    def _worker_for(self, setup: Setup, store: DividedStore) -> "Worker":
        from fedray.client.worker import Worker

        self.worker = Worker(self.device, setup, store, last=self.worker)
        return self.worker
