"""Bringing one MLflow run up to date with its folder: its params, metrics, description and state.

Every step can be repeated, and logs nothing twice. Files and models are in `uploads.py`.
"""

import secrets
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from fedray.base import files, places
from fedray.storage.folder import RunFolder
from fedray.tracking import description
from fedray.tracking.link import Link, locked
from fedray.tracking.mirror import Entry
from fedray.tracking.names import safely_named
from fedray.tracking.store import Store

_DESCRIPTION = "mlflow.note.content"
_MAX_VALUE_LENGTH = 6000
_MOST_CLIENTS_LOGGED = 50


class RunGone(Exception):
    """The user has deleted the run, or its folder has been linked to another, so nothing more is logged."""


def open_run(store: Store, entry: Entry, experiment_id: str) -> Run:
    """Return the folder's own run, which is made if it has none."""
    folder = Path(entry.folder)
    with locked(folder):
        link = Link.read(folder)
        run = _own_run(store, entry, experiment_id, link)
        if run is None:
            link = Link(places.redact(entry.uri), experiment_id, f"{secrets.randbits(96):x}")
            link.write(folder)
            run = _create_run(store, entry, link)
        link.uri = places.redact(entry.uri)
        link.run_id = run.info.run_id
        link.complete = False
        link.write(folder)
    return run


def update(store: Store, entry: Entry, run_id: str) -> None:
    """Log what the run lacks."""
    folder = Path(entry.folder)
    with locked(folder):
        run = store.client.get_run(run_id)
        link = Link.read(folder)
        if run.info.lifecycle_stage == "deleted" or link.run_id != run_id:
            raise RunGone
        _RunCopy(store, entry, run, link).update()


def _own_run(store: Store, entry: Entry, experiment_id: str, link: Link) -> Run | None:
    """Return the run that the folder is linked to, unless it is deleted or belongs to another copy of the folder."""
    if not link.id:
        return None
    found = store.client.search_runs([experiment_id], f"tags.`fedray.id` = '{link.id}'", ViewType.ALL, 1)
    if not found:
        return None
    run = found[0]
    if run.info.lifecycle_stage == "deleted":
        if entry.parent and entry.status != "RUNNING":
            raise RunGone  # A study that is run again goes over its ended trials, and must not bring one back.
        return None
    continued_elsewhere = link.last_round is not None and run.data.metrics.get("round", 0) > link.last_round
    return None if continued_elsewhere or _is_copy(store, Path(entry.folder), run, link) else run


def _is_copy(store: Store, folder: Path, run: Run, link: Link) -> bool:
    """Tell a copy of the run's folder from the folder itself, which may have been moved."""
    home = Path(run.data.tags["fedray.folder"])
    if home == folder:
        return False
    if not store.file and run.data.tags.get("fedray.host") not in (None, socket.gethostname()):
        return True  # The original is on another machine, where it cannot be looked for.
    homes = [home]
    if store.file and (earlier_store := places.sqlite_file(link.uri)):
        homes.insert(0, places.moved_along(home, earlier_store, store.file))
    original = next((path for path in homes if Link.read(path).id == link.id), folder)
    return not original.samefile(folder)


def _create_run(store: Store, entry: Entry, link: Link) -> Run:
    tags = {"fedray.id": link.id, "fedray.folder": entry.folder, "mlflow.source.name": "fedray"}
    if entry.parent:
        parent_id = Link.read(Path(entry.parent)).run_id
        if parent_id is None:
            raise LookupError(f"the run of {entry.parent} is not in the store yet")
        tags["mlflow.parentRunId"] = parent_id
    started = entry.started
    folder = RunFolder(Path(entry.folder))
    if history := folder.history():
        started = _last_round_time(folder) - history[-1]["wall_seconds"]
    return store.client.create_run(link.experiment, _milliseconds(started), tags=tags, run_name=entry.name)


class _RunCopy:
    """One pass over a folder, whose link is held."""

    def __init__(self, store: Store, entry: Entry, run: Run, link: Link) -> None:
        self.client = store.client
        self.entry = entry
        self.run = run
        self.run_id = run.info.run_id
        self.link = link
        self.folder = RunFolder(Path(entry.folder))
        # The result is read before the history, so that no round of a run that has just ended can be missed.
        self.result = self.folder.read("result.json") if self.folder.result.exists() else None

    def update(self) -> None:
        try:
            self._log_params_and_tags()
            self._log_rounds()
            self._log_result()
            self._log_headlines()
        finally:  # Whatever the store has refused, the run does not stay RUNNING.
            self._set_state()
        self.link.status = self.entry.status
        self.link.write(self.folder.path)

    def _log_params_and_tags(self) -> None:
        logged = self.run.data
        params = {key: str(value)[:_MAX_VALUE_LENGTH] for key, value in self.entry.params.items()}
        # A param cannot change, so a resumed run's new values become tags.
        tags = {f"resumed.{key}": value for key, value in params.items() if logged.params.get(key, value) != value}
        tags["fedray.folder"] = self.entry.folder
        tags["fedray.host"] = socket.gethostname()
        tags["fedray.state"] = self.entry.status.lower()
        text = description.describe(self.entry, self.result)
        if logged.tags.get(_DESCRIPTION) in (None, self.link.description):
            tags[_DESCRIPTION] = text
        new_params = [Param(key, value) for key, value in params.items() if key not in logged.params]
        new_tags = [RunTag(key, value) for key, value in tags.items() if logged.tags.get(key) != value]
        if new_params or new_tags:
            self.client.log_batch(self.run_id, params=new_params, tags=new_tags)
        self.link.description = text
        self.link.write(self.folder.path)

    def _log_rounds(self) -> None:
        history = self.folder.history(after=int(self.run.data.metrics.get("round", 0)))
        if not history:
            return
        self.link.last_round = history[-1]["round"]
        self.link.write(self.folder.path)
        metrics = []
        for record in history:
            # `round` goes last, since it tells the next pass that the whole round is stored.
            values = {key: record[key] for key in sorted(record, key=lambda key: key == "round")}
            metrics += _metrics(values, self._timestamp(record), record["round"])
        self.client.log_batch(self.run_id, metrics=metrics)

    def _log_result(self) -> None:
        if self.result is None:
            return
        if self.result.get("mlflow_run_id") != self.run_id:
            files.write_json(self.folder.result, {**self.result, "mlflow_run_id": self.run_id})
        rounds = self.result["rounds"]
        if self.run.data.metrics.get("rounds") != rounds:
            last_round = {key for record in self.folder.history(after=rounds - 1) for key in record}
            values = {
                key: value for key, value in self.result.items() if key not in last_round
            } | self._scores_by_client()
            self.client.log_batch(self.run_id, metrics=_metrics(values, self._timestamp(self.result), rounds))

    def _scores_by_client(self) -> dict[str, Any]:
        """Name each client's own test score on the main metric, as in `client.Oslo.test_accuracy`."""
        has_details = (self.folder.path / "details.json").exists()
        clients = self.folder.read("details.json").get("clients", []) if has_details else []
        if not clients or len(clients) > _MOST_CLIENTS_LOGGED or "privacy" in self.folder.about():
            return {}
        key = f"test_{next(iter(self.folder.about()['metrics']))}"
        names = self.folder.client_names() or range(len(clients))
        return {f"client.{name}.{key}": scores.get(key) for name, scores in zip(names, clients)}

    def _log_headlines(self) -> None:
        """Give a study or a comparison its main figures, which change when it is continued."""
        path = self.folder.path / "headlines.json"
        if self.entry.status != "FINISHED" or not path.exists():
            return
        headlines = files.read_json(path)
        changed = {key: value for key, value in headlines.items() if self.run.data.metrics.get(key) != value}
        self.client.log_batch(self.run_id, metrics=_metrics(changed, _milliseconds(self.entry.posted), 0))

    def _timestamp(self, record: Mapping[str, Any]) -> int:
        """Return when a record was made. MLflow orders points by it, and a resume can set `wall_seconds` back."""
        timestamp = self.run.info.start_time + _milliseconds(record["wall_seconds"])
        if self.link.last_timestamp == 0 and "round" in self.run.data.metrics:
            earlier = self.client.get_metric_history(self.run_id, "round")
            self.link.last_timestamp = max(point.timestamp for point in earlier)
        self.link.last_timestamp = max(timestamp, self.link.last_timestamp + 1)
        return self.link.last_timestamp

    def _set_state(self) -> None:
        entry = self.entry
        if entry.status == "RUNNING":
            if self.run.info.status != "RUNNING":
                self.client.update_run(self.run_id, "RUNNING")
            return
        # MLflow has no state for a trial that was stopped on purpose, and draws KILLED as it draws a crash.
        if entry.status == "PRUNED" and self.run.info.run_name == entry.name:
            self.client.update_run(self.run_id, name=f"{entry.name} (pruned)")
        status = "FINISHED" if entry.status == "PRUNED" else entry.status
        ended = _last_round_time(self.folder) if self.folder.config.exists() else entry.posted
        end_time = max(_milliseconds(ended), self.link.last_timestamp, self.run.info.start_time)
        self.client.set_terminated(self.run_id, status, end_time)


def _metrics(values: Mapping[str, Any], timestamp: int, step: int) -> list[Metric]:
    named = safely_named(values.items())
    return [Metric(key, value, timestamp, step) for key, value in named.items() if type(value) in (int, float)]


def _last_round_time(folder: RunFolder) -> float:
    """Return when the folder was last trained in, which may be long before it is logged."""
    history = folder.path / "history.jsonl"
    return (history if history.exists() else folder.config).stat().st_mtime


def _milliseconds(seconds: float) -> int:
    return round(1000 * seconds)
