"""An MLflow store: opening it, finding the experiment, and telling users why it refused something."""

import contextlib
import itertools
import re
import sqlite3
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

from fedray.base import files, places
from fedray.base.errors import system_error

_ARTIFACTS = "mlflow-artifacts"
_ANSWER_SECONDS = 15
_KIND_TAG = "mlflow.experimentKind"
# These are the tables and columns in which MLflow keeps absolute places of artifacts.
_PLACES = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


class Store:
    """A store that is open. A SQLite file is made if it is missing, and mended if its folder has moved."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.file = places.sqlite_file(uri)
        with self._exclusive():
            if self.file and not self.file.exists():
                _create_database(self.file)
            self.client = MlflowClient(uri)
            if self.file:
                _follow_move(self.file)

    def check_reachable(self) -> None:
        """Raise if a server gives no answer. Other requests may wait far longer, since uploads need to."""
        if self.uri.startswith("http"):
            http_request(get_default_host_creds(self.uri), "/health", "GET", max_retries=1, timeout=_ANSWER_SECONDS)

    def find_experiment(self, name: str) -> tuple[str, Experiment | None]:
        """Return the name that stands for `name`, and its experiment if there is one yet.

        A deleted experiment keeps its name and must stay deleted, so `NAME (2)` follows it, and then `NAME (3)`.
        """
        for number in itertools.count(1):
            candidate = name if number == 1 else f"{name} ({number})"
            found = self.client.get_experiment_by_name(candidate)
            if found is None or found.lifecycle_stage != "deleted":
                break
        return candidate, found

    def experiment(self, name: str) -> Experiment:
        """Return the experiment that stands for `name`, which is made if need be."""
        with self._exclusive():
            name, found = self.find_experiment(name)
            if found:
                return found
            created = self.client.create_experiment(name, self.artifact_root(), {_KIND_TAG: "custom_model_development"})
            return self.client.get_experiment(created)

    def artifact_root(self) -> str | None:
        """Return where a database keeps its artifacts. Left alone, they would go to `./mlruns`, wherever it is."""
        if places.is_server(self.uri) or self.uri.startswith("file:"):
            return None
        folder = self.file.parent if self.file else places.lasting("runs")
        return (folder / _ARTIFACTS).as_uri()

    def _exclusive(self) -> contextlib.AbstractContextManager[object]:
        return FileLock(f"{self.file}.lock") if self.file else contextlib.nullcontext()


def cause_of(error: Exception, uri: str) -> str:
    """Describe a failure in a line that has none of the URI's credentials."""
    if status := re.search(r"\b(\d{3}) (?:Client|Server) Error|error code (\d{3})|too many (\d{3})", str(error)):
        return f"the server answered {status[status.lastindex or 0]}"
    if isinstance(error, MlflowException) and error.error_code != "INTERNAL_ERROR" and places.redact(uri) != uri:
        return f"the server answered {error.error_code}"
    cause = system_error(error) or error
    return places.scrub(str(cause) or type(cause).__name__, uri)


def _create_database(file: Path) -> None:
    """Making the tables takes seconds, and a kill half-way would leave a store that never opens."""
    with files.replacing(file) as partial:
        MlflowClient(f"{places.SQLITE}{partial}").search_experiments()


def _follow_move(file: Path) -> None:
    """Point a store at the artifacts beside it, after the folder that holds both was moved or copied."""
    here = (file.parent / _ARTIFACTS).as_uri()
    with contextlib.closing(sqlite3.connect(file, timeout=30)) as database, database:
        roots = database.execute(
            "SELECT DISTINCT artifact_location FROM experiments JOIN experiment_tags USING (experiment_id) "
            "WHERE key = ? AND artifact_location GLOB ? AND artifact_location != ?",
            (_KIND_TAG, f"file:*/{_ARTIFACTS}", here),
        ).fetchall()
        for (root,), (table, column) in itertools.product(roots, _PLACES.items()):
            query = f"SELECT rowid, {column} FROM {table} WHERE instr({column} || '/', ?) = 1"
            for row, old in database.execute(query, (f"{root}/",)).fetchall():
                new = here + old.removeprefix(root)
                # A database that moved alone keeps the artifacts that it left behind.
                if places.file_of(new).exists() or not places.file_of(old).exists():
                    database.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (new, row))
