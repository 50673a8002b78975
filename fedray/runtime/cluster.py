"""The pool is sized to what Ray has."""

import math
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray

from fedray.base import references
from fedray.base.errors import InputError
from fedray.base.terminal import console
from fedray.data.dataset import Dataset
from fedray.data.store import DividedStore
from fedray.federation.experiment import Setup
from fedray.runtime.actors import ClientActor, Context
from fedray.settings.sections import Runtime

_FREE_WAIT_SECONDS = 5
_GROWTH_SECONDS = 2


@dataclass(frozen=True)
class Needs:
    """One client actor reserves these."""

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
    """A cluster decides how many client actors there are, and holds the data that they all share."""

    def __init__(self, runtime: Runtime, private: bool, most_useful: int) -> None:
        self.runtime = runtime
        self.private = private
        self.most_useful = most_useful
        self.lock = threading.Lock()
        self.datasets: list[tuple[Dataset, Any]] = []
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
        """Say how many more actors the nodes that have joined make room for."""
        with self.lock:
            if self.private or self.runtime.actors or time.monotonic() < self.next_look:
                return 0
            self.next_look = time.monotonic() + _GROWTH_SECONDS
            capacity = self.needs.fitting(ray.cluster_resources())
            added = max(0, min(capacity - max(self.capacity, self.size), self.most_useful - self.size))
            self.capacity = max(capacity, self.capacity)
            self.size += added
            return added

    def context(self, setup: Setup, store: DividedStore) -> Context:
        """Put a run into Ray's object store. A dataset that one of the last two runs used is there already."""
        dataset = store.dataset
        with self.lock:
            if not any(held is dataset for held, _ in self.datasets):
                reference = ray.put(dataset if self.private else dataset.portable())
                self.datasets = [*self.datasets[-1:], (dataset, reference)]
            reference = next(reference for held, reference in self.datasets if held is dataset)
            return Context(ray.put(references.pack(setup)), reference, ray.put(store.division))

    def _free(self) -> int:
        """Actors that have just been ended take a moment to give their resources back."""
        until = time.monotonic() + _FREE_WAIT_SECONDS
        while not (free := self.needs.fitting(ray.available_resources())) and time.monotonic() < until:
            time.sleep(0.2)
        return free
