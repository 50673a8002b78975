"""`hf/NAME` and `hf/FOLDER` name a Hugging Face model. Its code is never run, and its pickles are never opened."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from fedray.base.errors import InputError

PREFIX = "hf/"


def is_named(name: str) -> bool:
    return name.startswith(PREFIX)


def load(auto_class: str, name: str, **options: Any) -> Any:
    """Load a model, a tokenizer or a configuration with one of transformers' `Auto` classes."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers

    with _quiet():
        try:
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(name.removeprefix(PREFIX), trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Could not load {name} ({' '.join(str(error).split())[:300]}). If the Hugging Face hub is out of "
                "reach, save the model on another machine and name its folder, as in hf/models/bert."
            ) from None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A new head is expected, and needs no report."""
    from transformers.utils import logging

    with contextlib.ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
