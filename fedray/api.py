"""The verbs, for Python and for the command line alike."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedray.errors import InputError
from fedray.settings import loading, trees
from fedray.settings.loading import Source
from fedray.settings.schema import Settings

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from fedray.driver import OnRound
    from fedray.planning import Plan
    from fedray.prediction import Predictor

Overrides = Mapping[str, Any] | None
ModelFactory = Callable[..., "nn.Module"]


class Run(Mapping[str, Any]):
    """A finished run. Index it as you would its `result.json`: `run["test_accuracy"]`."""

    def __init__(self, folder: str | os.PathLike[str], keep_alive: Any = None) -> None:
        from fedray.tracking.folder import RunFolder

        self.folder = Path(folder).absolute()
        self._files = RunFolder(self.folder)
        self.result: dict[str, Any] = self._files.read("result.json")
        self._keep_alive = keep_alive

    def __getitem__(self, key: str) -> Any:
        return self.result[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.result)

    def __len__(self) -> int:
        return len(self.result)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, rounds={self['rounds']}, val_accuracy={self['val_accuracy']:.4f})"

    @property
    def history(self) -> pd.DataFrame:
        """A row a round."""
        import pandas as pd

        return pd.DataFrame(self._files.history())

    @property
    def events(self) -> pd.DataFrame:
        """A row a client job."""
        import pandas as pd

        return pd.DataFrame(self._files.events())

    @property
    def details(self) -> dict[str, Any]:
        """Test results by class, client and site."""
        return self._files.read("details.json")

    @property
    def model(self) -> nn.Module:
        """The final model, on the CPU and in eval mode, with any LoRA merged."""
        return self._predictor.module

    def predict(self, images: Any) -> pd.DataFrame:
        """Class probabilities for an array, an image file, a folder, a CSV of paths or an `.npz`."""
        return self._predictor.table(images)

    @cached_property
    def _predictor(self) -> Predictor:
        from fedray.prediction import Predictor

        return Predictor(self._files)


def run(
    settings: Source = None,
    overrides: Overrides = None,
    *,
    model: ModelFactory | None = None,
    data: Any = None,
    on_round: OnRound | None = None,
    quiet: bool = False,
) -> Run:
    """Train one federated model.

    Args:
        settings: A YAML file, or a dictionary with nested or dotted keys. None runs the default job.
        overrides: Settings that win over those.
        model: A function of `channels` and `classes` that returns a new `nn.Module`.
        data: A PyTorch dataset or an (images, labels) pair, or a dictionary of them under `train`, `val` and `test`.
        on_round: Called with each round's line of history. Return True to end the run there.
        quiet: Print nothing but warnings.

    Raises:
        InputError: A setting or a file is wrong. Nothing has been written.
        RunError: The run failed.
    """
    objects = _objects(model, data)
    return _execute(loading.load(settings, overrides, objects), False, objects, on_round, quiet, (settings, overrides))


def resume(
    folder: str | os.PathLike[str],
    overrides: Overrides = None,
    *,
    model: ModelFactory | None = None,
    data: Any = None,
    on_round: OnRound | None = None,
    quiet: bool = False,
) -> Run:
    """Continue a stopped run, or extend a finished one with a larger `rounds`. Pass again any objects that it had."""
    objects = _objects(model, data)
    settings = _saved_settings(folder, overrides, objects)
    return _execute(settings, True, objects, on_round, quiet, overrides)


def plan(
    settings: Source = None, overrides: Overrides = None, *, model: ModelFactory | None = None, data: Any = None
) -> Plan:
    """Work out a run's partition, timeline and traffic without training. Print it with `.show()`."""
    objects = _objects(model, data)
    loaded = loading.load(settings, overrides, objects)
    from fedray.data import sources
    from fedray.errors import contained
    from fedray.experiment import Experiment
    from fedray.planning import Plan

    with contained():
        dataset = sources.load(loaded.data)
        return Plan.of(Experiment.prepare(loaded, dataset), dataset)


def predict(folder: str | os.PathLike[str], images: Any) -> pd.DataFrame:
    """Class probabilities from a run's final model: see `Run.predict`."""
    from fedray.tracking import places

    return Run(places.existing(folder)).predict(images)


def sync(folder: str | os.PathLike[str], overrides: Overrides = None) -> None:
    """Log to MLflow whatever it lacks of a run."""
    from fedray import driver
    from fedray.errors import RunError
    from fedray.session import shared_session
    from fedray.tracking.folder import claimed

    settings = driver.placed(_saved_settings(folder, overrides, {}))
    path = Path(str(settings.output))
    with shared_session() as session, claimed(path):
        status = "FINISHED" if (path / "result.json").exists() else "KILLED"
        session.mirror.post(driver.mlflow_entry(settings, driver.Role(), status))
        if not session.mirror.flush():
            raise RunError("MLflow could not be caught up.")


@contextlib.contextmanager
def warm() -> Iterator[None]:
    """Keep Ray, the actors and loaded data from one run to the next inside this block."""
    from fedray.session import shared_session

    with shared_session():
        yield


def _objects(model: ModelFactory | None, data: Any) -> dict[str, Any]:
    def given_data() -> Any:
        return data

    named = {"model.name": model, "data.name": None if data is None else given_data}
    return {key: value for key, value in named.items() if value is not None}


def _saved_settings(folder: str | os.PathLike[str], overrides: Overrides, objects: dict[str, Any]) -> Settings:
    from fedray.tracking import places

    path = places.existing(folder)
    if not (path / "config.yaml").is_file():
        raise InputError(
            f"{path} is not a run folder: it has no config.yaml. Run a study or a comparison again instead."
        )
    if "output" in trees.flatten(overrides or {}):
        raise InputError("output: a run continues in its own folder. To keep the old one, copy it and resume the copy.")
    return loading.load(path / "config.yaml", overrides, {**objects, "output": path})


def _execute(
    settings: Settings, resuming: bool, objects: Any, on_round: OnRound | None, quiet: bool, given: Any
) -> Run:
    from fedray import driver
    from fedray.session import shared_session
    from fedray.tracking.progress import Display, Printed

    settings, display = driver.placed(settings), Display() if quiet else Printed()
    with shared_session() as session:
        folder = driver.execute(settings, session, display, resuming=resuming, on_round=on_round)
        session.mirror.flush()
    display.finish(settings, folder)
    return Run(folder.path, keep_alive=(objects.get("model.name"), given))
