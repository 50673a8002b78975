"""The ways in which a command can end badly."""

import contextlib
import difflib
import errno
import sqlite3
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class InputError(ValueError):
    """A setting or a file is wrong. The message names it and the fix. The command exits with 2."""


class RunError(RuntimeError):
    """The input was good, but the run could not finish. The command exits with 1."""


class TrainingFailed(RunError):
    """Training diverged or accepted nothing. The same settings would fail in the same way."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def disk_full_error(folder: Path | None = None) -> RunError:
    place = f" at {folder}" if folder else ""
    return RunError(f"The disk is full{place}. What was saved before is whole: make room, then resume or start again.")


def system_error(error: BaseException) -> BaseException | None:
    """Find what the network, the disk or SQLite said, which libraries bury under many words of their own."""
    inner = error.__cause__ or error.__context__
    deepest = system_error(inner) if inner else None
    return deepest or (error if isinstance(error, OSError | sqlite3.Error) else None)


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Turn any other exception into a `RunError` that can cross processes with its traceback."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        # PyTorch's error is known by its name, since this module must not import PyTorch.
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            raise RunError(
                f"Out of memory ({str(error)[:200]}). Lower runtime.stack, local.batch_size or weighting.batch_size, "
                "or run fewer actors on each device with runtime.actors and runtime.gpus_per_actor."
            ) from error
        if is_disk_full(error):
            raise disk_full_error() from error
        raise RunError(traceback.format_exc().strip()) from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or all of them when none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"The choices are {', '.join(choices)}."
