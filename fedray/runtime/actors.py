"""There are two kinds of Ray actor. Both only wrap code that also runs without Ray."""

import gc
import pickle
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from fedray.base.errors import contained
from fedray.base.process import keep_freed_memory, loading_for_good
from fedray.base.vectors import Weights
from fedray.data.store import DividedStore
from fedray.federation.messages import Inspect, Inspection, Request
from fedray.runtime import arena
from fedray.runtime.backend import serving
from fedray.runtime.ray_pool import RayPool
from fedray.server.loop import Finished, Progress, Server

if TYPE_CHECKING:
    from fedray.client.worker import Worker


@dataclass(frozen=True)
class Context:
    """This goes with every call, so that an actor which has just started can fetch what it lacks.

    The first three fields are references into Ray's object store. The server opens only the first.
    """

    setup: Any
    """The setup, or the experiment, is packed with the user's code."""
    dataset: Any
    division: Any
    server: str = ""
    """This tells a server from one that died in the same run, whose cancellations and memory are then dropped."""


@ray.remote(max_restarts=-1, concurrency_groups={"control": 1})
class ClientActor:
    """An actor hosts any number of clients, a stack at a time."""

    def __init__(self) -> None:
        keep_freed_memory()
        with loading_for_good():
            import torch

            from fedray.client import worker

            self.device = "cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu"
            worker.start_early(self.device)
        self.worker: Worker | None = None
        self.context: Context | None = None
        self.dataset: tuple[Any, Any] = (None, None)
        """This is the last dataset's reference, and the dataset."""
        self.cancelled = -1

    def reaches(self, block: arena.Block | None) -> bool:
        return block is not None and block.reachable()

    def call(self, context: Context, number: int, places: list[arena.Place], request: Request, *downloads: Any) -> Any:
        from fedray.client.job import Caller

        if context != self.context:
            self._turn_to(context)
        assert self.worker
        slots = arena.ReplySlots(places)
        result = self.worker.handle(request, downloads, Caller(lambda: self.cancelled != number, slots.empty))
        return slots.reply(result) if places else result

    def _turn_to(self, context: Context) -> None:
        from fedray.client.worker import Worker

        arena.mapped.cache_clear()
        self.context = None
        if context.dataset != self.dataset[0]:
            self.dataset = (context.dataset, ray.get(context.dataset))
        store = DividedStore(self.dataset[1], ray.get(context.division))
        with contained():
            self.worker = Worker(self.device, pickle.loads(ray.get(context.setup)), store, last=self.worker)
        self.context = context
        self.cancelled = -1

    @ray.method(concurrency_group="control")
    def cancel(self, number: int) -> None:
        self.cancelled = number

    @ray.method(concurrency_group="control")
    def progress(self) -> int:
        return self.worker.progress if self.worker else -1


@ray.remote(num_cpus=0)
class ServerActor:
    """This runs on the driver's node, where the run folder is."""

    def __init__(self, patient: bool) -> None:
        keep_freed_memory()
        gc.freeze()  # The collector need not walk what was imported.
        self.pool = RayPool(patient)
        self.token = secrets.token_hex(8)
        self.server: Server | None = None

    def enlist(self, actors: list[Any]) -> None:
        self.pool.enlist(actors)

    def inspect(self, context: Context, request: Inspect, hang_seconds: float) -> Inspection:
        self.pool.begin(context, hang_seconds)
        return self.pool.result(self.pool.submit(request))

    def open(self, context: Context, first_model: Weights, path: Path, elapsed: float, heard_of: int = 0) -> Progress:
        """A server that replaces a dead one plays again up to the last round that the driver has heard of."""
        with serving():
            experiment = pickle.loads(ray.get(context.setup))
            self.pool.begin(replace(context, server=self.token), experiment.settings.runtime.hang_seconds)
            self.server = Server(experiment, first_model, self.pool, path, elapsed)
            gc.collect()  # A cycle of references would keep the last run's arena.
            self.server.catch_up(heard_of)
            return self.server.progress()

    def play_round(self) -> Progress:
        assert self.server
        with serving():
            return self.server.play_round()

    def finish(self, test: bool) -> Finished:
        assert self.server
        with serving():
            return self.server.finish(test)
