"""A run prints its settings, its rounds and its result."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from fedray.base import places
from fedray.base.parts import Part
from fedray.base.terminal import byte_size, console, progress_bar, show_pairs, show_table, warn
from fedray.data.dataset import Dataset
from fedray.federation import budget
from fedray.federation.experiment import Experiment
from fedray.methods.privacy import ClientLevel, Private
from fedray.reports import verdicts
from fedray.reports.tables import largest_sites
from fedray.reports.wording import metric_name, privacy_text, without_folders
from fedray.settings import yaml_files
from fedray.settings.schema import Settings, choices
from fedray.storage.folder import RunFolder
from fedray.storage.state import Record
from fedray.tasks.task import BY_CLIENT, WORST_TENTH

_SHORT_TITLES = {"balanced_accuracy": "balanced"}
_SITES_SHOWN = 20


class Display:
    """This display prints only warnings."""

    def start(self, experiment: Experiment, dataset: Dataset, where: str) -> None:
        pass

    @contextlib.contextmanager
    def rounds(self, settings: Settings, last: Record) -> Iterator[Callable[[Record], None]]:
        yield lambda record: None

    def finish(self, settings: Settings, folder: RunFolder) -> None:
        best_by = yaml_files.read(folder.config)["evaluate"]["best_by"]
        for text in verdicts.warnings(verdicts.Outcome(folder.read("result.json"), folder.about()["metrics"], best_by)):
            warn(text)


class Printed(Display):
    """This display draws a progress bar in a terminal, and prints a line a round in a log."""

    def start(self, experiment: Experiment, dataset: Dataset, where: str) -> None:
        running = {"Trainer": experiment.model.trainer, "Runs on": where, "Output": str(experiment.settings.output)}
        show_pairs(summary(experiment, dataset) | running)
        for note in experiment.notes:
            console().print(f"Note: {note}")

    @contextlib.contextmanager
    def rounds(self, settings: Settings, last: Record) -> Iterator[Callable[[Record], None]]:
        screen = console()
        spent = settings.spent(last)
        metric = settings.evaluate.best_by
        latest = ""
        if last:
            screen.print(f"Continuing after round {last['round']}.")
        with progress_bar("Training", 1 - spent or 1, hidden=not (screen.is_terminal or screen.is_jupyter)) as advance:

            def show(record: Record) -> None:
                nonlocal spent, latest
                title = f"round {record['round']}/{settings.rounds}"
                measured = f"  val {metric} {_score(metric, record[f'val_{metric}'])}" if "val_loss" in record else ""
                latest = measured or latest
                before = spent
                spent = settings.spent(record)
                if screen.is_terminal or screen.is_jupyter:
                    advance(spent - before, title + latest)
                else:
                    screen.print(
                        f"{title}  {record['sim_seconds']:.1f} simulated s  accepted {record['accepted']}  "
                        f"dropped {record['dropped']}  loss {number(record['train_loss'])}{measured}"
                    )

            yield show

    def finish(self, settings: Settings, folder: RunFolder) -> None:
        result = folder.read("result.json")
        rows = {"validation": (result, "val"), "test": (result, "test")}
        rows[f"test at best round ({result['best_round']})"] = (result, "best_test")
        about = folder.about()
        if about.get("local_tensors") == []:
            rows["test, clients' own models"] = (result, "test_client")
        sites = folder.read("details.json").get("sites", {})
        for site, scores in largest_sites(sites, _SITES_SHOWN).items():
            rows[f"test at {site}"] = (scores, "test")
        console().print()
        metrics = about["metrics"]  # The settings may still leave the task to the data.
        show_table(
            ["", *(_SHORT_TITLES.get(metric) or metric_name(metric) for metric in metrics)],
            [[name, *(number(row.get(f"{key}_{metric}")) for metric in metrics)] for name, (row, key) in rows.items()],
        )
        pairs = {}
        if len(sites) > _SITES_SHOWN:
            pairs["Sites"] = f"these are the {_SITES_SHOWN} largest, and details.json has all {len(sites):,}"
        if about.get("local_tensors"):
            pairs["Models"] = "each row is scored by its client's own model, which is in personal/"
        main = next(iter(metrics))
        if (worst := result.get(WORST_TENTH + main)) is not None:
            pairs["Worst tenth"] = f"{number(worst)} {metric_name(main)} on their own test rows; see clients.csv"
        if "epsilon" in result:
            pairs["Privacy"] = privacy_text(result, about["privacy"], getattr(settings.privacy, "repeatable", False))
        if "bad_weight" in result:
            backdoor = f"; the backdoor works on {result['test_backdoor']:.1%}" if result.get("test_backdoor") else ""
            pairs["Attack"] = f"the bad clients got {result['bad_weight']:.1%} of the weight{backdoor}"
        pairs |= {
            "Time": "{rounds} rounds, {sim_seconds:,.1f} simulated s, {wall_seconds:.1f} s".format_map(result),
            "Traffic": f"{byte_size(result['bytes_up'])} up, {byte_size(result['bytes_down'])} down",
            "Output": str(folder.path),
        }
        if result["mlflow_run_id"]:
            pairs["MLflow"] = f"run {result['mlflow_run_id']} in {places.redact(str(settings.tracking.uri))}"
        show_pairs(pairs)
        super().finish(settings, folder)


def number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.3g}" if 0 < abs(value) < 1e-3 or abs(value) >= 1e5 else f"{value:.4f}"


def _score(metric: str, value: float | None) -> str:
    return f"{value:.1%}" if metric.removeprefix(BY_CLIENT) == "accuracy" and value is not None else number(value)


def summary(experiment: Experiment, dataset: Dataset) -> dict[str, str]:
    settings = experiment.settings
    sizes = experiment.roster.sizes
    layout = experiment.layout
    lora = f", LoRA of rank {settings.lora.rank}" if settings.lora else ""
    kind = experiment.model.outputs
    outputs = "" if kind == "logits" else f"; its {kind} gives probabilities, which are read back as logits"
    further = {name: part for name, part in settings.parts().items() if name not in (*_PARTS, "task", "partition")}
    return {
        **dataset.summary(settings.data.name),
        "Clients": f"{len(sizes):,} of {sizes.min():,} to {sizes.max():,} {dataset.noun}, {settings.cohort:,} a round",
        "Partition": describe(settings.partition),
        "Model": f"{settings.model.name}{lora}: {layout.trainable:,} trainable parameters{outputs}",
        "Loss": without_folders(settings.task.loss or settings.task.kind),
        "Local": _changed(settings.local, "epochs", "batch_size", "lr"),
        **{name.capitalize(): describe(getattr(settings, name)) for name in _PARTS},
        **{name.capitalize(): describe(part) for name, part in further.items() if part.kind != choices()[name].default},
        **_planned_privacy(experiment),
    }


def _planned_privacy(experiment: Experiment) -> dict[str, str]:
    accountant = experiment.accountant
    privacy = experiment.settings.privacy
    if accountant is None or not isinstance(privacy, Private):
        return {}
    epsilon = accountant.epsilon(budget.planned_steps(experiment))
    spent = {"epsilon": epsilon, "delta": accountant.delta, "noise": accountant.noise}
    text = f"by the last round, {privacy_text(spent, privacy.kind, privacy.repeatable)}"
    if isinstance(privacy, ClientLevel) and not budget.gains_from_sampling(experiment):
        text += " Secure rounds may be void here, so sampling gains nothing, and a client's presence is not hidden."
    sizes = experiment.roster.sizes
    if accountant.delta * (len(sizes) if isinstance(privacy, ClientLevel) else sizes.max()) >= 1:
        text += f" δ is so large that a whole {privacy.kind} could be given away. Lower privacy.delta."
    return {"Spends": text}


_PARTS = ("algorithm", "weighting", "server", "schedule", "compression", "devices")


def describe(part: Part) -> str:
    numbers = [key for key in ("alpha", "mu", "q", "mixing", "buffer", "fraction") if key in type(part).model_fields]
    details = _changed(part, "kind", *numbers).removeprefix(f"kind {part.kind}").removeprefix(", ")
    return f"{part.kind} ({details})" if details else part.kind


def _changed(section: Any, *always: str) -> str:
    """The keys that are not at their defaults, and those always worth showing."""
    shown = set(always) | section.model_dump(exclude_defaults=True).keys()
    return ", ".join(f"{key} {value}" for key, value in section if key in shown and value is not None)
