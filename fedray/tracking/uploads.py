"""What a run is given after its metrics and its state: its data set, its files and its model.

A server may refuse any one of these, or be slow to take it, so each stands alone.
"""

import contextlib
import functools
import hashlib
import json
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, LoggedModelStatus, Metric
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from fedray.storage.folder import RunFolder
from fedray.tracking import link, schemas
from fedray.tracking.mirror import Entry
from fedray.tracking.store import Store

_FILES_ON_CLIENTS = ("details.json", "clients.csv", "report.html")
"""These show who took part, and each client's counts and scores, so a private run does not send them."""
_RUN_FILES = ("config.yaml", "result.json")
"""`splits.csv` and `predictions.csv` have a line for each patient's row, so they are never sent."""
_CAMPAIGN_FILES = ("best.yaml", "trials.csv", "runs.csv", "summary.csv", "summary.md", "summary.tex", "sites.csv")
_MODEL_FILES = ("config.yaml", "model.json", "model.safetensors")
_SHOWS_DATA = re.compile(rb'<section class="data">.*?</section>', re.DOTALL)
_LEFT_OUT = b"<section><p>Patients' images are shown only by the report in the run folder.</p></section>"
_MODEL = "model"
_SCRATCH_PREFIX = f"fedray-upload-{secrets.token_hex(8)}-"


@dataclass(frozen=True)
class Upload:
    name: str
    """What a warning calls it."""
    sources: list[Path]
    """The files that it is made from. It is sent again only when they have changed."""
    send: Callable[[], None]


class RunUploads:
    def __init__(self, store: Store, entry: Entry, run_id: str) -> None:
        self.client = store.client
        self.entry = entry
        self.run_id = run_id
        self.folder = RunFolder(Path(entry.folder))

    def due(self) -> list[Upload]:
        """List what the folder has ready, with the small things first."""
        path = self.folder.path
        uploads = []
        if (path / "model.json").exists():
            uploads.append(Upload("the data set's description", [path / "model.json"], self._send_dataset))
        if self.entry.status != "RUNNING":
            is_private = (path / "model.json").exists() and "privacy" in self.folder.about()
            for name in (*_RUN_FILES, *(() if is_private else _FILES_ON_CLIENTS), *_CAMPAIGN_FILES):
                if (path / name).exists():
                    send = functools.partial(self._send_file, name)
                    uploads.append(Upload(name, [path / name], send))
        # Clients' own tensors are never sent, and a global model that lacks some would predict nonsense.
        if self.entry.log_model and self.folder.result.exists() and not self.folder.about().get("local_tensors"):
            sources = [path / name for name in _MODEL_FILES]
            uploads.append(Upload("the run's model", sources, self._send_model_as_artifact))
            uploads.append(Upload("the logged model", sources, self._send_logged_model))
        return uploads

    def send(self, upload: Upload) -> None:
        """Send an upload, unless the run already has it."""
        digest = "".join(map(_digest, upload.sources))
        if link.Link.read(self.folder.path).uploaded.get(upload.name) != digest:
            upload.send()
            with self._editing_link() as saved:
                saved.uploaded[upload.name] = digest

    def note_complete(self, complete: bool) -> None:
        with self._editing_link() as saved:
            saved.complete = complete

    @contextlib.contextmanager
    def _editing_link(self) -> Iterator[link.Link]:
        with link.editing(self.folder.path) as saved:
            # A folder that has been linked to another run since then must not take this run's uploads for its own.
            yield saved if saved.run_id == self.run_id else link.Link()

    def _artifacts(self) -> Any:
        """Look up where the run's artifacts go. The client would remember a place from before the store was moved."""
        return get_artifact_repository(f"runs:/{self.run_id}", tracking_uri=self.client.tracking_uri)

    def _send_file(self, name: str) -> None:
        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX) as scratch:
            content = (self.folder.path / name).read_bytes()
            Path(scratch, name).write_bytes(_SHOWS_DATA.sub(_LEFT_OUT, content) if name.endswith(".html") else content)
            self._artifacts().log_artifact(str(Path(scratch, name)))

    def _send_dataset(self) -> None:
        """Name the data, with a digest that is the same for runs on the same examples and splits. None is sent."""
        source = str(self.entry.params["data.name"])
        fingerprint = self.folder.read("checkpoint/run.json")["fingerprints"]["data"]
        if "privacy" in self.folder.about():  # Someone who knew all other rows could test for one with the digest.
            fingerprint = source
        dataset = Dataset(
            name=Path(source).name,
            digest=xxhash.xxh32_hexdigest(fingerprint.encode()),
            source_type="local",
            source=json.dumps({"uri": source}),
            profile=json.dumps(schemas.profile(self.folder.about())),
        )
        self.client.log_inputs(self.run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "train")])])

    def _send_model_as_artifact(self) -> None:
        """This is what `runs:/RUN_ID/model` finds, also on a server that is too old to have logged models."""
        with self._saved_model() as saved:
            self._artifacts().log_artifacts(str(saved), _MODEL)

    def _send_logged_model(self) -> None:
        """List the model in MLflow's Models tab, under its run's name and with its run's final scores."""
        client = self.client
        run = client.get_run(self.run_id)
        experiment_id = run.info.experiment_id
        earlier = client.search_logged_models([experiment_id], f"source_run_id = '{self.run_id}'")
        for unfinished in earlier:
            if unfinished.status != LoggedModelStatus.READY:
                client.delete_logged_model(unfinished.model_id)
        name = re.sub(r"""[/:.%"']""", "-", self.entry.name)
        if any(model.name == _MODEL for model in earlier):
            name = _MODEL  # `runs:/RUN_ID/model` prefers the newest logged model of that name to the run's artifact.

        model_id = client.create_logged_model(experiment_id, name, self.run_id, params=run.data.params).model_id
        try:
            with self._saved_model(model_id) as saved:
                client.log_model_artifacts(model_id, str(saved))
        except Exception:
            with contextlib.suppress(Exception):
                client.delete_logged_model(model_id)
            raise
        client.finalize_logged_model(model_id, LoggedModelStatus.READY)

        rounds = int(run.data.metrics["rounds"])
        client.log_outputs(self.run_id, [LoggedModelOutput(model_id, rounds)])
        # With its time and step as they were, a point is tied to the model without being added to the run again.
        scores = [
            Metric(key, point.value, point.timestamp, point.step, model_id=model_id)
            for key in run.data.metrics
            if key.startswith("test_")
            for point in client.get_metric_history(self.run_id, key)
            if point.step == rounds
        ]
        client.log_batch(self.run_id, metrics=scores)

    @contextlib.contextmanager
    def _saved_model(self, model_id: str | None = None) -> Iterator[Path]:
        """Yield a temporary folder that holds the final model in MLflow's format."""
        import mlflow.pyfunc

        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX) as scratch:
            data = Path(scratch, "run")
            data.mkdir()
            for name in _MODEL_FILES:
                shutil.copy(self.folder.path / name, data)
            mlflow.pyfunc.save_model(
                Path(scratch, _MODEL),
                loader_module="fedray.prediction",
                data_path=str(data),
                mlflow_model=mlflow.models.Model(run_id=self.run_id, model_id=model_id),
                signature=schemas.signature(self.folder.about(), str(self.entry.params["task.kind"])),
                metadata=schemas.profile(self.folder.about()),
                # fedray is not listed as a requirement: that name on the package index is someone else's.
                pip_requirements=["torch"],
            )
            yield Path(scratch, _MODEL)


def remove_scratch() -> None:
    """Remove the copy of a model that this process was still uploading when it had to end."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
