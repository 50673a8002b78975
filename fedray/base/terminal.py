"""What users see while they wait: bars in a terminal, and plain lines in a log."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.markup import escape


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def warn(message: str) -> None:
    console(stderr=True).print(f"Warning: {message}")


@contextlib.contextmanager
def progress_bar(title: str, total: float | None, hidden: bool = False) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount, note="")`. Outside a terminal nothing is drawn."""
    from rich import progress

    screen = console()
    if not screen.is_terminal:  # With the output sent to a file, the user may still be watching.
        screen = console(stderr=True)
    columns = ["{task.description}", progress.BarColumn(), progress.TaskProgressColumn()]
    columns += ["{task.fields[note]}", progress.TimeRemainingColumn(), "left"]
    hidden = hidden or not (screen.is_terminal or screen.is_jupyter)
    with progress.Progress(*columns, console=screen, transient=True, disable=hidden, refresh_per_second=4) as bar:  # type: ignore[arg-type]
        task = bar.add_task(escape(title), total=total, note="")
        yield lambda amount, note="": bar.update(task, advance=amount, note=escape(note))


def show_pairs(pairs: Mapping[str, str]) -> None:
    width = max(map(len, pairs))
    for name, value in pairs.items():
        console().print(f"{name:<{width}}  {value}")


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich import box
    from rich.table import Table

    screen = console()
    table = Table(*header, box=box.SIMPLE_HEAD if screen.is_terminal else None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    if not screen.is_terminal:
        screen.width = 400
    screen.print(table, soft_wrap=False)


def byte_size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))
