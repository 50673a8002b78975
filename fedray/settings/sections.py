"""The sections of the settings that steer a whole run."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedray.base.parts import BadKey, Need, Section, Share


class Stop(Section):
    """The run ends with the first round that meets any of these, or with the last of `rounds`."""

    sim_seconds: PositiveFloat | None = Field(None, description="A budget of simulated time.")
    val_accuracy: Share | None = Field(None, description="A target for accuracy on the selection half.")
    target: float | None = Field(None, description="A target for `evaluate.best_by`, whichever way it points.")
    patience: PositiveInt | None = Field(None, description="Evaluations in a row with no gain in `evaluate.best_by`.")


class Evaluate(Section):
    """When the global model is measured. The last round always is."""

    every: PositiveInt = Field(1, description="Rounds between evaluations on the selection half.")
    test: bool = Field(False, description="Also measure the test split each time. It never selects anything.")
    best_by: str = Field(
        "accuracy", description="The validation metric that picks `best_round`. Default: the task's first."
    )


class Runtime(Section):
    """Where the work runs. Only `clock`, `accelerate`, `stack`, `threads` and `precision` can change a result."""

    actors: NonNegativeInt | None = Field(
        None, description="Client actors. `auto`: one for each GPU, else each core. 0: one process, without Ray."
    )
    gpus_per_actor: Annotated[float, Field(ge=0, le=1)] | None = Field(
        None, description="0, a fraction or 1. `auto`: the GPUs, if there are any, shared among the actors."
    )
    address: str | None = Field(None, description="A Ray cluster to join: `RAY_ADDRESS`, else a private local Ray.")
    clock: Literal["virtual", "wall"] = Field("virtual", description="`wall`: jobs really take their devices' time.")
    accelerate: bool = Field(True, description="false trains with plain PyTorch, whatever the model.")
    stack: PositiveInt | None = Field(None, description="The most clients trained at once on an actor, or `auto`.")
    threads: PositiveInt = Field(1, description="Threads, and CPUs, for each actor. Raise it for very few clients.")
    precision: Literal["float32", "bfloat16"] = Field("float32", description="`bfloat16` is mixed precision.")
    replay: bool = Field(True, description="false runs the model's Python at every step, as a debugger needs.")
    hang_seconds: PositiveFloat = Field(300.0, description="Replace an actor that gets through no batch in this time.")
    checkpoint_seconds: NonNegativeFloat | None = Field(
        None, description="Time between checkpoints. `auto`: 5 s, or 60 times as long as the last one took."
    )

    @property
    def mixed(self) -> bool:
        return self.precision != "float32"

    def needs(self) -> set[Need]:
        return {Need.WALL_CLOCK} if self.clock == "wall" else set()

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
