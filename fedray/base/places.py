"""Where runs and the MLflow store go, and how a store is named without its credentials."""

import os
import re
import secrets
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fedray.base.errors import InputError

SQLITE = "sqlite:///"
_JOB_COPY = re.compile(r".*/runtime_resources/working_dir_files/[^/]+/?")
_STORE = re.compile(r"[\w+.-]+://|file:|arn:|databricks(-uc)?$")


def lasting(path: str | Path) -> Path:
    """Ray deletes a job's copy of its working directory, so what would land there goes under `~/fedray`."""
    path = Path(path).expanduser().absolute()
    inside_job_copy = _JOB_COPY.sub("", str(path))
    if inside_job_copy == str(path):
        return path
    return Path(os.environ.get("FEDRAY_HOME") or Path.home() / "fedray") / inside_job_copy


def existing(folder: str | os.PathLike[str]) -> Path:
    """Find a folder that the user names, which inside a Ray job may be one that `lasting` moved."""
    path = Path(folder).expanduser().absolute()
    return lasting(path) if lasting(path).exists() else path


def new_output() -> Path:
    return lasting(Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def moved_along(path: Path, old_place: Path, new_place: Path) -> Path:
    """Return where `path` lies now, if it moved together with something that went from one place to another."""
    return Path(os.path.normpath(new_place / os.path.relpath(path, old_place)))


def tracking_uri(given: str | None) -> str:
    """Return the store to log to. The environment supplies credentials that a saved `config.yaml` left out."""
    environment = os.environ.get("MLFLOW_TRACKING_URI", "")
    uri = environment if not given or redact(environment) == given else given
    if not uri or uri.startswith(SQLITE):
        return f"{SQLITE}{lasting(uri.removeprefix(SQLITE) or 'runs/mlflow.db')}"
    if uri.startswith("file:") and not urlsplit(uri).netloc:
        return file_of(uri).absolute().as_uri()
    if not _STORE.match(uri) and os.path.isdir(uri):  # noqa: PTH112 - it raises nothing, whatever the text.
        return Path(uri).absolute().as_uri()
    return uri


def check_store(uri: str) -> None:
    """Refuse what MLflow would take for a new folder of files, such as a server's address without its `http://`."""
    if not _STORE.match(uri):
        raise InputError(
            f"tracking.uri: {redact(uri)} is not a store. Use sqlite:///PATH/mlflow.db, or a server's URL."
        )


def file_of(file_uri: str) -> Path:
    return Path(unquote(urlsplit(file_uri).path))


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


def is_server(uri: str) -> bool:
    """Say whether a store is reached through a server, which has its own UI and its own place for artifacts."""
    return uri.startswith(("http:", "https:", "databricks", "arn:"))


def redact(uri: str) -> str:
    """Return a URI without its user, its password and its query."""
    if uri.startswith((SQLITE, "file:")):
        return uri
    return re.sub(r"^([\w+]+://)?.*@", r"\1", uri).partition("?")[0]


def scrub(message: str, uri: str) -> str:
    """Shorten a library's message, or withhold it if the URI has credentials, which it may quote in any form."""
    return " ".join(message.split())[:300] if redact(uri) == uri else "details are withheld to keep credentials out"
