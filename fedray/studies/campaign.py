"""Comparisons and studies share these: a file with a `base`, an output folder, a parent run, and a pool to fill."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PositiveInt

from fedray.base import files, places
from fedray.base.errors import InputError
from fedray.base.parts import BadKey, Section
from fedray.reports.wording import without_folders
from fedray.runs.placing import placed, saved_settings
from fedray.settings import loading, trees
from fedray.settings.schema import Settings

if TYPE_CHECKING:
    from fedray.data.dataset import Dataset
    from fedray.reports.criteria import Criteria
    from fedray.runs.driver import OnRound, Role
    from fedray.runs.session import Session
    from fedray.runtime.backend import Backend
    from fedray.storage.folder import RunFolder
    from fedray.tasks.task import Task
    from fedray.tracking.mirror import Status

IDENTITY = "identity.json"
MAX_RUNS = 100_000


class CampaignFile(Section):
    output: str = Field(description="The folder for everything. Default: `runs/` and the file's own name.")
    base: dict[str, Any] = Field({}, description="The settings that all runs start from.")
    parallel: PositiveInt | None = Field(None, description="Runs at once. Default: one for each actor, up to 16.")
    if TYPE_CHECKING:
        seeds: list[int]  # Each kind of file describes this key in its own words.

    @classmethod
    def load(cls, source: loading.SettingsSource, overrides: Mapping[str, Any] | None) -> Self:
        """An override that is not a key of the file itself is one of `base`."""
        given, folder = loading.read(source)
        tree = trees.plain(given)
        if not isinstance(tree.get("base") or {}, dict):
            raise InputError("base is a section: give it a run's keys and values.")
        tree = cls.anchored({**tree, "base": trees.normalise(tree.get("base") or {}, folder)}, folder)
        layer: dict[str, Any] = {}
        for key, value in (overrides or {}).items():
            top, _, rest = key.partition(".")
            if top == "base" or top in Settings.model_fields.keys() - cls.model_fields.keys():
                layer |= value if key == "base" else {key.removeprefix("base."): value}
            else:
                extra = cls.anchored({top: trees.plain({rest: value} if rest else value)}, Path.cwd())[top]
                tree[top] = {**(tree.get(top) or {}), **extra} if rest else extra
        tree["base"] = trees.merge(tree["base"], trees.normalise(layer, Path.cwd()))
        if "output" in tree["base"]:
            raise InputError("base.output would be ignored. Set output at the top of the file.")
        named = Path("runs", Path(source).stem) if isinstance(source, str | os.PathLike) else places.new_output()
        file = loading.validate(cls, {**tree, "output": str(places.lasting(str(tree.get("output") or named)))})
        if ignored := overlap(trees.flatten(trees.normalise(layer, Path.cwd())), file.varied):
            raise InputError(f"{min(ignored)} would be ignored, since the file varies it. Change that there instead.")
        return file

    @property
    def varied(self) -> list[str]:
        """These keys differ from run to run."""
        return ["seed"] if self.seeds else []

    @property
    def all_seeds(self) -> list[int]:
        return self.seeds or [self.base.get("seed", 0)]

    @classmethod
    def anchored(cls, tree: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Take the paths in some of the file's keys from `folder`."""
        return {**tree, "output": trees.absolute(str(tree["output"]), folder)} if tree.get("output") else tree

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """An output folder that began under other defaults keeps them."""
        stored = stored_identity(Path(self.output))
        return stored["defaults"] if stored else {}

    def settings(self, folder: str, *layers: Mapping[str, Any]) -> Settings:
        """Give one run's settings. Paths in the layers are already absolute."""
        return loading.load(self.defaults, self.base, *layers, {"output": Path(self.output, folder)})


def stored_identity(output: Path) -> dict[str, Any] | None:
    """Give what earlier calls noted in an output folder, if there were any."""
    from fedray.storage import migrations
    from fedray.storage.folder import RunFolder

    return migrations.identity(RunFolder(output).read(IDENTITY)) if (output / IDENTITY).exists() else None


def anchored_values(key: str, values: Any, folder: Path) -> tuple[str, Any]:
    """Give a key written in full, and its list of values with any paths taken from `folder`."""
    if not isinstance(values, list):
        return key, values
    key = trees.expand_shorthand(key) if all(isinstance(value, str) for value in values) else key
    return key, [_anchored(key, value, folder) for value in values]


def _anchored(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        return {name: trees.anchor(f"{key}.{name}", inner, folder) for name, inner in value.items()}
    return trees.anchor(key, value, folder)


def check_distinct(key: str, values: list[Any]) -> None:
    if len(set(map(repr, values))) < len(values):
        raise BadKey(key, "a value is listed twice. Keep one.")


def overlap(keys: Iterable[str], others: list[str]) -> set[str]:
    """Give the keys that one of the others would overwrite."""
    return {key for key in keys if key in others or key.partition(".")[0] in others}


def _shared_criteria(tasks: list[tuple[str, "Task"]], runs: list[Settings]) -> "Criteria":
    """Give what some runs can be ranked by, given each one's name and task."""
    from fedray.reports.criteria import Criteria

    first_name, first = tasks[0]
    for name, task in tasks:
        if task.kind != first.kind:
            raise InputError(
                f"task: it is {without_folders(first.kind)} for {first_name}, but {without_folders(task.kind)} for "
                f"{name}. Their scores cannot be compared, so give each task a file of its own."
            )
    return Criteria.shared_by([task for _, task in tasks], runs)


class Campaign:
    """A campaign is the runs of one output folder. It checks the examples, and its messages call them by `names`."""

    def __init__(self, file: CampaignFile, session: "Session", examples: list[Settings], names: list[str]) -> None:
        from fedray.federation.experiment import fingerprints, prepare
        from fedray.runs.session import POOL_KEYS

        self.file = file
        self.session = session
        self.output = Path(file.output)
        self.first = placed(examples[0])
        self.backends: list[Backend] = []
        """`start_pool` gives these."""
        for settings in examples:
            if settings.runtime.model_dump(include=POOL_KEYS) != self.first.runtime.model_dump(include=POOL_KEYS):
                raise InputError(
                    f"runtime: all runs share one pool, so set {', '.join(sorted(POOL_KEYS))} in base only."
                )
        self.fingerprints = []
        tasks = []
        for name, settings in sorted(zip(names, examples), key=lambda named: named[1].data.name):
            setup, store = prepare(settings, self.dataset(settings))
            self.fingerprints.append((settings, fingerprints(setup, store)))
            tasks.append((name, setup.task))
        self.criteria = _shared_criteria(tasks, examples)

    def dataset(self, settings: Settings) -> "Dataset":
        return self.session.dataset(placed(settings).data, settings.reading)

    def start_pool(self, most_runs: int) -> None:
        if self.first.tracking.enabled:
            self.session.mirror.start()
        self.backends = self.session.backends(
            self.first.runtime, 10 * most_runs, min(self.file.parallel or 16, most_runs)
        )

    def refusals(self, examples: list[Settings]) -> Iterator[InputError | None]:
        """Say for each run what only the model can show: that it builds and fits, and that its deadline can be met."""
        from fedray.federation.experiment import prepare
        from fedray.federation.messages import Inspect

        facts = {}
        for settings in examples:
            setup, store = prepare(settings, self.dataset(settings))
            key = repr((setup.settings.model, settings.lora, settings.data, settings.task, settings.local.transform))
            if key not in facts:
                facts[key] = self.backends[0].inspect(setup, store, Inspect()).facts
            try:
                setup.with_model(facts[key]).timeline()
            except InputError as error:
                yield error
            else:
                yield None

    def check_identity(self, identity: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Hold each named group of settings to what it was in earlier calls. Give the old groups and the new."""
        from fedray.storage.folder import check_vacant

        stored = stored_identity(self.output)
        if stored is None:
            check_vacant(self.output)
            return identity
        earlier = stored["groups"]
        for name in identity.keys() & earlier.keys():
            for key in sorted(identity[name].keys() | earlier[name].keys()):
                if (then := earlier[name].get(key)) != (now := identity[name].get(key)):
                    raise InputError(
                        f"output: {self.output} was run with {key} = {then!r} in {name}, not {now!r}. "
                        "Choose another output, so that results do not mix."
                    )
        return earlier | identity

    @contextlib.contextmanager
    def opened(self, identity: dict[str, dict[str, Any]], params: dict[str, Any]) -> Iterator[list[str]]:
        """Hold the output folder, and keep its parent run in MLflow in the right state.

        It yields a list for the sentences of the answer, with which the parent's description then opens.
        """
        from fedray.base.terminal import console
        from fedray.storage.folder import FORMAT, claimed
        from fedray.tracking.entries import parent_entry

        tracking = self.first.tracking
        entry = parent_entry(self.output, tracking, identity["base"]["kind"], params)
        post = self.session.mirror.post if tracking.enabled else lambda entry: None
        with claimed(self.output):
            groups = self.check_identity(identity)
            files.write_json(
                self.output / IDENTITY, {"format": FORMAT, "groups": groups, "defaults": self.file.defaults}
            )
            post(entry)
            answer: list[str] = []
            try:
                yield answer
            except KeyboardInterrupt:
                post(replace(entry, status="KILLED"))
                console(stderr=True).print("Stopped. Run the same command again to finish what is missing.")
                raise
            except BaseException as error:
                post(replace(entry, status="FAILED", error=str(error)))
                raise
            post(replace(entry, status="FINISHED", summary=" ".join([*answer, entry.summary])))
            self.session.mirror.flush()

    def run(
        self, settings: Settings, role: "Role", backend: "Backend", on_round: "OnRound | None" = None
    ) -> "RunFolder":
        """Start a run, or continue it if an earlier call did."""
        from fedray.runs import driver
        from fedray.runs.progress import Display

        resuming = Path(str(settings.output), "config.yaml").exists()
        return driver.execute(
            placed(settings), self.session, Display(), resuming=resuming, on_round=on_round, role=role, backend=backend
        )

    def settle(self, path: Path, role: "Role", status: "Status") -> None:
        """Give an ended run its end state in MLflow, which a kill may have come before."""
        from fedray.tracking.entries import is_settled, run_entry

        if self.first.tracking.enabled and (path / "config.yaml").exists() and not is_settled(path, status):
            settings = loading.load(saved_settings(path), {"output": path, "tracking": self.first.tracking})
            entry = run_entry(settings, role.name, role.parent, role.params)
            self.session.mirror.post(replace(entry, status=status))

    def taking[T](self, queue: deque[T]) -> Iterator[T]:
        """Give items to one of several threads, until there are none or the pool has been ended."""
        with contextlib.suppress(IndexError):
            while self.session.pool[1]:
                yield queue.popleft()

    def fill_pool(self, work: Callable[["Backend"], None]) -> None:
        """Call `work` with each backend, side by side."""
        if len(self.backends) == 1:
            return work(self.backends[0])
        with ThreadPoolExecutor(len(self.backends)) as threads:
            try:
                for future in as_completed([threads.submit(work, backend) for backend in self.backends]):
                    future.result()
            except BaseException:
                self.session.discard_backends()  # Which ends the other threads' runs too.
                raise
        return None
