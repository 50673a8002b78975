"""A session holds what outlives a run: Ray, the actors, loaded data and the MLflow process."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from fedray.base import references
from fedray.base.errors import InputError
from fedray.data.dataset import Dataset
from fedray.data.readers import sources
from fedray.data.settings import Data, Reading
from fedray.runtime.backend import Backend, LocalBackend
from fedray.settings.sections import Runtime
from fedray.tracking.mirror import Mirror

POOL_KEYS = {"actors", "gpus_per_actor", "address", "threads"}
_warm: ContextVar["Session | None"] = ContextVar("session", default=None)


class Session:
    """It starts each thing when it is first needed, and ends them all on exit."""

    def __init__(self) -> None:
        self.mirror = Mirror()
        self.datasets: dict[Any, Dataset] = {}
        self.lock = threading.Lock()
        self.ray = contextlib.ExitStack()
        self.actors = contextlib.ExitStack()
        self.connection: tuple[str | None, bool] | None = None
        self.pool: tuple[Any, list[Backend]] = (None, [])

    def dataset(self, data: Data, reading: Reading) -> Dataset:
        path = Path(data.name)
        version = path.stat().st_mtime_ns if path.is_absolute() and path.exists() else None
        key = (data, references.resolve(data.name) if references.is_reference(data.name) else version, reading)
        with self.lock:
            if key not in self.datasets:
                self.datasets = dict(list(self.datasets.items())[-3:]) | {key: sources.load(data, reading)}
            return self.datasets[key]

    def forget_image_files(self) -> None:
        """Only a fresh look can tell whether the files of a folder or a table have changed since the last call."""
        self.datasets = {
            key: d for key, d in self.datasets.items() if not isinstance(key[1], int) or key[0].name.endswith(".npz")
        }

    def backends(self, runtime: Runtime, most_actors: int, parallel: int = 1) -> list[Backend]:
        """Deal the pool among servers that each run one run at a time."""
        key = (runtime.model_dump(include=POOL_KEYS), parallel)
        if key != self.pool[0]:
            self.discard_backends()
            backends = [LocalBackend(runtime)] if runtime.actors == 0 else self._on_ray(runtime, most_actors, parallel)
            for backend in backends:
                self.actors.callback(backend.close)
            self.pool = (key, list(backends))
        return self.pool[1]

    def discard_backends(self) -> None:
        """After an interrupt the actors are still at work on what was asked of them."""
        self.pool = (None, [])
        self.actors.close()

    def _on_ray(self, runtime: Runtime, most_actors: int, parallel: int) -> list[Any]:
        from fedray.runtime import startup

        if self.connection is None:
            self.connection = (runtime.address, self.ray.enter_context(startup.connected(runtime)))
        address, private = self.connection
        if runtime.address != address:
            raise InputError("runtime.address: runs that share a pool must share its cluster. Set it once, for all.")
        from fedray.runtime.cluster import Cluster
        from fedray.runtime.ray_backend import RayBackend

        cluster = Cluster(runtime, private, most_actors)
        servers = min(parallel, cluster.size)
        return [RayBackend(cluster, len(range(first, cluster.size, servers))) for first in range(servers)]

    def close(self) -> None:
        with contextlib.ExitStack() as ending:
            for end in (self.datasets.clear, self.mirror.close, self.ray.close, self.discard_backends):
                ending.callback(end)


@contextlib.contextmanager
def shared_session() -> Iterator[Session]:
    """Give the session of the enclosing `fedray.warm()`, or else one that ends with this block."""
    session = _warm.get()
    with contextlib.ExitStack() as ending:
        if session is None:
            session = Session()
            ending.callback(session.close)
            ending.callback(_warm.reset, _warm.set(session))
        session.forget_image_files()
        try:
            yield session
        except KeyboardInterrupt:
            session.discard_backends()
            raise
