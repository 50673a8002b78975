"""Where runs and the MLflow store go, and how a store is named without its credentials."""

import os
import re
import secrets
import time
from pathlib import Path

from fedray.base.errors import InputError

SQLITE = "sqlite:///"
_JOB_COPY = re.compile(r".*/runtime_resources/working_dir_files/[^/]+/?")


def lasting(path: str | Path) -> Path:
    """Ray deletes a job's copy of its working directory, so what would land there goes under `~/fedray`."""
    path = Path(path).expanduser().absolute()
    inside = _JOB_COPY.sub("", str(path))
    return Path(os.environ.get("FEDRAY_HOME") or Path.home() / "fedray") / inside if inside != str(path) else path


def existing(folder: str | os.PathLike[str]) -> Path:
    """A folder that the user names, which inside a Ray job may be one that `lasting` moved."""
    path = Path(folder).expanduser().absolute()
    return lasting(path) if lasting(path).exists() else path


def new_output() -> Path:
    return lasting(Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def tracking_uri(given: str | None) -> str:
    """The store to log to. The environment supplies credentials that a saved `config.yaml` left out."""
    environment = os.environ.get("MLFLOW_TRACKING_URI", "")
    uri = environment if not given or redact(environment) == given else given
    if not uri or uri.startswith(SQLITE):
        return f"{SQLITE}{lasting(uri.removeprefix(SQLITE) or 'runs/mlflow.db')}"
    if not re.match(r"(?!file:)[\w+]+://|databricks$", uri):
        raise InputError(
            f"tracking.uri: {redact(uri)} is not a store. Use sqlite:///PATH/mlflow.db, or a server's URL."
        )
    return uri


def redact(uri: str) -> str:
    return uri if uri.startswith(SQLITE) else re.sub(r"^([\w+]+://)?.*@", r"\1", uri).partition("?")[0]


def scrub(message: str, uri: str) -> str:
    """A library's message, unless the URI has credentials that the message may quote in any form."""
    return " ".join(message.split())[:300] if redact(uri) == uri else "details are withheld to keep credentials out"
