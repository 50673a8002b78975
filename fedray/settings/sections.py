"""The sections of the settings that have no `kind`."""

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedray import references
from fedray.errors import suggest
from fedray.parts import BadKey, Decay, Section, Share, one_of

MODELS = ("cnn", "mlp", "lenet", "resnet18", "resnet50")
Side = Annotated[int, Field(ge=1, le=2048)]


class Stop(Section):
    """The run ends with the first round that meets any of these, or with the last of `rounds`."""

    sim_seconds: PositiveFloat | None = Field(None, description="A budget of simulated time.")
    val_accuracy: Share | None = Field(None, description="A target for accuracy on the selection half.")


class Data(Section):
    """Where the images come from."""

    name: str = Field("digits", description="A named set, an `.npz`, a folder, a CSV or `module:function`.")
    root: str | None = Field(None, description="Where named sets are kept: `FEDRAY_DATA`, else `~/.medmnist`.")
    size: Side | None = Field(None, description="Side in pixels. MedMNIST: 28, 64, 128 or 224. Others are resized.")


class Model(Section):
    """What is trained."""

    name: str = Field("cnn", description=f"{', '.join(MODELS)}, `timm/NAME` or `module:function`.")
    pretrained: bool = Field(False, description="Start a ResNet or a timm model from the Hugging Face hub's weights.")
    input_size: Side | None = Field(None, description="Resize each batch to this side before the model sees it.")
    weights: str | None = Field(None, description="Start from this `.safetensors` state dict.")
    norm: Literal["batch", "group"] = Field("batch", description="`group` puts GroupNorm in place of BatchNorm.")
    stem: Literal["standard", "small"] = Field("standard", description="`small`: a ResNet's 3×3 stem, no max-pool.")

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        hub = self.name.startswith("timm/")
        if not (self.name in MODELS or hub or references.is_reference(self.name)):
            raise BadKey("name", f"unknown model {self.name!r}. {suggest(self.name, [*MODELS, 'timm/NAME'])}")
        resnet = self.name in ("resnet18", "resnet50")
        if self.pretrained and not (resnet or hub):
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


class Local(Section):
    """How a client trains."""

    epochs: PositiveInt | None = Field(None, description="E, the passes over a client's data; 1 unless `steps` is set.")
    steps: PositiveInt | None = Field(None, description="A fixed number of steps instead of epochs.")
    batch_size: PositiveInt = Field(32, description="Samples in a step. The last batch of an epoch may be short.")
    lr: PositiveFloat = Field(0.05, description="The learning rate; with adamw try 0.001.")
    optimizer: Literal["sgd", "adamw"] = Field("sgd", description="It starts afresh in every job.")
    momentum: Decay = Field(0.0, description="SGD's momentum.")
    weight_decay: NonNegativeFloat = Field(0.0, description="Added to SGD's gradient; decoupled under adamw.")
    lr_schedule: Literal["constant", "cosine"] = Field("constant", description="`cosine` falls to 0 over `rounds`.")
    lr_decay: Share = Field(1.0, description="Each round multiplies the rate by this.")
    clip: PositiveFloat | None = Field(None, description="Limit the L2 norm of the loss's gradient.")
    flip: bool = Field(False, description="Mirror half the images left to right.")
    crop: NonNegativeInt = Field(0, description="Shift each image by up to this many pixels, repeating its edge.")

    @model_validator(mode="before")
    @classmethod
    def _one_amount(cls, given: Any) -> Any:
        return one_of(given, "epochs", 1, "steps")

    @model_validator(mode="after")
    def _momentum_applies(self) -> Self:
        if self.optimizer == "adamw" and self.momentum:
            raise BadKey("momentum", "adamw would ignore this key. Remove it, or choose optimizer sgd.")
        return self

    def rate(self, round_number: int, rounds: int) -> float:
        done = round_number - 1
        cosine = (1 + math.cos(math.pi * done / rounds)) / 2 if self.lr_schedule == "cosine" else 1
        return max(self.lr * cosine * self.lr_decay**done, 1e-30)

    def step_count(self, size: int) -> int:
        return self.steps or (self.epochs or 1) * math.ceil(size / self.batch_size)

    def effective_steps(self, size: int) -> float:
        """The steps of a job, each counted by how far momentum carries it."""
        steps, rho = self.step_count(size), self.momentum
        return (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)

    def samples(self, sizes: np.ndarray) -> np.ndarray:
        """The samples that a job processes on clients of these sizes."""
        if self.steps is None:
            return (self.epochs or 1) * sizes
        epochs, batches = np.divmod(self.steps, -(-sizes // self.batch_size))
        return epochs * sizes + batches * self.batch_size


class Evaluate(Section):
    """When the global model is measured. The last round always is."""

    every: PositiveInt = Field(1, description="Rounds between evaluations on the selection half.")
    test: bool = Field(False, description="Also measure the test split each time. It never selects anything.")
    best_by: Literal["accuracy", "balanced_accuracy", "auc", "loss"] = Field(
        "accuracy", description="The validation metric that picks `best_round`."
    )


class Runtime(Section):
    """Where the work runs. Only `clock`, `stack`, `threads` and `precision` can change a result."""

    actors: NonNegativeInt | None = Field(
        None, description="Client actors. `auto`: one for each GPU, else each core. 0: one process, without Ray."
    )
    gpus_per_actor: Annotated[float, Field(ge=0, le=1)] | None = Field(
        None, description="0, a fraction or 1. `auto`: the GPUs, if there are any, shared among the actors."
    )
    address: str | None = Field(None, description="A Ray cluster to join: `RAY_ADDRESS`, else a private local Ray.")
    clock: Literal["virtual", "wall"] = Field("virtual", description="`wall`: jobs really take their devices' time.")
    stack: PositiveInt | None = Field(None, description="The most clients trained at once on an actor, or `auto`.")
    threads: PositiveInt = Field(1, description="Threads, and CPUs, for each actor. Raise it for very few clients.")
    precision: Literal["float32", "bfloat16"] = Field("float32", description="`bfloat16` is mixed precision.")
    replay: bool = Field(True, description="Repeat recorded steps without running the model's Python code again.")
    hang_seconds: PositiveFloat = Field(300.0, description="Replace an actor that gets through no batch in this time.")
    checkpoint_seconds: NonNegativeFloat | None = Field(
        None, description="Time between checkpoints. `auto`: 5 s, or 60 times as long as the last one took."
    )

    @property
    def mixed(self) -> bool:
        return self.precision != "float32"

    @field_validator("actors", "gpus_per_actor", "stack", "checkpoint_seconds", mode="before")
    @classmethod
    def _auto(cls, value: Any) -> Any:
        return None if value == "auto" else value

    @model_validator(mode="after")
    def _needs_ray(self) -> Self:
        if self.actors == 0 and self.clock == "wall":
            raise BadKey("clock", "the wall clock needs actors to race. Set runtime.actors to 1 or more.")
        if self.actors == 0 and self.address:
            raise BadKey("address", "runtime.actors=0 runs without Ray and would ignore it. Remove one of the two.")
        return self


class Tracking(Section):
    """Where runs are mirrored for the MLflow UI."""

    uri: str | None = Field(None, description="`MLFLOW_TRACKING_URI`, else `runs/mlflow.db`.")
    experiment: str = Field("fedray", min_length=1, description="The MLflow experiment.")
    enabled: bool = Field(True, description="false leaves MLflow out; `fedray sync` can log the run later.")
    report: bool | None = Field(
        None, description="Draw `report.html`. Default: yes, except in studies and comparisons."
    )
    model: bool | None = Field(None, description="Log the model to MLflow. Default: as for `report`.")
