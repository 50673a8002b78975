"""A recipe is built into a module, and into the preprocessing that the module expects."""

import difflib
import inspect
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedray.base import hub
from fedray.base.determinism import seeded
from fedray.base.errors import InputError
from fedray.base.randomness import stream
from fedray.models import catalogue
from fedray.models.python_state import Reachable
from fedray.models.recipe import Recipe
from fedray.models.tensors import trainable_state

HUB_RESNETS = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}


@dataclass(frozen=True)
class Preprocessing:
    """This is what happens to images, once scaled to −1…1, on their way into the model. Other inputs have no size."""

    size: tuple[int, ...]
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """The mean and the deviation are a pretrained model's own statistics, for pixels from 0 to 1."""
    three_channels: bool = False
    """A pretrained model takes a grey image as three equal channels."""

    def __call__(self, images: Tensor) -> Tensor:
        """The images are samples × channels × (depth ×) height × width."""
        if self.size and images.shape[2:] != self.size:
            flat = len(self.size) == 2
            images = functional.interpolate(images, self.size, mode="bilinear" if flat else "trilinear", antialias=flat)
        if self.mean:
            mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
            images = ((images + 1) / 2 - mean) / std
        if self.three_channels and images.shape[1] == 1:
            images = images.repeat(1, 3, 1, 1)
        return images

    def about(self, own_shape: tuple[int, ...]) -> dict[str, Any]:
        """Say in `model.json` how an image of the data's own shape becomes the model's input."""
        *own_size, channels = own_shape
        resizing = "bilinear, antialiased" if len(self.size) == 2 else "trilinear"
        return {
            "input_shape": [3 if self.three_channels else channels, *self.size],
            "resizing": None if tuple(own_size) == self.size else resizing,
            "mean": self.mean or None,
            "std": self.std or None,
        }


def build(recipe: Recipe) -> tuple[nn.Module, Preprocessing]:
    """Build the model before any LoRA. The same recipe gives the same weights."""
    spec = recipe.model
    *own_size, channels = recipe.shape
    side = spec.input_size or (28 if spec.name == "lenet" and min(own_size) < 12 else None)
    size = (side,) * len(own_size) if side else tuple(own_size)
    preprocessing = Preprocessing(size if recipe.inputs == "images" else ())
    with seeded(stream(recipe.seed, "model")):
        if recipe.factory is not None:
            module = _from_factory(recipe, channels)
        elif hub.is_named(spec.name):
            module = _from_transformers(recipe)
        elif spec.name == "lstm":
            module = catalogue.Lstm(channels, recipe.classes, each_token=recipe.task == "language")
        elif spec.pretrained or spec.name.startswith("timm/"):
            module, preprocessing = _from_timm(recipe, size)
        elif spec.name in HUB_RESNETS:
            module = catalogue.resnet(spec.name, channels, recipe.classes, len(size), spec.stem == "small")
        else:
            module = catalogue.SMALL_MODELS[spec.name](channels, recipe.classes, size)
        if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
            with torch.no_grad():
                module.eval()(
                    torch.ones(2, *size).long() if recipe.inputs == "text" else torch.zeros(2, channels, *size)
                )
    if spec.norm == "group":
        catalogue.use_group_norm(module)
    if recipe.start is not None:
        load(module, recipe.start, str(spec.weights))
    return module, preprocessing


def _from_factory(recipe: Recipe, channels: int) -> nn.Module:
    factory = recipe.unpacked_factory()
    if _holds_tensors(factory):  # It may hand out the user's own layers, which training would overwrite.
        factory = recipe.copied_factory()
    try:
        if isinstance(factory, nn.Module):
            raise TypeError
        inspect.signature(factory).bind(channels=channels, classes=recipe.classes)
    except TypeError:
        raise InputError(
            f"model.name: {recipe.model.name} must be a function that takes channels= and classes=."
        ) from None
    module = factory(channels=channels, classes=recipe.classes)
    if not isinstance(module, nn.Module):
        raise InputError(f"model.name: {recipe.model.name} must return an nn.Module, not {type(module).__name__}.")
    return module


def _holds_tensors(factory: Any) -> bool:
    reachable = Reachable([factory], follows_code=True, seen=set(), follows_constructors=True)
    return bool(reachable.tensors or reachable.unwatchable)


def _from_transformers(recipe: Recipe) -> nn.Module:
    """A classifier gets a new head, unless the model has one with as many outputs."""
    name = recipe.model.name
    options = {"dtype": torch.float32, "use_safetensors": True}
    if recipe.task == "language":
        module = hub.load_model("AutoModelForCausalLM", name, **options)
    else:
        options |= {"num_labels": recipe.classes, "ignore_mismatched_sizes": True}
        module = hub.load_model("AutoModelForSequenceClassification", name, **options)
    config = module.config
    config.use_cache = False
    if getattr(config, "pad_token_id", None) is None:  # A causal classifier finds each text's last token by it.
        ends = getattr(config, "eos_token_id", None) or 0
        config.pad_token_id = ends[0] if isinstance(ends, list) else ends
    if (known := module.get_input_embeddings().num_embeddings) < recipe.shape[-1]:
        raise InputError(f"data.tokenizer: it has {recipe.shape[-1]:,} tokens, and {name} knows {known:,}. Remove it.")
    return module


def _from_timm(recipe: Recipe, size: tuple[int, ...]) -> tuple[nn.Module, Preprocessing]:
    import timm

    spec = recipe.model
    channels = recipe.shape[-1]
    name = HUB_RESNETS.get(spec.name, spec.name.removeprefix("timm/"))
    if not timm.is_model(name):
        near = difflib.get_close_matches(name, timm.list_models(), n=1, cutoff=0)
        raise InputError(f"model.name: timm has no model {name}. Did you mean timm/{near[0]}?")
    if len(size) != 2 or (spec.pretrained and channels not in (1, 3)):
        raise InputError(f"model.name: {spec.name} cannot take images of shape {recipe.shape}. Use cnn.")
    try:
        config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise InputError(f"model.name: {error}") from None
    options: dict[str, object] = {"num_classes": recipe.classes} | ({} if spec.pretrained else {"in_chans": channels})
    if config.fixed_input_size:
        size = tuple(config.input_size[1:]) if spec.pretrained and spec.input_size is None else size
        options["img_size"] = size
    try:
        module = timm.create_model(name, pretrained=spec.pretrained and recipe.start is None, **options)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"model.name: could not get {name} ({' '.join(str(error).split())[:200]}). If the Hugging Face hub is out "
            "of reach, fill its cache on another machine and point HF_HOME at it."
        ) from None
    if spec.pretrained and not recipe.normalised:
        return module, Preprocessing(size, tuple(config.mean), tuple(config.std), three_channels=True)
    return module, Preprocessing(size, three_channels=spec.pretrained)


def load(module: nn.Module, content: bytes, path: str, only_trainable: bool = False) -> None:
    try:
        state = safetensors.torch.load(content)
    except safetensors.SafetensorError:
        raise InputError(
            f"model.weights: {path} is not a whole safetensors file. Pickled checkpoints are never opened: "
            "save the state dict with safetensors.torch.save_file."
        ) from None
    wanted = trainable_state(module) if only_trainable else module.state_dict()
    for name in [*wanted, *state]:
        found, needed = (tuple(tensors[name].shape) if name in tensors else "absent" for tensors in (state, wanted))
        if found != needed and not name.endswith("num_batches_tracked"):
            raise InputError(f"model.weights: {name} is {found} in {path}, but {needed} in the model. Match the two.")
        if name in state and state[name].isnan().any():
            raise InputError(f"model.weights: {name} holds NaN in {path}. Use other weights.")
    module.load_state_dict(state, strict=False)
