"""From a recipe to a module, and to the preprocessing that it expects."""

import difflib
import inspect
import pickle
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedray.base.determinism import seeded
from fedray.base.errors import InputError
from fedray.base.randomness import stream
from fedray.models import catalogue
from fedray.models.recipe import Recipe

HUB_RESNETS = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}


@dataclass(frozen=True)
class Preprocessing:
    """What happens to images, once scaled to −1…1, on their way into the model."""

    size: tuple[int, ...]
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """A pretrained model's own statistics, for pixels from 0 to 1."""

    def __call__(self, images: Tensor) -> Tensor:
        """Takes and gives samples × channels × (depth ×) height × width."""
        if images.shape[2:] != self.size:
            flat = len(self.size) == 2
            images = functional.interpolate(images, self.size, mode="bilinear" if flat else "trilinear", antialias=flat)
        if self.mean:
            mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
            images = ((images + 1) / 2 - mean) / std
        return images


def build(recipe: Recipe) -> tuple[nn.Module, Preprocessing]:
    """The plain model, before any LoRA. The same recipe gives the same weights."""
    spec, (*own_size, channels) = recipe.model, recipe.image_shape
    side = spec.input_size or (28 if spec.name == "lenet" and min(own_size) < 12 else None)
    size = (side,) * len(own_size) if side else tuple(own_size)
    preprocessing = Preprocessing(size)
    with seeded(stream(recipe.seed, "model")):
        if recipe.factory is not None:
            module = _from_factory(recipe, channels)
        elif spec.pretrained or spec.name.startswith("timm/"):
            module, preprocessing = _from_timm(recipe, size)
        elif spec.name in HUB_RESNETS:
            module = catalogue.resnet(spec.name, channels, recipe.classes, len(size), spec.stem == "small")
        else:
            module = getattr(catalogue, spec.name)(channels, recipe.classes, size)
        if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
            with torch.no_grad():
                module.eval()(torch.zeros(2, channels, *size))
    if spec.norm == "group":
        catalogue.use_group_norm(module)
    if recipe.start is not None:
        _load(module, recipe.start, str(spec.weights))
    return module, preprocessing


def _from_factory(recipe: Recipe, channels: int) -> nn.Module:
    assert recipe.factory
    factory = pickle.loads(recipe.factory)  # Packed by this run's driver from live code, never read from a file.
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


def _from_timm(recipe: Recipe, size: tuple[int, ...]) -> tuple[nn.Module, Preprocessing]:
    import timm

    spec, channels = recipe.model, recipe.image_shape[-1]
    name = HUB_RESNETS.get(spec.name, spec.name.removeprefix("timm/"))
    if not timm.is_model(name):
        near = difflib.get_close_matches(name, timm.list_models(), n=1, cutoff=0)
        raise InputError(f"model.name: timm has no model {name}. Did you mean timm/{near[0]}?")
    if len(size) != 2 or (spec.pretrained and channels not in (1, 3)):
        raise InputError(f"model.name: {spec.name} cannot take images of shape {recipe.image_shape}. Use cnn.")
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
    return module, Preprocessing(size, tuple(config.mean), tuple(config.std)) if spec.pretrained else Preprocessing(
        size
    )


def _load(module: nn.Module, content: bytes, path: str) -> None:
    try:
        state = safetensors.torch.load(content)
    except safetensors.SafetensorError:
        raise InputError(
            f"model.weights: {path} is not a whole safetensors file. Pickled checkpoints are never opened: "
            "save the state dict with safetensors.torch.save_file."
        ) from None
    wanted = module.state_dict()
    for name in [*wanted, *state]:
        found, needed = (tuple(tensors[name].shape) if name in tensors else "absent" for tensors in (state, wanted))
        if found != needed and not name.endswith("num_batches_tracked"):
            raise InputError(f"model.weights: {name} is {found} in {path}, but {needed} in the model. Match the two.")
        if name in state and state[name].isnan().any():
            raise InputError(f"model.weights: {name} holds NaN in {path}. Use other weights.")
    module.load_state_dict(state, strict=False)
