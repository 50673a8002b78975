"""Whatever the accelerator does not know to be right ends in one exception, and the plain trainer takes over."""

import contextlib
import re
from collections.abc import Iterator

import torch


class Unsupported(Exception):
    """The message says what the model does, and may call the model "it"."""

    @property
    def reason(self) -> str:
        """This completes "The plain trainer runs, since …"."""
        return re.sub(r"^it(s?)\b", lambda match: "the model's" if match[1] else "the model", str(self))


@contextlib.contextmanager
def failing_safe() -> Iterator[None]:
    """Any failure may be the accelerator's own. If it is the model's, the plain trainer will raise it again."""
    try:
        yield
    except (Unsupported, MemoryError, torch.OutOfMemoryError):
        raise  # Falling back for want of memory would make a run's bytes depend on the machine.
    except Exception as error:
        if isinstance(error.__cause__, Unsupported):  # PyTorch wraps what is raised inside an autograd.Function.
            raise error.__cause__ from None
        first_line = str(error).partition("\n")[0][:120]
        raise Unsupported(f"it fails in the accelerator's form ({type(error).__name__}: {first_line})") from error
