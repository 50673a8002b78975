"""Sizing the pool to what Ray has, and driving its actors from the driver."""

import math
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedray.base import references
from fedray.base.errors import InputError, RunError
from fedray.base.terminal import console, warn
from fedray.data.dataset import Dataset
from fedray.federation.experiment import Experiment
from fedray.federation.messages import Blueprint
from fedray.runtime.actors import ClientActor, Context, ServerActor
from fedray.runtime.ray_pool import MAX_DEATHS, fetch
from fedray.settings.sections import Runtime

_FREE_WAIT_SECONDS = 5
_GROWTH_SECONDS = 2


@dataclass(frozen=True)
class Needs:
    """What one client actor reserves."""

    cpus: int
    gpus: float

    @classmethod
    def of(cls, runtime: Runtime, gpus: float) -> "Needs":
        if runtime.gpus_per_actor is not None or not gpus:
            return cls(runtime.threads, runtime.gpus_per_actor or 0)
        return cls(runtime.threads, math.floor(1000 / math.ceil((runtime.actors or 1) / gpus)) / 1000)

    def fitting(self, resources: dict[str, float]) -> int:
        on_gpus = resources.get("GPU", 0) * math.floor(1 / self.gpus) if self.gpus else math.inf
        return int(min(resources.get("CPU", 0) // self.cpus, on_gpus + 1e-6))

    def __str__(self) -> str:
        return f"{self.cpus} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")


class Cluster:
    """Decides how many client actors there are, and holds the data that they all share."""

    def __init__(self, runtime: Runtime, private: bool, most_useful: int) -> None:
        self.runtime, self.private, self.most_useful = runtime, private, most_useful
        self.lock, self.datasets = threading.Lock(), list[tuple[Dataset, Any]]()
        total = ray.cluster_resources()
        ceiling = {} if private else ray._private.state.state.get_max_resources_from_cluster_config() or {}
        most = {name: max(total.get(name, 0), ceiling.get(name, 0)) for name in ("CPU", "GPU")}
        self.needs = needs = Needs.of(runtime, most["GPU"])
        self.capacity = needs.fitting(total)
        self.autoscaling = needs.fitting(most) > self.capacity
        wanted = runtime.actors or 1
        if needs.fitting(most) < wanted:
            raise InputError(
                f"runtime.actors and runtime.gpus_per_actor ask for {wanted} × {needs}, but Ray has at most "
                f"{most['CPU']:g} CPU and {most['GPU']:g} GPU. Lower them, or set them to auto."
            )
        free = self.capacity if private else self._free()
        if self.autoscaling and free < wanted:
            console(stderr=True).print(f"Waiting for the autoscaler to add nodes for {wanted - free} × {needs}.")
        elif not free:
            raise InputError(f"runtime.actors: other work holds the cluster, and no {needs} is free. See `ray status`.")
        self.size = runtime.actors or max(1, min(free, most_useful))
        self.next_look = time.monotonic() + _GROWTH_SECONDS

    def client_actors(self, count: int) -> list[Any]:
        options = {"num_cpus": self.needs.cpus, "num_gpus": self.needs.gpus, "scheduling_strategy": "SPREAD"}
        return [ClientActor.options(**options).remote() for _ in range(count)]  # type: ignore[attr-defined]

    def growth(self) -> int:
        """How many more actors the nodes that have joined make room for."""
        with self.lock:
            if self.private or self.runtime.actors or time.monotonic() < self.next_look:
                return 0
            self.next_look = time.monotonic() + _GROWTH_SECONDS
            capacity = self.needs.fitting(ray.cluster_resources())
            added = max(0, min(capacity - max(self.capacity, self.size), self.most_useful - self.size))
            self.capacity, self.size = max(capacity, self.capacity), self.size + added
            return added

    def context(self, experiment: Experiment, dataset: Dataset) -> Context:
        with self.lock:
            if not any(held is dataset for held, _ in self.datasets):
                shared = ray.put(dataset if self.private else dataset.portable())
                self.datasets = [*self.datasets[-1:], (dataset, shared)]
            shared = next(reference for held, reference in self.datasets if held is dataset)
            return Context(ray.put(references.pack(experiment)), shared)

    def _free(self) -> int:
        """Actors that have just been ended take a moment to give their resources back."""
        until = time.monotonic() + _FREE_WAIT_SECONDS
        while not (free := self.needs.fitting(ray.available_resources())) and time.monotonic() < until:
            time.sleep(0.2)
        return free


class RayBackend:
    def __init__(self, cluster: Cluster, size: int) -> None:
        self.cluster, self.actors = cluster, cluster.client_actors(size)
        self.opening: tuple[Any, ...] = ()
        self.round, self.closed = 0, False
        self._start_server()

    @property
    def description(self) -> str:
        where = "a private local Ray" if self.cluster.private else "the Ray cluster"
        return f"{len(self.actors)} client actors with {self.cluster.needs} each, on {where}"

    def inspect(self, experiment: Experiment, dataset: Dataset) -> Blueprint:
        self.opening, context = (), self.cluster.context(experiment, dataset)
        return self._ask("inspect", context, experiment.settings.runtime.hang_seconds)

    def open(self, experiment: Experiment, dataset: Dataset, blueprint: Blueprint, path: Path, elapsed: float) -> None:
        opening = (self.cluster.context(experiment, dataset), blueprint, path)
        self._ask("open", *opening, elapsed)
        self.opening = opening

    def call(self, method: str, *args: Any) -> Any:
        if added := self.cluster.client_actors(self.cluster.growth()):
            self.actors += added
            self.server.enlist.remote(added)
        return self._ask("call", method, *args)

    def close(self) -> None:
        self.closed = True
        for actor in (self.server, *self.actors):
            ray.kill(actor)

    def _start_server(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self.server = ServerActor.options(scheduling_strategy=here).remote(self.cluster.autoscaling)  # type: ignore[attr-defined]
        self.server.enlist.remote(self.actors)

    def _ask(self, method: str, *args: Any) -> Any:
        """If the server dies, a new one starts from the last checkpoint and catches up before it is asked again."""
        cause = ""
        for attempt in range(MAX_DEATHS):
            try:
                if attempt and self.opening:
                    fetch(self.server.open.remote(*self.opening, 0.0))
                    fetch(self.server.call.remote("catch_up", self.round))
                result = fetch(getattr(self.server, method).remote(*args))
                self.round = getattr(result, "record", {}).get("round", 0)
                return result
            except ray.exceptions.RayError as error:
                cause = " ".join(str(error).split())[:700]
                if self.closed:
                    raise KeyboardInterrupt from None
                warn("The server actor died. A new one continues from the last checkpoint.")
                ray.kill(self.server)
                self._start_server()
        raise RunError(f"The server actor keeps dying. {cause}")
