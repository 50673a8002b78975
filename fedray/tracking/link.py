"""`mlflow.json`, which ties a folder to its MLflow run and notes what the run has been given."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from filelock import FileLock

from fedray.base import files

FILE = "mlflow.json"


@dataclass
class Link:
    uri: str = ""
    experiment: str = ""
    id: str = ""
    """The run's tag `fedray.id`. It is saved before the run is made, so that a kill in between makes no second run."""
    run_id: str | None = None
    status: str | None = None
    last_round: int | None = None
    """The last round that this folder has begun to log. A run that is further on has been continued from elsewhere."""
    last_timestamp: int = 0
    description: str | None = None
    """The description as fedray last wrote it. Any other is the user's own."""
    uploaded: dict[str, str] = field(default_factory=dict)
    """A digest of each upload's contents, by its name."""
    complete: bool = True
    """Whether the last end state was followed by all of its uploads."""

    @classmethod
    def read(cls, folder: Path) -> "Link":
        """Return a folder's link. Without one, or with a damaged one, the folder is linked to nothing."""
        try:
            saved = files.read_json(folder / FILE)
            if re.fullmatch("[0-9a-f]+", saved["id"]):  # It becomes part of a query.
                return cls(**{item.name: saved[item.name] for item in fields(cls) if item.name in saved})
        except (OSError, ValueError, TypeError, KeyError):
            pass
        return cls()

    def write(self, folder: Path) -> None:
        if self != Link.read(folder):
            files.write_json(folder / FILE, asdict(self))


def locked(folder: Path) -> FileLock:
    """Hold a folder's link. The writer of a killed command may still be at work when the next one starts."""
    return FileLock(folder / ".mlflow.lock")


@contextlib.contextmanager
def editing(folder: Path) -> Iterator[Link]:
    with locked(folder):
        link = Link.read(folder)
        yield link
        link.write(folder)
