"""A model is called here, and whatever it returns is read as one logit for each class."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedray.base.errors import InputError
from fedray.models.recipe import Recipe
from fedray.models.settings import OutputKind

_SMALLEST_PROBABILITY = 1e-30
_KINDS: dict[str, OutputKind] = {"Sigmoid": "sigmoid", "Softmax": "softmax"}
_RESHAPINGS = ("View", "UnsafeView", "Squeeze", "Unsqueeze", "ReshapeAlias", "Clone", "ToCopy")


def called(module: nn.Module, inputs: Tensor) -> Tensor:
    """Give a model's main output. Tokens below 0 are padding: a Hugging Face model gets a mask, and any other a 0."""
    if inputs.is_floating_point():
        return main_output(module(inputs))
    is_real = inputs >= 0
    if not hasattr(module, "get_input_embeddings"):
        return main_output(module(inputs * is_real))
    padding = getattr(module.config, "pad_token_id", None) or 0
    return main_output(module(input_ids=inputs.where(is_real, padding), attention_mask=is_real.long()))


def read(output: Tensor, recipe: Recipe, kind: OutputKind) -> Tensor:
    """Give one model's logits, in the shape that its task has for them."""
    if recipe.task == "segmentation":
        return as_logits(output.movedim(1, -1), recipe.classes, kind).movedim(-1, 1)
    return as_logits(output if recipe.task == "language" else output.reshape(len(output), -1), recipe.classes, kind)


def main_output(result: Any) -> Tensor:
    """Auxiliary heads, features and attention maps come after the main output, and are left out."""
    if hasattr(result, "logits"):
        result = result.logits
    elif isinstance(result, Mapping) and "logits" in result:
        result = result["logits"]
    elif isinstance(result, tuple | list) and result:
        result = result[0]
    if not isinstance(result, Tensor):
        raise InputError(
            f"model.name: the model gives a {type(result).__name__}. It must give a tensor of logits, "
            "a tuple that starts with one, or an object or dictionary with `logits`."
        )
    return result


def kind_of(output: Tensor) -> OutputKind:
    """Tell probabilities from logits by the last function in the output's autograd graph."""
    node = output.grad_fn
    while node is not None and node.name().partition("Backward")[0] in _RESHAPINGS:
        node = node.next_functions[0][0]
    return "logits" if node is None else _KINDS.get(node.name().partition("Backward")[0], "logits")


def as_logits(outputs: Tensor, classes: int, kind: OutputKind) -> Tensor:
    """The last axis of `outputs` has an entry for each class, or one entry that speaks for the second of two."""
    outputs = outputs.float()
    if kind == "softmax":
        outputs = _log(outputs)
    elif kind == "sigmoid":
        outputs = _log(outputs) - _log(1 - outputs)
    if outputs.shape[-1] == 1 and classes == 2:
        return torch.cat([torch.zeros_like(outputs), outputs], dim=-1)
    return outputs


def _log(probabilities: Tensor) -> Tensor:
    return (probabilities + _SMALLEST_PROBABILITY).log()
