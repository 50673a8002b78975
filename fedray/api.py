"""These verbs serve Python and the command line alike."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedray.base.errors import InputError
from fedray.runs.placing import placed, saved_settings
from fedray.runs.results import Run
from fedray.settings import loading, trees
from fedray.settings.loading import SettingsSource
from fedray.settings.schema import Settings

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from fedray.runs.driver import OnRound
    from fedray.runs.planning import Plan

Overrides = Mapping[str, Any] | None
ModelFactory = Callable[..., "nn.Module"]


def run(
    settings: SettingsSource = None,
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
            Or a DataFrame, which is read as a table is. Or `{"clients": ...}`, with a list or a dictionary that has
            one of those for each client, and perhaps `val` and `test` beside it.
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
    settings: SettingsSource = None, overrides: Overrides = None, *, model: ModelFactory | None = None, data: Any = None
) -> Plan:
    """Work out a run's partition, timeline and traffic without training. Print it with `.show()`."""
    objects = _objects(model, data)
    loaded = loading.load(settings, overrides, objects)
    from fedray.base.errors import contained
    from fedray.data.readers import sources
    from fedray.federation.experiment import prepare
    from fedray.runs.planning import Plan

    with contained():
        dataset = sources.load(loaded.data, loaded.reading)
        setup, _ = prepare(loaded, dataset)
        return Plan.of(setup, dataset)


def predict(
    folder: str | os.PathLike[str],
    images: Any,
    *,
    best: bool = False,
    client: str | int | None = None,
    output: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """Predict with a run's final model, or with its best: see `Run.predict`."""
    from fedray.base import places

    return Run(places.existing(folder)).predict(images, best=best, client=client, output=output)


def sync(folder: str | os.PathLike[str], overrides: Overrides = None) -> None:
    """Log to MLflow whatever it lacks of a run."""
    from fedray.base.errors import RunError
    from fedray.runs.session import shared_session
    from fedray.storage.folder import claimed
    from fedray.tracking import entries

    settings = placed(_saved_settings(folder, overrides, {}))
    path = Path(str(settings.output))
    with shared_session() as session, claimed(path):
        session.mirror.post(replace(entries.run_entry(settings), status=entries.end_status(path)))
        if not session.mirror.flush(patient=True):
            raise RunError("MLflow still lacks a part of this run, for the reasons above. The folder has everything.")


@contextlib.contextmanager
def warm() -> Iterator[None]:
    """Keep Ray, the actors and loaded data from one run to the next inside this block."""
    from fedray.runs.session import shared_session

    with shared_session():
        yield


def _objects(model: ModelFactory | None, data: Any) -> dict[str, Any]:
    def given_data() -> Any:
        return data

    named = {"model.name": model, "data.name": None if data is None else given_data}
    return {key: value for key, value in named.items() if value is not None}


def _saved_settings(folder: str | os.PathLike[str], overrides: Overrides, objects: dict[str, Any]) -> Settings:
    from fedray.base import places

    path = places.existing(folder)
    if not (path / "config.yaml").is_file():
        raise InputError(
            f"{path} is not a run folder: it has no config.yaml. Run a study or a comparison again instead."
        )
    if "output" in trees.flatten(overrides or {}):
        raise InputError("output: a run continues in its own folder. To keep the old one, copy it and resume the copy.")
    return loading.load(saved_settings(path), overrides, {**objects, "output": path})


def _execute(
    settings: Settings, resuming: bool, objects: Any, on_round: OnRound | None, quiet: bool, given: Any
) -> Run:
    from fedray.runs import driver
    from fedray.runs.progress import Display, Printed
    from fedray.runs.session import shared_session

    settings = placed(settings)
    display = Display() if quiet else Printed()
    with shared_session() as session:
        folder = driver.execute(settings, session, display, resuming=resuming, on_round=on_round)
        session.mirror.flush()
    display.finish(settings, folder)
    return Run(folder.path, keep_alive=(objects.get("model.name"), given))
