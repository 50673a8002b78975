"""A comparison runs every method on every cell of a grid, with every seed."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedray.base.errors import InputError, RunError
from fedray.base.terminal import console, progress_bar, show_table, warn
from fedray.reports.wording import metric_name, score_text
from fedray.settings import loading
from fedray.studies.campaign import Campaign
from fedray.studies.comparison_file import ComparisonFile, PlannedRun

if TYPE_CHECKING:
    import pandas as pd

    from fedray.reports.findings import Findings
    from fedray.runtime.backend import Backend

_COLUMNS_FOR_COSTS = 140
"""A terminal that is narrower than this is not shown the costs."""


@dataclass(frozen=True)
class Comparison:
    folder: Path
    runs: pd.DataFrame
    """This is `runs.csv`, with a row for each run."""
    summary: pd.DataFrame
    """This is `summary.csv`, with a row for each method, grid cell and metric."""

    @property
    def failed(self) -> int:
        return int((self.runs["status"] != "finished").sum())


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
    planned = file.planned_runs()
    from fedray.reports.comparison import answer, too_few_seeds
    from fedray.runs.session import shared_session
    from fedray.studies.comparison_results import conclude

    if shortage := too_few_seeds(len(file.methods), len(file.all_seeds)):
        warn(shortage)
    with shared_session() as session:
        campaign = Campaign(file, session, [run.settings for run in planned], [run.name for run in planned])
        file = file.fitted(campaign.criteria)
        identity = _identity(file, campaign)
        campaign.check_identity(identity)
        todo = [run for run in planned if run.status is None]
        if todo:
            campaign.start_pool(len(todo))
            for run, refusal in zip(todo, campaign.refusals([run.settings for run in todo])):
                if refusal:
                    raise InputError(f"{run.name}: {refusal}")

        params = {"methods": list(file.methods), "seeds": file.seeds}
        params |= {f"grid.{key}": values for key, values in file.grid.items()}
        with campaign.opened(identity, params) as description:
            for run in planned:
                if run.status:
                    campaign.settle(run.path, run.role(campaign.output), run.status)
            if not quiet:
                console().print(f"{len(planned)} runs, {len(todo)} of them still to do, into {campaign.output}")
            errors = _run_all(campaign, todo, len(planned), file.metric, quiet) if todo else {}
            session.mirror.flush()
            findings = conclude(file, campaign.criteria, planned, errors)
            description += answer(findings)
    if not quiet:
        _show(findings)
    return Comparison(findings.folder, findings.runs, findings.summary)


def _identity(file: ComparisonFile, campaign: Campaign) -> dict[str, dict[str, Any]]:
    """Return what a later call on the same output must share with this one, for the base and for each run."""
    from fedray.storage import manifest

    identity = {"base": {"kind": "comparison", **manifest.binding(file.base)}}
    for settings, fingerprints in campaign.fingerprints:
        identity[Path(str(settings.output)).name] = {**manifest.binding(settings.model_dump()), **fingerprints}
    return identity


def _run_all(campaign: Campaign, todo: list[PlannedRun], total: int, metric: str, quiet: bool) -> dict[Path, str]:
    """Return why each failed run failed."""
    errors: dict[Path, str] = {}
    queue = deque(todo)
    numbers = itertools.count(total - len(todo) + 1)

    def run_one(run: PlannedRun, backend: Backend) -> str:
        try:
            result = campaign.run(run.settings, run.role(campaign.output), backend).read("result.json")
        except RunError as error:
            errors[run.path] = str(error).splitlines()[-1]
            return f"FAILED. {error}"
        return f"{metric_name(metric)} {score_text(result[metric])}"

    with progress_bar("Comparing", len(todo), hidden=quiet) as advance:

        def work(backend: Backend) -> None:
            for run in campaign.taking(queue):
                outcome = run_one(run, backend)
                advance(1)
                if not quiet:
                    console().print(f"{next(numbers)}/{total}  {run.name}: {outcome}")

        campaign.fill_pool(work)
    return errors


def _show(findings: Findings) -> None:
    from fedray.reports import comparison, comparison_tables

    screen = console()
    columns = comparison_tables.labels(findings) | comparison_tables.main_scores(findings)
    if not screen.is_terminal or screen.width >= _COLUMNS_FOR_COSTS:
        columns |= comparison_tables.costs(findings)
    show_table(*comparison_tables.header_and_rows(columns))
    for text in [*comparison.answer(findings), *comparison.warnings(findings)]:
        screen.print(text)
    screen.print(f"Tables and report.html: {findings.folder}")
