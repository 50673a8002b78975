"""Gathering a comparison's run folders into its tables."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedray.base import files
from fedray.reports.comparison import write_comparison
from fedray.reports.criteria import COST, Criteria, Criterion
from fedray.reports.findings import Findings, cells
from fedray.reports.statistics import summarise
from fedray.reports.tables import SITE_SIZE, as_csv
from fedray.reports.wording import conditions, without_folders
from fedray.settings import trees, yaml_files
from fedray.storage.folder import RunFolder
from fedray.storage.state import Record
from fedray.studies.comparison_file import ComparisonFile, PlannedRun
from fedray.studies.headlines import write_headlines

COSTS_TO_TARGET = ["rounds_to_target", "sim_seconds_to_target", "bytes_to_target"]
_DEFAULT_TARGET_MARGIN = 0.05


def conclude(
    file: ComparisonFile, criteria: Criteria, planned: Sequence[PlannedRun], errors: Mapping[Path, str]
) -> Findings:
    """Write every table, figure and page. `errors` has the failures that are not recorded in their folders."""
    output = Path(file.output)
    grid = list(file.grid)
    baseline = file.baseline or next(iter(file.methods))
    metrics = criteria.scores | dict.fromkeys([*criteria.costs, *COSTS_TO_TARGET], COST)
    criterion = metrics[file.target_metric]
    runs = pd.DataFrame([_row(run, output, errors) for run in planned])
    columns = ["method", "seed", *grid, "status", *metrics, "target", *runs.columns, "error"]
    runs = runs.reindex(columns=list(dict.fromkeys(columns)))

    summaries = []
    for cell, found in cells(runs, grid):
        target = _target(file, criterion, found[found["method"] == baseline])
        runs.loc[found.index, "target"] = target
        for index, folder in found.loc[found["status"] == "finished", "folder"].items():
            if costs := costs_to_target(RunFolder(output / folder).history(), file.target_metric, criterion, target):
                runs.loc[index, COSTS_TO_TARGET] = costs
        summaries.append(summarise(runs.loc[found.index], metrics, baseline).assign(**cell))
    summary = pd.concat(summaries, ignore_index=True)
    summary = summary[list(dict.fromkeys(["method", *grid, *summary.columns]))]

    findings = Findings(
        folder=output,
        runs=runs,
        summary=summary,
        sites=_sites(planned, grid),
        grid=grid,
        baseline=baseline,
        criteria=criteria,
        metric=file.metric,
        curve_metric=file.curve_metric,
        target_metric=file.target_metric,
        conditions=conditions([_config(run) for run in planned if run.settings.seed == file.all_seeds[0]]),
    )
    files.write(output / "runs.csv", as_csv(runs))
    files.write(output / "summary.csv", as_csv(summary))
    if not findings.sites.empty:
        files.write(output / "sites.csv", as_csv(findings.sites))
    write_headlines(output, _headlines(findings))
    write_comparison(findings)
    return findings


def costs_to_target(history: Sequence[Record], metric: str, criterion: Criterion, target: float) -> list[float] | None:
    """Return the rounds, simulated seconds and bytes both ways that a run had spent when it first met the target."""
    for record in history:
        value = record.get(metric)
        if value is not None and criterion.meets(value, target):
            return [record["round"], record["sim_seconds"], record["bytes_up"] + record["bytes_down"]]
    return None


def _target(file: ComparisonFile, criterion: Criterion, baseline_runs: pd.DataFrame) -> float:
    """The default lies a little on the worse side of the baseline's mean, which may be below 0."""
    if (given := file.target_accuracy or file.target) is not None:
        return given
    mean = baseline_runs[file.target_metric].astype(float).mean()
    margin = _DEFAULT_TARGET_MARGIN * abs(mean)
    return mean + margin if criterion.lower_is_better else mean - margin


def _row(run: PlannedRun, output: Path, errors: Mapping[Path, str]) -> dict[str, Any]:
    cell = {key: _label(value) for key, value in run.cell.items()}
    row = {"method": run.method, "seed": run.settings.seed, **cell, "folder": str(run.path.relative_to(output))}
    if run.status == "FINISHED":
        return {**RunFolder(run.path).read("result.json"), **row, "status": "finished"}
    error = errors.get(run.path) or RunFolder(run.path).why_it_failed()
    return {**row, "status": "failed", "error": error}


def _sites(planned: Sequence[PlannedRun], grid: list[str]) -> pd.DataFrame:
    """Give a row for each finished run and each site of its test split."""
    rows = []
    for run in planned:
        sites = RunFolder(run.path).read("details.json").get("sites", {}) if run.status == "FINISHED" else {}
        about = {"method": run.method, "seed": run.settings.seed, **{key: _label(run.cell[key]) for key in grid}}
        rows += [{**about, "site": site, **scores} for site, scores in sites.items()]
    return pd.DataFrame(rows).rename(columns={SITE_SIZE: "test_rows"})


def _label(value: Any) -> Any:
    """Turn a value of the grid into something that a table's cell can hold."""
    value = without_folders(value)
    return value if isinstance(value, str | int | float) else json.dumps(value)


def _config(run: PlannedRun) -> dict[str, Any]:
    """A run's own `config.yaml` also has the defaults that depend on the data, such as the number of clients."""
    path = RunFolder(run.path).config
    return trees.flatten(yaml_files.read(path) if path.exists() else run.settings.model_dump())


def _headlines(findings: Findings) -> list[tuple[str, float]]:
    numbers = [("runs", float(len(findings.runs))), ("failed_runs", float(len(findings.failed)))]
    for cell, rows in cells(findings.main, findings.grid):
        place = [f"{key.rpartition('.')[2]}_{value}" for key, value in cell.items()]
        for method, mean in zip(rows["method"], rows["mean"]):
            numbers.append((".".join([findings.metric, method, *place]), mean))
    return numbers
