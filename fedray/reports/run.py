"""The pages of one run and of one plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedray.base.terminal import byte_size
from fedray.reports import client_figures, outlines, score_figures, verdicts
from fedray.reports.clients import Clients, add_table, tell_of_attack, tell_who_is_heard, tell_who_is_served
from fedray.reports.page import Page
from fedray.reports.wording import (
    conditions,
    counted,
    headline_metrics,
    listing,
    metric_name,
    privacy_text,
    rounded_up,
    score_text,
    unforeseeable,
)
from fedray.settings import trees, yaml_files
from fedray.settings.schema import Settings
from fedray.storage.folder import RunFolder
from fedray.storage.state import Record
from fedray.tasks.task import BY_CLIENT

_NOT_COVERED = "It covers the global models, and not this page, which shows the clients' data and scores without noise."
_NOTHING_SPENT = {"round": 0, "sim_seconds": 0, "bytes_up": 0, "bytes_down": 0}


def write_report(folder: RunFolder) -> Path:
    """Draw a run's `report.html`. For a run that did not finish, it shows what there is."""
    about = folder.about()
    metrics = list(about["metrics"])
    config = trees.flatten(yaml_files.read(folder.config))
    history = folder.history()
    totals = history[-1] if history else _NOTHING_SPENT
    result = folder.read("result.json") if folder.result.exists() else {}
    outcome = verdicts.Outcome(result, about["metrics"], config.get("evaluate.best_by", metrics[0]))
    details = folder.read("details.json") if outcome.split == "test" else {}
    clients = Clients.of_run(folder)

    headlines = _scores(outcome) | _costs(totals)
    page = Page(folder.path / "report.html", f"Run {folder.path.name}", conditions([config]), headlines)
    if result:
        page.say(verdicts.learning(outcome, history, len(about["classes"]), about["multi_label"]))
        for text in verdicts.warnings(outcome, best_is_saved=(folder.path / "best.safetensors").exists()):
            page.warn(text)
        _tell_missed_classes(page, details, about["noun"])
        _tell_whose_models(page, outcome, about)
        tell_of_attack(page, clients, result.get("test_backdoor"))
        if "epsilon" in result:
            page.warn(f"{privacy_text(result, about['privacy'], config['privacy.repeatable'])} {_NOT_COVERED}")
        tell_who_is_served(page, clients, details, metrics[0], about["metrics"][metrics[0]])
    else:
        page.warn(_unfinished(history, folder.why_it_failed()))
    if result.get("stopped_by") == "patience":
        page.say(f"The run ended early, since it had gained nothing after round {result['best_round']}.")
    tell_who_is_heard(page, clients)

    has_two_models = about.get("local_tensors") == []
    score_figures.add_curves(page, history, result, [BY_CLIENT + metrics[0], *metrics] if has_two_models else metrics)
    if outcome.split == "test":
        _add_test_results(page, folder, details, about, clients)
        outlines.add_outlines(page, folder)
    client_figures.add_heat_map(page, clients)
    if clients.events:
        client_figures.add_timeline(page, clients, totals["sim_seconds"])
        client_figures.add_participation(page, clients)
    add_table(page, clients, details, metrics[0])
    _add_settings(page, config)
    return page.write()


def write_plan(path: Path, totals: Mapping[str, Any], clients: Clients, settings: Settings | None = None) -> Path:
    """Draw what a run would do. The settings give the page its data set and its budget."""
    described = conditions([trees.flatten(settings.model_dump())]) if settings else ""
    page = Page(path, "Plan", described, _costs(totals), formats=())
    page.say(
        f"This run would take {counted(totals['round'], 'round')} and {totals['sim_seconds']:,.1f} simulated seconds, "
        f"and its clients would upload {byte_size(totals['bytes_up'])}."
    )
    if "epsilon" in totals:
        page.say(f"It would spend ε = {rounded_up(totals['epsilon'])}.")
    if caveat := settings and unforeseeable(settings):
        page.warn(caveat)
    tell_who_is_heard(page, clients)
    client_figures.add_heat_map(page, clients)
    client_figures.add_timeline(page, clients, totals["sim_seconds"])
    add_table(page, clients, details={})
    return page.write()


def _add_test_results(
    page: Page, folder: RunFolder, details: Mapping[str, Any], about: Mapping[str, Any], clients: Clients
) -> None:
    """Draw what the task has written. A user's own may have written only the sites' scores."""
    if "test_recall" in details:
        score_figures.add_class_results(page, details, about, clients.names)
    if len(about["classes"]) > 1:
        score_figures.add_scores_by_class(page, details, list(about["metrics"]))
    predictions = folder.path / "predictions.csv"
    if about["task"] == "regression" and predictions.exists():
        score_figures.add_predicted_against_true(page, predictions, about["noun"])
    if details.get("sites"):
        score_figures.add_site_table(page, details["sites"], about["noun"])


def _tell_whose_models(page: Page, outcome: verdicts.Outcome, about: Mapping[str, Any]) -> None:
    if about.get("local_tensors"):
        page.say("Every score is of the clients' own models, each on its own client's rows.")
    elif "local_tensors" in about:
        name = metric_name(f"{outcome.split}_{outcome.main}")
        own = score_text(outcome.score(BY_CLIENT + outcome.main))
        page.say(
            f"That is the global model. The clients' own models have a {name} of {own} on their own rows. "
            "The results by class, client and site are theirs."
        )


def _scores(outcome: verdicts.Outcome) -> dict[str, str]:
    keys = [f"{outcome.split}_{metric}" for metric in headline_metrics(outcome.directions)]
    return {metric_name(key): score_text(outcome.result[key]) for key in keys if key in outcome.result}


def _costs(totals: Mapping[str, Any]) -> dict[str, str]:
    return {
        "rounds": f"{totals['round']:,}",
        "simulated time": f"{totals['sim_seconds']:,.1f} s",
        "uploaded": byte_size(totals["bytes_up"]),
        "downloaded": byte_size(totals["bytes_down"]),
    }


def _tell_missed_classes(page: Page, details: Mapping[str, Any], noun: str) -> None:
    missed = [name for name, recall in details.get("test_recall", {}).items() if recall == 0]
    if missed:
        classes = f"{'class' if len(missed) == 1 else 'classes'} {listing(missed)}"
        page.warn(f"The last model finds no test {noun.removesuffix('s')} of {classes}.")


def _unfinished(history: Sequence[Record], failure: str | None) -> str:
    played = counted(len(history), "round")
    if failure:
        when = f"after {played}" if history else "in its first round"
        return f"The run failed {when}, and has no result. {failure}"
    return f"The run has no result: it failed, was stopped or is still going. It has played {played}."


def _add_settings(page: Page, config: Mapping[str, Any]) -> None:
    sections: dict[str, list[str]] = {}
    for key, value in config.items():
        if value not in (None, {}, []):
            section, _, name = key.partition(".")
            sections.setdefault(section, []).append(f"{name} {value}".strip())
    page.table("Settings", ["section", "values"], [[name, ", ".join(values)] for name, values in sections.items()])
