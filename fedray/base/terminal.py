"""What users see while they wait: bars in a terminal, and plain lines in a log."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.markup import escape


class _LastingConsole(Console):
    """When the reader of a pipe goes away, as `head` does, the rest of the output is dropped and the work goes on."""

    def on_broken_pipe(self) -> None:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.file.fileno())


def console(stderr: bool = False) -> Console:
    """Return a console that prints text as it is. Use it in place of `print`, which fails on a closed pipe."""
    return _LastingConsole(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def warn(message: str) -> None:
    console(stderr=True).print(f"Warning: {message}")


@contextlib.contextmanager
def progress_bar(title: str, total: float | None, hidden: bool = False) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount, note="")`. Outside a terminal nothing is drawn."""
    from rich import progress

    screen = console()
    if not screen.is_terminal:  # With the output sent to a file, the user may still be watching.
        screen = console(stderr=True)
    bar = progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        "{task.fields[note]}",
        progress.TimeRemainingColumn(),
        "left",
        console=screen,
        transient=True,
        disable=hidden or not (screen.is_terminal or screen.is_jupyter),
        refresh_per_second=4,
    )
    with bar:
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
        screen.width = 400  # A log has no edge at which to wrap.
    screen.print(table, soft_wrap=False)


def byte_size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))
