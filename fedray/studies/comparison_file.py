"""A comparison's file: its methods, grid and seeds, and the runs that they make."""

from __future__ import annotations

import itertools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import xxhash
from pydantic import Field, FiniteFloat, model_validator

from fedray.base import files
from fedray.base.errors import InputError, suggest
from fedray.base.parts import BadKey, Share
from fedray.reports.criteria import Criteria
from fedray.reports.wording import without_folders
from fedray.settings import trees, yaml_files
from fedray.settings.schema import Settings
from fedray.studies.campaign import MAX_RUNS, CampaignFile, anchored_values, check_distinct, overlap
from fedray.tasks.task import WORST_TENTH

if TYPE_CHECKING:
    from fedray.runs.driver import Role
    from fedray.tracking.mirror import Status

SEARCHED_MARK = "# Searched: "
"""In a study's `best.yaml`, the searched keys follow this."""


class ComparisonFile(CampaignFile):
    methods: dict[str, dict[str, Any] | None] = Field(min_length=1, description="Each method's name and own settings.")
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field({}, description="Keys, and the values to cross.")
    seeds: list[int] = Field([], description="Default: the base's seed alone.")
    baseline: str | None = Field(None, description="The method that others are tested against. Default: the first.")
    metric: str = Field(
        "", description="It leads tables, plots and costs to the target. Default: the task's first, on test."
    )
    target: FiniteFloat | None = Field(
        None, description="A value of `metric` on validation. Default: within 5% of the baseline's final mean."
    )
    target_accuracy: Share | None = Field(None, description="Instead, a validation accuracy, whatever `metric` is.")

    @model_validator(mode="after")
    def _names_what_exists(self) -> Self:
        if self.baseline is not None and self.baseline not in self.methods:
            raise BadKey("baseline", f"there is no method {self.baseline!r}. {suggest(self.baseline, self.methods)}")
        return self

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if self.target is not None and self.target_accuracy:
            raise BadKey("target", "target_accuracy is set too. Keep one.")
        return self

    @model_validator(mode="after")
    def _makes_distinct_runs(self) -> Self:
        check_distinct("seeds", self.seeds)
        for key, values in self.grid.items():
            check_distinct(f"grid.{key}", values)
        if math.prod(map(len, self.grid.values())) * len(self.methods) * len(self.all_seeds) > MAX_RUNS:
            raise BadKey("grid", f"the plan is past the limit of {MAX_RUNS:,} runs.")
        for name, own in self.methods.items():
            if clash := overlap(trees.flatten(own or {}), [*self.grid, "seed", "output"]):
                message = f"its {min(clash)} would be ignored, since the plan sets that. Remove it."
                raise BadKey(f"methods.{name}", message)
        if clash := self.grid.keys() & {"seed", "output"}:
            raise BadKey(f"grid.{min(clash)}", "it would be ignored. Use seeds and output at the top of the file.")
        return self

    def fitted(self, criteria: Criteria) -> Self:
        """Settle the metric, and check it and the target, once the data has shown what the task is."""
        file = self.model_copy(update={"metric": self.metric or f"test_{criteria.leading}"})
        scores = criteria.scores
        if file.metric not in scores:
            raise InputError(f"metric: {file.metric!r} is not measured in every run. {suggest(file.metric, scores)}")
        if file.metric == "test_backdoor":
            raise InputError("metric: test_backdoor has no curve to lead with. It is in runs.csv and summary.csv.")
        if file.target_metric not in scores:
            raise InputError("target_accuracy: this task has no accuracy. Use target, which is a value of metric.")
        _, low, high = scores[file.target_metric]
        if file.target is not None and file.target > high:
            advice = "Write a percentage such as 90 as 0.9." if high == 1 else "Lower it."
            raise InputError(f"target: {file.target_metric} is at most {high:g}. {advice}")
        if file.target is not None and file.target < low:
            raise InputError(f"target: {file.target_metric} is at least {low:g}. Raise it.")
        return file

    @property
    def varied(self) -> list[str]:
        return [*self.grid, *super().varied]

    @property
    def curve_metric(self) -> str:
        """This is the main metric as it is measured on validation. For the worst tenth, all rows stand in."""
        if self.metric.startswith(WORST_TENTH):
            return f"val_{self.metric.removeprefix(WORST_TENTH)}"
        return re.sub("^(best_)?test_", "val_", self.metric)

    @property
    def target_metric(self) -> str:
        return "val_accuracy" if self.target_accuracy else self.curve_metric

    @classmethod
    def anchored(cls, tree: dict[str, Any], folder: Path) -> dict[str, Any]:
        tree = dict(super().anchored(tree, folder))
        if isinstance(tree.get("grid"), dict):
            grid = trees.flatten(tree["grid"])
            tree["grid"] = dict(anchored_values(key, values, folder) for key, values in grid.items())
        if isinstance(tree.get("methods"), dict):
            tree["methods"] = {name: _method_settings(own, folder) for name, own in tree["methods"].items()}
        return tree

    def planned_runs(self) -> list[PlannedRun]:
        planned = []
        grid_values = itertools.product(*self.grid.values())
        for seed, values, (method, own) in itertools.product(self.all_seeds, grid_values, self.methods.items()):
            cell = dict(zip(self.grid, values))
            try:
                settings = self.settings(
                    f"runs/{_folder_name(method, cell)}-seed{seed}", own or {}, cell, {"seed": seed}
                )
            except InputError as error:
                place = f" at {cell}" if cell else ""
                raise InputError(f"Method {method}{place}: {error}") from None
            planned.append(PlannedRun(method, cell, settings))
        if len({run.path for run in planned}) < len(planned):
            raise InputError(
                "grid: two of its paths end in the same name, so tables could not tell them apart. Rename one."
            )
        return planned


def _last_names(value: Any) -> str:
    """Write a value of the grid in a way that stays the same when the project is moved."""
    return Path(value).name if isinstance(value, str) else str(without_folders(value))


def _folder_name(method: str, cell: dict[str, Any]) -> str:
    """The name ends in a hash, which keeps apart names that read alike once their punctuation is gone."""
    labels = {key: _last_names(value) for key, value in cell.items()}
    readable = re.sub(r"[^\w.]+", "-", " ".join([method, *labels.values()]), flags=re.ASCII).strip("-.")
    digest = xxhash.xxh32_hexdigest(json.dumps([method, sorted(labels.items())]).encode())
    return f"{readable[:80]}-{digest[:6]}"


def _method_settings(own: Any, folder: Path) -> Any:
    """A method's `from` brings in the keys that a study searched, with their sections' kinds."""
    if not isinstance(own, dict):
        return own
    rest = trees.normalise({key: value for key, value in own.items() if key != "from"}, folder)
    if "from" not in own:
        return rest
    path = Path(trees.absolute(str(own["from"]), folder))
    found = re.search(rf"^{SEARCHED_MARK}(.*)$", files.read_text(path, yaml_files.MAX_BYTES), re.MULTILINE)
    if found is None:
        raise InputError(f"from: {path} is not a study's best.yaml, which lists its searched keys in a comment.")
    keys = [key.strip() for key in found[1].split(",")]
    # All methods share their task, and naming its kind again would drop the base's own metrics.
    keys += [f"{key.partition('.')[0]}.kind" for key in keys if not key.startswith("task.")]
    best = trees.flatten(yaml_files.read(path))
    return trees.merge(trees.normalise({key: best[key] for key in keys if key in best}, path.parent), rest)


@dataclass(frozen=True)
class PlannedRun:
    method: str
    cell: dict[str, Any]
    settings: Settings

    @property
    def path(self) -> Path:
        return Path(str(self.settings.output))

    @property
    def name(self) -> str:
        cell = [f"{key.rpartition('.')[2]}={_last_names(value)}" for key, value in self.cell.items()]
        return ", ".join([self.method, *cell, f"seed {self.settings.seed}"])

    @property
    def status(self) -> Status | None:
        """This is the run's end state as MLflow names it, or None while it is still to do."""
        from fedray.storage.folder import RunFolder

        folder = RunFolder(self.path)
        if folder.result.exists():
            return "FINISHED"
        if folder.failure.exists():
            return "FAILED"
        return None

    def role(self, parent: Path) -> Role:
        from fedray.runs.driver import Role

        return Role(self.name, parent, {"method": self.method})
