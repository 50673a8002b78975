"""The pages of one run and of one plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scipy.sparse import csr_array

from fedray.base.terminal import byte_size
from fedray.reports import client_figures, score_figures, verdicts
from fedray.reports.clients import Clients, Events, add_table, tell_who_is_heard
from fedray.reports.page import Page
from fedray.reports.wording import conditions, counted, listing, metric_name, score_text
from fedray.settings import trees, yaml_files
from fedray.settings.schema import Settings
from fedray.storage.folder import RunFolder
from fedray.storage.state import Record

_NOTHING_SPENT = {"round": 0, "sim_seconds": 0, "bytes_up": 0, "bytes_down": 0}


def write_report(folder: RunFolder) -> Path:
    """Draw a run's `report.html`. For a run that did not finish, it shows what there is."""
    about = folder.read("model.json")
    classes = about["classes"]
    config = trees.flatten(yaml_files.read(folder.config))
    history = folder.history()
    totals = history[-1] if history else _NOTHING_SPENT
    result = folder.read("result.json") if folder.result.exists() else {}
    details = folder.read("details.json") if "test_accuracy" in result else {}
    clients = Clients(folder.events(), folder.class_counts(), folder.client_names(), about["multi_label"])

    headlines = _scores(result) | _costs(totals)
    page = Page(folder.path / "report.html", f"Run {folder.path.name}", conditions([config]), headlines)
    if result:
        page.say(verdicts.learning(result, len(classes), about["multi_label"]))
        _tell_what_went_wrong(page, result, details, best_is_saved=(folder.path / "best.safetensors").exists())
    else:
        page.warn(_unfinished(history, folder.why_it_failed()))
    if result.get("stopped_by") == "patience":
        page.say(f"The run ended early, since it had gained nothing after round {result['best_round']}.")
    tell_who_is_heard(page, clients)

    score_figures.add_curves(page, history, result)
    if details:
        score_figures.add_test_results(page, details, classes, clients.names)
    client_figures.add_heat_map(page, clients, classes)
    if clients.events:
        client_figures.add_timeline(page, clients, totals["sim_seconds"])
        client_figures.add_participation(page, clients)
    add_table(page, clients, classes, details.get("client_accuracy"))
    _add_settings(page, config)
    return page.write()


def write_plan(
    path: Path,
    totals: Mapping[str, Any],
    events: Events,
    class_counts: csr_array,
    classes: Sequence[str],
    client_names: Sequence[str] | None,
    *,
    settings: Settings | None = None,
    multi_label: bool = False,
) -> Path:
    """Draw what a run would do. The settings give the page its data set and its budget."""
    clients = Clients(events, class_counts, client_names, multi_label)
    described = conditions([trees.flatten(settings.model_dump())]) if settings else ""
    page = Page(path, "Plan", described, _costs(totals), formats=())
    page.say(
        f"This run would take {counted(totals['round'], 'round')} and {totals['sim_seconds']:,.1f} simulated seconds, "
        f"and its clients would upload {byte_size(totals['bytes_up'])}."
    )
    tell_who_is_heard(page, clients)
    client_figures.add_heat_map(page, clients, classes)
    client_figures.add_timeline(page, clients, totals["sim_seconds"])
    add_table(page, clients, classes, accuracies=None)
    return page.write()


def _scores(result: Mapping[str, Any]) -> dict[str, str]:
    split = verdicts.measured_split(result)
    keys = [f"{split}_{score}" for score in verdicts.SCORES]
    return {metric_name(key): score_text(result[key]) for key in keys if key in result}


def _costs(totals: Mapping[str, Any]) -> dict[str, str]:
    return {
        "rounds": f"{totals['round']:,}",
        "simulated time": f"{totals['sim_seconds']:,.1f} s",
        "uploaded": byte_size(totals["bytes_up"]),
        "downloaded": byte_size(totals["bytes_down"]),
    }


def _tell_what_went_wrong(
    page: Page, result: Mapping[str, Any], details: Mapping[str, Any], best_is_saved: bool
) -> None:
    for text in verdicts.warnings(result, best_is_saved):
        page.warn(text)
    missed = [name for name, recall in details.get("test_recall", {}).items() if recall == 0]
    if missed:
        page.warn(
            f"The last model finds no test image of {'class' if len(missed) == 1 else 'classes'} {listing(missed)}."
        )


def _unfinished(history: Sequence[Record], failure: str | None) -> str:
    played = counted(len(history), "round")
    if failure:
        when = f"after {played}" if history else "in its first round"
        return f"The run failed {when}, and has no result. {failure}"
    return f"The run has no result: it failed, was stopped or is still going. It has played {played}."


def _add_settings(page: Page, config: Mapping[str, Any]) -> None:
    sections: dict[str, list[str]] = {}
    for key, value in config.items():
        if value not in (None, {}):
            section, _, name = key.partition(".")
            sections.setdefault(section, []).append(f"{name} {value}".strip())
    page.table("Settings", ["section", "values"], [[name, ", ".join(values)] for name, values in sections.items()])
