"""What the writer still has to store, and in which order.

Metrics and states are stored by the main thread, for every run. Uploads follow in a thread of their own, so that a
slow one delays no metric. A failure belongs to its own run or upload, unless the server gives no answer at all.
"""

import concurrent.futures
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedray.base import places
from fedray.tracking import run_copy
from fedray.tracking.mirror import Entry
from fedray.tracking.store import Store, cause_of
from fedray.tracking.uploads import RunUploads, Upload, remove_scratch

_LONGEST_PAUSE_SECONDS = 120
_LAST_UPLOAD_SECONDS = 5
_PROGRESS = {"progress": True}
"""The reply that keeps a driver waiting for its flush."""


@dataclass
class _Job:
    """One sitting's work on a folder, from its first post until its end state is stored."""

    entry: Entry
    run_id: str | None = None
    gone: bool = False
    failures: int = 0
    next_try: float = 0.0
    queued: set[str] = field(default_factory=set)
    """The names of the uploads that have been queued."""


class Backlog:
    def __init__(self, reply: Callable[[dict[str, Any]], None]) -> None:
        self.reply = reply
        self.jobs: dict[str, _Job] = {}
        self.open_store = functools.cache(Store)
        self.uploader = concurrent.futures.ThreadPoolExecutor(1)
        self.warnings_given: set[str] = set()
        self.posted: set[str] = set()
        """These folders were posted since the last flush. The next flush answers for them alone."""
        self.lacking_uploads: set[str] = set()
        """These folders have ended, and an upload of theirs has failed. Only the uploader's thread uses the set."""

    def add(self, posted: dict[str, Any]) -> None:
        entry = Entry(**posted)
        self.posted.add(entry.folder)
        job = self.jobs.get(entry.folder)
        if job and job.entry.started == entry.started:
            job.entry = entry
        else:
            self.jobs[entry.folder] = _Job(entry)

    def work(self, *, urgent: bool = False) -> None:
        """Go over every job whose folder is still there. Those that keep failing wait, unless it is urgent."""
        self.jobs = {folder: job for folder, job in self.jobs.items() if Path(folder).exists()}
        jobs = [job for job in self.jobs.values() if urgent or job.next_try <= time.monotonic()]
        stores = {uri: self._reach(uri) for uri in {job.entry.uri for job in jobs}}
        for job in jobs:
            store = stores[job.entry.uri]
            if store and self._store(store, job):
                if urgent:
                    self.reply(_PROGRESS)
                job.failures = 0
                if job.entry.status != "RUNNING":
                    del self.jobs[job.entry.folder]
            else:
                job.failures += 1
                job.next_try = time.monotonic() + min(2**job.failures, _LONGEST_PAUSE_SECONDS)

    def flush(self, number: int) -> None:
        """Store everything, and answer once the uploads that are queued have ended."""
        self.work(urgent=True)
        posted = self.posted
        self.posted = set()
        stored = not any(job.failures for folder, job in self.jobs.items() if folder in posted)

        def answer() -> None:
            complete = stored and posted.isdisjoint(self.lacking_uploads)
            self.lacking_uploads.clear()
            self.warnings_given.clear()
            self.reply({"flushed": number, "complete": complete})

        self.uploader.submit(answer)

    def close(self) -> None:
        """The driver has gone, so the runs that it left going were killed."""
        for job in self.jobs.values():
            if job.entry.status == "RUNNING":
                job.entry = replace(job.entry, status="KILLED", posted=time.time())
                job.next_try = 0
        self.work()
        concurrent.futures.wait([self.uploader.submit(lambda: None)], _LAST_UPLOAD_SECONDS)
        remove_scratch()

    def _reach(self, uri: str) -> Store | None:
        try:
            store = self.open_store(uri)
            store.check_reachable()
        except Exception as error:  # No failure of the store may end the logging.
            self._warn(f"Cannot log to {places.redact(uri)}", cause_of(error, uri))
            return None
        return store

    def _store(self, store: Store, job: _Job) -> bool:
        """Store a job's metrics and state, queue its uploads, and return whether that worked."""
        entry = job.entry
        if job.gone:
            return True
        try:
            job.run_id = job.run_id or self._open_run(store, entry)
            uploads = RunUploads(store, entry, job.run_id)
            due = uploads.due()  # They are listed first, so that a model is sent only once its result is logged.
            run_copy.update(store, entry, job.run_id)
        except run_copy.RunGone:
            job.gone = True
            return True
        except Exception as error:
            self._warn(f"Cannot log to {places.redact(entry.uri)}", cause_of(error, entry.uri))
            return False
        if entry.status == "RUNNING":  # Each gets one early try. At the end, any that failed get another.
            due = [upload for upload in due if upload.name not in job.queued]
            job.queued.update(upload.name for upload in due)
        self.uploader.submit(self._upload, uploads, due)
        return True

    def _open_run(self, store: Store, entry: Entry) -> str:
        experiment = store.experiment(entry.experiment)
        if experiment.name != entry.experiment:
            self._warn(f"The MLflow experiment {entry.experiment} is deleted, so runs go to {experiment.name}")
        return run_copy.open_run(store, entry, experiment.experiment_id).info.run_id

    def _upload(self, uploads: RunUploads, due: list[Upload]) -> None:
        entry = uploads.entry
        if not Path(entry.folder).exists():
            return  # It was removed or moved while it waited its turn, and must not be made again.
        complete = True
        for upload in due:
            try:
                uploads.send(upload)
            except Exception as error:
                complete = False
                self._warn(f"{places.redact(entry.uri)} did not take {upload.name}", cause_of(error, entry.uri))
            self.reply(_PROGRESS)
        if entry.status != "RUNNING":
            if not complete:
                self.lacking_uploads.add(entry.folder)
            uploads.note_complete(complete)

    def _warn(self, problem: str, cause: str | None = None) -> None:
        """Tell the user of each problem once between two flushes, however many runs it concerns."""
        if problem not in self.warnings_given:
            self.warnings_given.add(problem)
            self.reply({"warning": f"{problem} ({cause})." if cause else f"{problem}."})
