"""The two kinds of Ray actor. Both only wrap code that also runs without Ray."""

import gc
import pickle
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray

from fedray.base.errors import contained
from fedray.base.process import keep_freed_memory, loading_for_good
from fedray.federation.messages import Blueprint
from fedray.runtime import arena
from fedray.runtime.ray_pool import RayPool
from fedray.server.loop import Server


@dataclass(frozen=True)
class Context:
    """Goes with every call, so that an actor which has just started can fetch what it lacks."""

    experiment: Any
    """References into Ray's object store, which the driver owns. The experiment is packed."""
    dataset: Any
    server: str = ""
    """Tells a server from one that died in the same run, whose cancellations and memory are then dropped."""


@ray.remote(max_restarts=-1, concurrency_groups={"control": 1})
class ClientActor:
    """Hosts any number of clients, a stack at a time."""

    def __init__(self) -> None:
        keep_freed_memory()
        with loading_for_good():
            import torch

            from fedray.client.worker import Host

            self.host = Host("cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu")
            self.host.warm_up()
        self.context = Context(None, None)
        self.cancelled = -1

    def reaches(self, block: arena.Block | None) -> bool:
        return block is not None and block.reachable()

    def call(self, context: Context, number: int, method: str, places: list[arena.Place], *args: Any) -> Any:
        if context != self.context:
            arena.mapped.cache_clear()
            dataset = self.host.dataset if context.dataset == self.context.dataset else ray.get(context.dataset)
            self.context = Context(None, None)
            with contained():
                self.host.load(pickle.loads(ray.get(context.experiment)), dataset)  # type: ignore[arg-type]
            self.context, self.cancelled = context, -1
        rooms = arena.Rooms(places)
        self.host.wanted, self.host.empty = lambda: self.cancelled != number, rooms.empty
        result = self.host.call(method, *args)
        return rooms.reply(result) if places else result

    @ray.method(concurrency_group="control")
    def cancel(self, number: int) -> None:
        self.cancelled = number

    @ray.method(concurrency_group="control")
    def progress(self) -> int:
        return self.host.progress


@ray.remote(num_cpus=0)
class ServerActor:
    """Runs on the driver's node, where the run folder is."""

    def __init__(self, patient: bool) -> None:
        keep_freed_memory()
        gc.freeze()  # The collector need not walk what was imported.
        self.pool, self.token = RayPool(patient), secrets.token_hex(8)

    def enlist(self, actors: list[Any]) -> None:
        self.pool.enlist(actors)

    def inspect(self, context: Context, hang_seconds: float) -> Blueprint:
        self.pool.begin(context, hang_seconds)
        return self.pool.result(self.pool.submit("inspect"))

    def open(self, context: Context, blueprint: Blueprint, path: Path, elapsed: float) -> None:
        with contained():
            experiment = pickle.loads(ray.get(context.experiment))
            self.pool.begin(replace(context, server=self.token), experiment.settings.runtime.hang_seconds)
            self.server = Server(experiment, ray.get(context.dataset), self.pool, blueprint, path, elapsed)
        gc.collect()  # A cycle of references would keep the last run's arena.

    def call(self, method: str, *args: Any) -> Any:
        return self.server.call(method, *args)
