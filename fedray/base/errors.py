"""The ways in which a command can end badly."""

import contextlib
import difflib
import errno
import traceback
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """A setting or a file is wrong. The message names it and the fix. Exit status 2."""


class RunError(RuntimeError):
    """Good input, but the run could not finish. Exit status 1."""


class TrainingFailed(RunError):
    """Training diverged or accepted nothing. The same settings would fail in the same way."""


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Turn any other exception into a `RunError` that can cross processes with its traceback."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            raise RunError(
                f"Out of memory ({str(error)[:200]}). Lower runtime.stack, local.batch_size or weighting.batch_size, "
                "or run fewer actors on each device with runtime.actors and runtime.gpus_per_actor."
            ) from error
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError("The disk is full. The last checkpoint is whole: make room, then resume.") from error
        raise RunError(traceback.format_exc().strip()) from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"The choices are {', '.join(choices)}."
