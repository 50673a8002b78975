"""The `model` and `lora` sections of the settings."""

from typing import Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    model_validator,
)

from fedray.base import hub, references
from fedray.base.errors import suggest
from fedray.base.parts import BadKey, Need, Section, Side
from fedray.data.settings import InputKind, TaskKind

MODELS = ("cnn", "mlp", "linear", "lenet", "resnet18", "resnet50", "unet", "lstm")
OutputKind = Literal["logits", "sigmoid", "softmax"]
"""A model gives logits, or probabilities that are named here for the function that made them."""


def suited_models(inputs: InputKind, task: TaskKind) -> tuple[str, ...]:
    """List the models that can be named for some data. The first is the default."""
    if task == "segmentation":
        return ("unet",)
    return {
        "images": ("cnn", "mlp", "linear", "lenet", "resnet18", "resnet50", "timm/NAME"),
        "table": ("mlp", "linear"),
        "text": ("lstm", "hf/NAME"),
    }[inputs]


class Model(Section):
    """What is trained."""

    name: str = Field(
        "cnn",
        description=f"{', '.join(MODELS)}, `timm/NAME`, `hf/NAME` or `module:function`. "
        "The default is unet for masks, mlp for a table, and lstm for text.",
    )
    pretrained: bool = Field(False, description="Start a ResNet or a timm model from the Hugging Face hub's weights.")
    input_size: Side | None = Field(None, description="Resize each batch to this side before the model sees it.")
    weights: str | None = Field(None, description="Start from this `.safetensors` state dict.")
    norm: Literal["batch", "group"] = Field(
        "batch", description="`group` puts GroupNorm in place of BatchNorm. The default under privacy."
    )
    stem: Literal["standard", "small"] = Field("standard", description="`small`: a ResNet's 3×3 stem, no max-pool.")

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained or hub.is_named(self.name)

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        is_on_hub = self.name.startswith("timm/") or hub.is_named(self.name)
        if not (self.name in MODELS or is_on_hub or references.is_reference(self.name)):
            raise BadKey(
                "name", f"unknown model {self.name!r}. {suggest(self.name, [*MODELS, 'timm/NAME', 'hf/NAME'])}"
            )
        resnet = self.name in ("resnet18", "resnet50")
        if self.pretrained and not (resnet or is_on_hub):
            raise BadKey("pretrained", f"{self.name} has no pretrained weights. Use resnet18, or set model.weights.")
        if self.stem == "small" and (self.pretrained or not resnet):
            raise BadKey("stem", "only a resnet18 or resnet50 that is not pretrained has a small stem. Remove it.")
        if self.norm == "group" and self.pretrained:
            raise BadKey("norm", "pretrained weights need their BatchNorm. Remove it; lora freezes the statistics.")
        return self


class Lora(Section):
    """Train only low-rank adapters and the classifier head (Hu et al., 2022). Absent: train the whole model."""

    rank: int = Field(8, ge=1, le=1024, description="The rank r.")
    alpha: PositiveFloat | None = Field(None, description="Adapters are scaled by alpha / r. Default: r.")
    freeze_a: bool = Field(False, description="Train and send only B (Sun et al., 2024).")
    targets: list[str] | None = Field(None, description="Ends of layer names. Default: all that can be, but the head.")
    aggregate: Literal["mean", "exact"] = Field(
        "mean", description="`exact` also moves the base, so that the products B A are averaged (Singhal et al., 2025)."
    )

    @property
    def is_exact(self) -> bool:
        return self.aggregate == "exact"

    @model_validator(mode="after")
    def _is_not_exact_already(self) -> Self:
        if self.is_exact and self.freeze_a:
            raise BadKey("aggregate", "with freeze_a the mean is exact already. Remove one of the two.")
        return self

    def needs(self) -> set[Need]:
        if not self.is_exact:
            return set()
        return {Need.ROUNDS, Need.SINGLE_UPDATES, Need.SHARED_MODEL, Need.READS_UPDATES, Need.MORE_THAN_A_SUM}

    def forbids(self) -> dict[Need, str]:
        reason = "lora.aggregate exact would undo that. Use lora.aggregate=mean."
        return dict.fromkeys((Need.SERVER_STEP, Need.DIRECTION), reason) if self.is_exact else {}
