"""Methods × grid × seeds."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import xxhash
from pydantic import Field, model_validator

from fedray.base import files
from fedray.base.errors import InputError, RunError, TrainingFailed, suggest
from fedray.base.parts import BadKey, Share
from fedray.base.terminal import console, progress_bar, show_table, warn
from fedray.settings import loading, trees, yaml_files
from fedray.settings.schema import Settings
from fedray.studies.campaign import MAX_RUNS, Campaign, CampaignFile, anchored_values, overlap
from fedray.tasks import metrics

if TYPE_CHECKING:
    import pandas as pd

    from fedray.runs.driver import Role
    from fedray.runtime.backend import Backend

SEARCHED_MARK = "# Searched: "
SCORES = [f"{split}_{name}" for split in ("test", "val", "best_test") for name in metrics.METRICS]
COSTS = [
    "rounds",
    "sim_seconds",
    "bytes_up",
    "bytes_down",
    "rounds_to_target",
    "sim_seconds_to_target",
    "bytes_to_target",
]
METRICS = [*SCORES, "worst_tenth_accuracy", *COSTS]
_FAILURE = "failure.txt"


class ComparisonFile(CampaignFile):
    methods: dict[str, dict[str, Any] | None] = Field(min_length=1, description="Each method's name and own settings.")
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field({}, description="Keys, and the values to cross.")
    seeds: list[int] = Field([], description="Default: the base's seed alone.")
    baseline: str | None = Field(None, description="The method that others are tested against. Default: the first.")
    metric: str = Field("test_accuracy", description="The main one in tables and plots.")
    target_accuracy: Share | None = Field(None, description="On validation. Default: 95% of the baseline's final mean.")

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if self.metric not in (scores := METRICS[: -len(COSTS)]):
            raise BadKey("metric", f"unknown metric {self.metric!r}. {suggest(self.metric, scores)}")
        if self.baseline not in (None, *self.methods):
            raise BadKey(
                "baseline", f"there is no method {self.baseline!r}. {suggest(str(self.baseline), self.methods)}"
            )
        for key, values in {
            "seeds": self.seeds,
            **{f"grid.{key}": values for key, values in self.grid.items()},
        }.items():
            if len(set(map(repr, values))) < len(values):
                raise BadKey(key, "a value is listed twice. Keep one.")
        if math.prod(map(len, self.grid.values())) * len(self.methods) * max(1, len(self.seeds)) > MAX_RUNS:
            raise BadKey("grid", f"the plan is past the limit of {MAX_RUNS:,} runs.")
        for name, own in self.methods.items():
            if clash := overlap(trees.flatten(own or {}), [*self.grid, "seed", "output"]):
                raise BadKey(
                    f"methods.{name}", f"its {min(clash)} would be ignored, since the plan sets that. Remove it."
                )
        if clash := self.grid.keys() & {"seed", "output"}:
            raise BadKey(f"grid.{min(clash)}", "it would be ignored. Use seeds and output at the top of the file.")
        return self

    @property
    def varied(self) -> list[str]:
        return [*self.grid, *["seed"] * bool(self.seeds)]

    @classmethod
    def anchored(cls, tree: dict[str, Any], folder: Path) -> dict[str, Any]:
        tree = dict(super().anchored(tree, folder))
        if isinstance(tree.get("grid"), dict):
            grid = trees.flatten(tree["grid"])
            tree["grid"] = dict(anchored_values(key, values, folder) for key, values in grid.items())
        if isinstance(tree.get("methods"), dict):
            tree["methods"] = {name: _method(own, folder) for name, own in tree["methods"].items()}
        return tree


def _method(own: Any, folder: Path) -> Any:
    """A method's settings. `from` takes the keys that a study searched, with their sections' kinds."""
    if not isinstance(own, dict):
        return own
    rest = trees.normalise({key: value for key, value in own.items() if key != "from"}, folder)
    if "from" not in own:
        return rest
    path = Path(trees.absolute(str(own["from"]), folder))
    found = re.search(rf"^{SEARCHED_MARK}(.*)$", files.read_text(path, yaml_files.MAX_BYTES), re.MULTILINE)
    if found is None:
        raise InputError(f"from: {path} is not a study's best.yaml, which lists its searched keys in a comment.")
    keys, best = [key.strip() for key in found[1].split(",")], trees.flatten(yaml_files.read(path))
    keys += [f"{key.partition('.')[0]}.kind" for key in keys]
    return trees.merge(trees.normalise({key: best[key] for key in keys if key in best}, path.parent), rest)


@dataclass(frozen=True)
class Comparison:
    folder: Path
    runs: pd.DataFrame
    """`runs.csv`: a row a run."""
    summary: pd.DataFrame
    """`summary.csv`: a row for each method, grid cell and metric."""

    @property
    def failed(self) -> int:
        return int((self.runs["status"] != "finished").sum())


@dataclass(frozen=True)
class _Planned:
    method: str
    cell: dict[str, Any]
    settings: Settings

    @property
    def path(self) -> Path:
        return Path(str(self.settings.output))

    @property
    def name(self) -> str:
        cell = [f"{key.rpartition('.')[2]}={Path(str(value)).name}" for key, value in self.cell.items()]
        return ", ".join([self.method, *cell, f"seed {self.settings.seed}"])

    @property
    def status(self) -> str | None:
        return (
            "FINISHED"
            if (self.path / "result.json").exists()
            else "FAILED"
            if (self.path / _FAILURE).exists()
            else None
        )

    def role(self, parent: Path) -> Role:
        from fedray.runs.driver import Role

        return Role(self.name, parent, {"method": self.method})


def compare(
    plan: loading.SettingsSource, overrides: Mapping[str, Any] | None = None, *, quiet: bool = False
) -> Comparison:
    """Run every method on every cell of the grid with every seed, in parallel, and test the differences.

    Args:
        plan: A YAML file or a dictionary, with `methods` and optionally `base`, `grid`, `seeds` and `baseline`.
        overrides: Keys of the plan, or of its `base`, that win over it.
        quiet: Print nothing but warnings.

    Calling it again finishes what is missing. A run that fails is a row of `runs` with the status `failed`.
    """
    file = ComparisonFile.load(plan, overrides)
    planned = _plan(file)
    from fedray.reports import statistics
    from fedray.reports.comparison import summary_table
    from fedray.runs.session import shared_session
    from fedray.storage import manifest

    others, seeds = len(file.methods) - 1, len(file.seeds) or 1
    if others and seeds < (needed := statistics.seeds_needed(others)):
        warn(f"No difference can be significant at 5%: {others + 1} methods need {needed} seeds, not {seeds}.")
    with shared_session() as session:
        campaign = Campaign(file, session, [run.settings for run in planned])
        identity = {"base": {"kind": "comparison", **manifest.binding(file.base)}} | {
            Path(str(settings.output)).name: {**manifest.binding(settings.model_dump()), **prints}
            for settings, prints in campaign.fingerprints
        }
        campaign.check_identity(identity)
        if todo := [run for run in planned if run.status is None]:
            campaign.start_pool(len(todo))
            for run, refusal in zip(todo, campaign.refusals([run.settings for run in todo])):
                if refusal:
                    raise InputError(f"{run.name}: {refusal}")
        params = {"methods": list(file.methods), "seeds": file.seeds, **{f"grid.{k}": v for k, v in file.grid.items()}}
        with campaign.opened(identity, params):
            for run in planned:
                if run.status:
                    campaign.settle(run.path, run.role(campaign.output), run.status)
            errors = _run_all(campaign, todo, len(planned), quiet)
            session.mirror.flush()
            comparison = _conclude(file, planned, errors)
    if not quiet:
        header, rows = summary_table(comparison.summary, list(file.grid), file.metric)
        shown = [*range(len(file.grid) + 5), *([] if console().is_terminal and console().width < 140 else [-4, -3, -2])]
        show_table([header[i] for i in shown], [[row[i] for i in shown] for row in rows])
        console().print(f"Tables and report.html: {comparison.folder}")
    return comparison


def _plan(file: ComparisonFile) -> list[_Planned]:
    planned = []
    for seed, values, (method, own) in itertools.product(
        file.seeds or [file.base.get("seed", 0)], itertools.product(*file.grid.values()), file.methods.items()
    ):
        cell = dict(zip(file.grid, values))
        # The hash keeps apart names that read alike once their punctuation is gone.
        labels = [Path(value).name if isinstance(value, str) else value for value in values]
        readable = re.sub(r"[^\w.]+", "-", " ".join(map(str, [method, *labels])), flags=re.ASCII).strip("-.")[:80]
        digest = xxhash.xxh32_hexdigest(json.dumps([method, sorted(zip(file.grid, map(str, labels)))]).encode())[:6]
        try:
            settings = file.settings(f"runs/{readable}-{digest}-seed{seed}", own or {}, cell, {"seed": seed})
        except InputError as error:
            raise InputError(f"Method {method}{f' at {cell}' if cell else ''}: {error}") from None
        planned.append(_Planned(method, cell, settings))
    if len({run.path for run in planned}) < len(planned):
        raise InputError(
            "grid: two of its paths end in the same name, so tables could not tell them apart. Rename one."
        )
    return planned


def _run_all(campaign: Campaign, todo: list[_Planned], total: int, quiet: bool) -> dict[Path, str]:
    """Returns the failures that another try might not repeat. Those that it would are written into their folders."""
    errors: dict[Path, str] = {}
    queue, numbers = deque(todo), itertools.count(total - len(todo) + 1)
    if not quiet:
        console().print(f"{total} runs, {len(todo)} of them still to do, into {campaign.output}")
    if not todo:
        return errors
    with progress_bar("Comparing", len(todo), hidden=quiet) as advance:

        def work(backend: Backend) -> None:
            for run in campaign.taking(queue):
                try:
                    result = campaign.run(run.settings, run.role(campaign.output), backend).read("result.json")
                    outcome = f"test accuracy {result['test_accuracy']:.4f}"
                except RunError as error:
                    if isinstance(error, TrainingFailed):
                        files.write(run.path / _FAILURE, str(error))
                    errors[run.path], outcome = str(error).splitlines()[-1], f"FAILED. {error}"
                advance(1)
                if not quiet:
                    console().print(f"{next(numbers)}/{total}  {run.name}: {outcome}")

        campaign.fill_pool(work)
    return errors


def _conclude(file: ComparisonFile, planned: list[_Planned], errors: dict[Path, str]) -> Comparison:
    import pandas as pd

    from fedray.reports.comparison import cells, write_comparison
    from fedray.reports.statistics import summarise
    from fedray.reports.tables import as_csv
    from fedray.storage.folder import RunFolder

    output, grid, baseline, rows = Path(file.output), list(file.grid), file.baseline or next(iter(file.methods)), []
    for run in planned:
        cell = {key: _label(value) for key, value in run.cell.items()}
        row = {"method": run.method, "seed": run.settings.seed, **cell, "folder": str(run.path.relative_to(output))}
        if run.status == "FINISHED":
            rows.append({**RunFolder(run.path).read("result.json"), **row, "status": "finished"})
        else:
            rows.append({**row, "status": "failed", "error": errors.get(run.path) or (run.path / _FAILURE).read_text()})
    runs = pd.DataFrame(rows)
    columns = ["method", "seed", *grid, "status", *METRICS, "target", *runs.columns, "error"]
    runs = runs.reindex(columns=list(dict.fromkeys(columns)))
    summaries = []
    for cell, found in cells(runs, grid):
        target = file.target_accuracy or 0.95 * found.loc[found["method"] == baseline, "val_accuracy"].mean()
        runs.loc[found.index, "target"] = target
        for index, folder in found.loc[found["status"] == "finished", "folder"].items():
            if hit := next(
                (r for r in RunFolder(output / folder).history() if r.get("val_accuracy", -1) >= target), None
            ):
                runs.loc[index, COSTS[-3:]] = hit["round"], hit["sim_seconds"], hit["bytes_up"] + hit["bytes_down"]
        summaries.append(summarise(runs.loc[found.index], METRICS, baseline).assign(**cell))
    summary = pd.concat(summaries, ignore_index=True)
    summary = summary[list(dict.fromkeys(["method", *grid, *summary.columns]))]
    files.write(output / "runs.csv", as_csv(runs))
    files.write(output / "summary.csv", as_csv(summary))
    write_comparison(output, runs, summary, grid, file.metric, baseline)
    return Comparison(output, runs, summary)


def _label(value: Any) -> Any:
    if isinstance(value, str):
        return Path(value).name if Path(value).is_absolute() else value
    return value if isinstance(value, int | float) else json.dumps(value)
