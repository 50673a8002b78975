"""The command line."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import fedray
from fedray.base.errors import InputError, RunError, disk_full_error, is_disk_full

app = typer.Typer(
    help="Federated learning on Ray. Settings come from a YAML file, from key=value words, or both.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Words = Annotated[list[str] | None, typer.Argument(metavar="[CONFIG.yaml] [key=value ...]", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", show_default=False)]
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR")]
PlanPage = Annotated[Path, typer.Option(help="Where the heat map and the timeline are drawn.")]


def _parsed(words: list[str] | None) -> dict[str, Any]:
    from fedray.settings.trees import parse_overrides

    return parse_overrides(words or [])


def _file_and_overrides(words: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    if words and ("=" not in words[0] or Path(words[0]).is_file()):
        return words[0], _parsed(words[1:])
    return None, _parsed(words)


@app.command()
def run(words: Words = None) -> None:
    """Train one model. With no arguments: the built-in default, offline."""
    fedray.run(*_file_and_overrides(words))


@app.command()
def plan(words: Words = None, report: PlanPage = Path("runs/plan.html")) -> None:
    """Show the partition, who is dropped, simulated time and bytes, without training."""
    from fedray.base.places import lasting
    from fedray.base.terminal import console

    planned = fedray.plan(*_file_and_overrides(words))
    planned.show()
    console().print(f"\nHeat map and timeline: {planned.write_page(lasting(report))}")


@app.command()
def resume(folder: RunDir, words: Overrides = None) -> None:
    """Continue a stopped run. A larger rounds= extends a finished one."""
    fedray.resume(folder, _parsed(words))


@app.command()
def compare(file: Annotated[Path, typer.Argument(metavar="PLAN.yaml")], words: Overrides = None) -> None:
    """Run methods × grid × seeds, with statistics. Run it again to finish what is missing."""
    if failed := fedray.compare(file, _parsed(words)).failed:
        raise RunError(f"{failed} runs failed: see the status and error columns of runs.csv.")


@app.command()
def tune(file: Annotated[Path, typer.Argument(metavar="STUDY.yaml")], words: Overrides = None) -> None:
    """Search settings with Optuna. Run it again to finish what is missing."""
    fedray.tune(file, _parsed(words))


@app.command()
def predict(
    folder: RunDir,
    inputs: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A file, a folder or a table, as the run trained on.")
    ],
    best: Annotated[bool, typer.Option("--best", help="Use the model of the best round, not of the last.")] = False,
    client: Annotated[str | None, typer.Option(metavar="NAME", help="Use this site's or client's own model.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="Where a segmentation's masks go.")] = None,
) -> None:
    """Print a run's model's predictions, as CSV."""
    from fedray.reports.tables import as_csv

    sys.stdout.write(as_csv(fedray.predict(folder, inputs, best=best, client=client, output=output)))


@app.command()
def report(folder: RunDir) -> None:
    """Draw a run's report.html, which runs inside studies and comparisons leave out."""
    from fedray.reports.run import write_report
    from fedray.storage.folder import RunFolder

    print(write_report(RunFolder(folder)))


@app.command()
def sync(folder: RunDir, words: Overrides = None) -> None:
    """Log to MLflow whatever it lacks of a run, however long the uploads take."""
    fedray.sync(folder, _parsed(words))
    print(f"MLflow has all of {folder}.")


@app.command()
def ui(words: Words = None, port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Serve the MLflow UI, on this machine only, for the store that runs log to."""
    from fedray.settings import loading
    from fedray.tracking.ui import serve

    tracking = loading.load(*_file_and_overrides(words)).tracking
    serve(tracking.uri, tracking.experiment, port)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM stops a run as Ctrl-C does.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="fedray")
    except (InputError, RunError) as error:
        _exit_with(error)
    except OSError as error:
        # Libraries write too, in the temporary folder for instance, and a log may lie on the same disk.
        if not is_disk_full(error):
            raise
        _exit_with(disk_full_error(Path(error.filename).parent if error.filename else None))


def _exit_with(error: InputError | RunError) -> NoReturn:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(2 if isinstance(error, InputError) else 1)
