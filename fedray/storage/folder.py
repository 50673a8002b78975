"""The run folder is the record of a run."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from fedray.base import files
from fedray.base.errors import InputError
from fedray.data.class_counts import ClassCounts
from fedray.storage import migrations
from fedray.storage.state import Event, Record

if TYPE_CHECKING:
    from scipy.sparse import csr_array

FORMAT = 2
_LOGS = ("history.jsonl", "events.jsonl")
_RESULTS = (
    *_LOGS,
    "model.safetensors",
    "best.safetensors",
    "model.json",
    "result.json",
    "report.html",
    "partition.json",
    "splits.csv",
    "predictions.csv",
    "clients.csv",
    "personal",
)
_LOCK = ".lock"


def check_vacant(path: Path) -> None:
    if (path / "config.yaml").exists():
        raise InputError(f"output: {path} holds another run. Choose a new folder, or continue it with fedray resume.")
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"output: {nearest} is not a folder that can be written to. Choose another place.")
    # A run that was killed before it wrote its config.yaml has only its own first files here.
    results = () if (path / "checkpoint/run.json").exists() else _RESULTS
    if taken := [name for name in results if (path / name).exists()]:
        raise InputError(f"output: {path} already has a {taken[0]}, which would be overwritten. Choose a new folder.")


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Hold a folder against other processes. The system lets go of it if this one dies."""
    lock = FileLock(path / _LOCK, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{path} is in use by a run that is still live. Stop it, or wait for it.") from None
    except OSError as error:
        raise InputError(f"output: cannot write to {path}: {error.strerror}. Choose another place.") from None
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def failure(self) -> Path:
        """This file says why training failed, if another try would fail in the same way."""
        return self.path / "failure.txt"

    def why_it_failed(self) -> str | None:
        return self.failure.read_text(encoding="utf-8") if self.failure.exists() else None

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    def read(self, name: str) -> Any:
        """Read one of the folder's JSON files."""
        try:
            content = files.read_json(self.path / name)
        except (OSError, ValueError):
            problem = f"its {name} is missing or damaged" if self.config.exists() else "it has no config.yaml"
            raise InputError(f"{self.path} is not a whole run folder: {problem}.") from None
        if isinstance(content, dict) and content.get("format", FORMAT) > FORMAT:
            raise InputError(f"{self.path} was written by a newer fedray, in format {content['format']}. Upgrade.")
        return content

    def about(self) -> dict[str, Any]:
        """Read `model.json`, with what an earlier format left unsaid."""
        return migrations.model_description(self.read("model.json"))

    def class_counts(self) -> "csr_array":
        """Give each client's training images of each class, as clients × classes."""
        return ClassCounts.from_json(self.read("class_counts.json"), len(self.read("model.json")["classes"])).sparse()

    def client_names(self) -> list[str] | None:
        """Clients that are sites have their sites' names."""
        return self.read("checkpoint/run.json" if self.checkpoint.exists() else "model.json").get("client_names")

    def personal_file(self, client: int, name: str | None, best: bool) -> Path:
        """This file has the tensors in which a client's model differs from the global one."""
        site = "" if name is None else "-" + re.sub(r"[^\w.-]+", "_", name)[:50]
        return self.path / ("personal/best" if best else "personal") / f"{client}{site}.safetensors"

    def clear_personal_files(self) -> None:
        if (self.path / "personal").exists():
            shutil.rmtree(self.path / "personal")

    def history(self, after: int = 0) -> list[Record]:
        """Return a record for each round that came after round `after`."""
        return self._lines(_LOGS[0], after)

    def events(self) -> list[dict[str, Any]]:
        """Return a record for each client job."""
        return self._lines(_LOGS[1], 0)

    def append(self, records: list[Record], events: list[Event]) -> dict[str, int]:
        """Add lines to the two logs, and give their new sizes."""
        sizes = {}
        for name, lines in zip(_LOGS, (records, map(vars, events))):
            with (self.path / name).open("ab") as file:
                file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
                sizes[name] = file.tell()
        return sizes

    def rewind(self, sizes: dict[str, int]) -> None:
        for name in _LOGS:
            with (self.path / name).open("ab") as file:
                file.truncate(sizes.get(name, 0))

    def sync_logs(self) -> None:
        for name in _LOGS:
            files.sync(self.path / name)

    def write_details(self, details: dict[str, Any]) -> None:
        files.write_json(self.path / "details.json", details)

    def write_files(self, contents: dict[str, bytes]) -> None:
        for name, content in contents.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            files.write(self.path / name, content)

    def _lines(self, name: str, after: int) -> list[dict[str, Any]]:
        """Read a log from line `after` on. A last line with no end is still being written, and is left out."""
        path = self.path / name
        whole_lines = path.read_bytes().split(b"\n")[after:-1] if path.exists() else []
        records = []
        for number, line in enumerate(whole_lines, start=after + 1):
            try:
                record = json.loads(line.decode())
            except ValueError:
                record = None
            if not isinstance(record, dict) or "round" not in record:
                raise InputError(
                    f"{path} is damaged at line {number:,}. Put back a copy of it, "
                    "or delete it and `fedray resume` will play the run again."
                )
            records.append(record)
        return records
