"""The driver's end of a server actor and its client actors replaces the server if it dies."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedray.base.errors import RunError
from fedray.base.terminal import warn
from fedray.base.vectors import Weights
from fedray.data.store import DividedStore
from fedray.federation.experiment import Experiment, Setup
from fedray.federation.messages import Inspect, Inspection
from fedray.runtime.actors import Context, ServerActor
from fedray.runtime.backend import Backend
from fedray.runtime.cluster import Cluster
from fedray.runtime.ray_pool import MAX_DEATHS, cause_of, fetch
from fedray.server.loop import Finished, Progress


class RayBackend(Backend):
    def __init__(self, cluster: Cluster, size: int) -> None:
        self.cluster = cluster
        self.actors = cluster.client_actors(size)
        self.opened: tuple[Context, Weights, Path] | None = None
        """A new server opens the run with these."""
        self.round = 0
        self.closed = False
        self.server = self._new_server()

    @property
    def description(self) -> str:
        where = "a private local Ray" if self.cluster.private else "the Ray cluster"
        return f"{len(self.actors)} client actors with {self.cluster.needs} each, on {where}"

    def inspect(self, setup: Setup, store: DividedStore, request: Inspect) -> Inspection:
        self.opened = None
        context = self.cluster.context(setup, store)
        return self._ask(lambda server: server.inspect.remote(context, request, setup.settings.runtime.hang_seconds))

    def open(
        self, experiment: Experiment, store: DividedStore, first_model: Weights, path: Path, elapsed: float
    ) -> Progress:
        self.opened = None
        opening = (self.cluster.context(experiment, store), first_model, path)
        progress = self._ask(lambda server: server.open.remote(*opening, elapsed))
        self.opened = opening
        self.round = progress.record.get("round", 0)
        return progress

    def play_round(self) -> Progress:
        if added := self.cluster.client_actors(self.cluster.growth()):
            self.actors += added
            self.server.enlist.remote(added)
        progress = self._ask(lambda server: server.play_round.remote())
        self.round = progress.record["round"]
        return progress

    def finish(self, test: bool) -> Finished:
        return self._ask(lambda server: server.finish.remote(test))

    def close(self) -> None:
        self.closed = True
        for actor in (self.server, *self.actors):
            ray.kill(actor)

    def _new_server(self) -> Any:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        server = ServerActor.options(scheduling_strategy=here).remote(self.cluster.autoscaling)  # type: ignore[attr-defined]
        server.enlist.remote(self.actors)
        return server

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        """If the server dies, a new one starts from the last checkpoint and catches up before it is asked again."""
        cause = ""
        for attempt in range(MAX_DEATHS):
            try:
                if attempt and self.opened:
                    fetch(self.server.open.remote(*self.opened, 0.0, self.round))
                return fetch(question(self.server))
            except ray.exceptions.RayError as error:
                cause = cause_of(error)
                if self.closed:
                    raise KeyboardInterrupt from None
                warn("The server actor died. A new one continues from the last checkpoint.")
                ray.kill(self.server)
                self.server = self._new_server()
        raise RunError(f"The server actor keeps dying. {cause}")
