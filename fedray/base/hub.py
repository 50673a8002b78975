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
    import safetensors
    import transformers

    with _quiet():
        try:
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(name.removeprefix(PREFIX), trust_remote_code=False, **options)
        except safetensors.SafetensorError as error:
            raise InputError(f"The weights of {name} are not a whole file ({error}). Download them again.") from None
        except (OSError, ValueError) as error:
            raise InputError(
                f"Could not load {name} ({' '.join(str(error).split())[:300]}). If the Hugging Face hub is out of "
                "reach, save the model on another machine and name its folder, as in hf/models/bert."
            ) from None


def load_model(auto_class: str, name: str, **options: Any) -> Any:
    """Load a model, and name in its `new_weights` those that its files lack. Only a classifier's head may be new."""
    model, report = load(auto_class, name, output_loading_info=True, **options)
    model.new_weights = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    base = f"{model.base_model_prefix}."
    for key in model.new_weights:
        is_in_head = not key.startswith(base) or key.startswith(f"{base}pooler.")
        if model.can_generate() or not is_in_head:
            raise InputError(
                f"The weights of {name} lack {key}, or have it in another shape, so it would be random. "
                f"Name a model that was saved whole, as a {type(model).__name__} can load it."
            )
    return model


def load_tokenizer(name: str) -> Any:
    """Where a folder has no tokenizer, transformers makes an empty one, to which every word is unknown."""
    tokenizer = load("AutoTokenizer", name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer. Save one beside the model, or name one in data.tokenizer.")
    return tokenizer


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
