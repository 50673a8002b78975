"""Personalisation says what each client keeps of the model, and so which model that client uses.

`client/personal.py` does the further training that FedRep, Ditto and fine-tuning ask for.
"""

import fnmatch
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from fedray.base.errors import InputError
from fedray.base.parts import Choice, Need, Part
from fedray.training.facts import ModelFacts
from fedray.training.settings import Local


class Personalisation(Part):
    personalises: ClassVar[bool] = True
    """Whether a client may use another model than the global one."""

    splits_model: ClassVar[bool] = False
    """Whether some tensors exist only at the clients, so that there is no global model to score."""

    def local_tensors(self, model: ModelFacts) -> frozenset[str]:
        """Name the tensors that never travel."""
        return frozenset()

    def kept_tensors(self, model: ModelFacts) -> frozenset[str]:
        """Name the tensors of which each client keeps values of its own."""
        return self.local_tensors(model)

    def needs(self) -> set[Need]:
        return {Need.SINGLE_UPDATES}

    def further_samples(self, local: Local, sizes: np.ndarray) -> np.ndarray | int:
        """A job processes so many samples beside the usual ones."""
        return 0


class Shared(Personalisation):
    """Every client uses the global model."""

    kind: str = "none"
    personalises = False

    def needs(self) -> set[Need]:
        return set()


class PartlyLocal(Personalisation):
    """Some tensors stay with each client. In the global model they keep their first values."""

    splits_model = True

    def forbids(self) -> dict[Need, str]:
        reason = f"under personal {self.kind} only the clients have one. Use ditto, finetune or none."
        return {Need.WHOLE_MODEL: reason}


class FedBN(PartlyLocal):
    """Keep normalisation layers local, with their statistics (Li et al., 2021)."""

    kind: str = "fedbn"

    def local_tensors(self, model: ModelFacts) -> frozenset[str]:
        if not model.anatomy.norms:
            raise InputError(
                "personal: fedbn needs normalisation layers that train, and this model has none (lora freezes them). "
                "Use fedper, or a model such as cnn."
            )
        return frozenset(model.anatomy.norms)


class FedPer(PartlyLocal):
    """Keep the head local (Arivazhagan et al., 2019)."""

    kind: str = "fedper"

    def local_tensors(self, model: ModelFacts) -> frozenset[str]:
        if not model.anatomy.head:
            raise InputError(
                f"personal: {self.kind} needs a head that trains, and this model has none. "
                "Name the local tensors with personal.kind=keep."
            )
        return frozenset(model.anatomy.head)


class _TrainsFurther(Personalisation):
    epochs: PositiveInt | None = Field(None, description="Epochs of the further training. Default: as `local` says.")

    def further(self, local: Local) -> Local:
        return local.model_copy(update={"epochs": self.epochs, "steps": None}) if self.epochs else local

    def further_samples(self, local: Local, sizes: np.ndarray) -> np.ndarray | int:
        return self.further(local).samples(sizes)


class FedRep(_TrainsFurther, FedPer):
    """Train the local head with the body frozen, and then the body with the head frozen (Collins et al., 2021)."""

    kind: str = "fedrep"

    def needs(self) -> set[Need]:
        return super().needs() | {Need.RAW_BATCHES}


class Ditto(_TrainsFurther):
    """Train a personal model beside the usual job, and pull it toward the global one (Li et al., 2021)."""

    kind: str = "ditto"
    lam: NonNegativeFloat = Field(0.1, description="λ, the strength of the pull; try 0.01 to 2.")

    def kept_tensors(self, model: ModelFacts) -> frozenset[str]:
        return model.layout.names


class FineTune(Personalisation):
    """Train a copy of the global model on a client before that client is scored."""

    kind: str = "finetune"
    epochs: PositiveInt = Field(1, description="Epochs of fine-tuning. They take no simulated time.")
    lr: PositiveFloat | None = Field(None, description="Its learning rate. Default: `local.lr`, with no decay.")

    def needs(self) -> set[Need]:
        return set()

    def tuning(self, local: Local) -> Local:
        return local.model_copy(update={"epochs": self.epochs, "steps": None, "lr": self.lr or local.lr})


class LocalOnly(PartlyLocal):
    """Share nothing: the baseline that says whether federating helped."""

    kind: str = "local"

    def local_tensors(self, model: ModelFacts) -> frozenset[str]:
        return model.layout.names

    def forbids(self) -> dict[Need, str]:
        reason = "under personal local nothing travels. Leave that section at its default."
        return super().forbids() | dict.fromkeys((Need.SHARED_MODEL, Need.SERVER_STEP), reason)


class Keep(PartlyLocal):
    """Keep the named tensors local. `lora_B` gives FedSA-LoRA."""

    kind: str = "keep"
    names: list[str] = Field(
        min_length=1, description="Whole parts of tensors' dotted names, such as `head` or `stage1.norm`. `*` is any."
    )

    @field_validator("names", mode="before")
    @classmethod
    def _one_or_more(cls, names: Any) -> Any:
        return [names] if isinstance(names, str | int) else names

    def local_tensors(self, model: ModelFacts) -> frozenset[str]:
        found: set[str] = set()
        for pattern in self.names:
            matches = {name for name in model.layout.names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")}
            if not matches:
                some = ", ".join(slot.name for slot in model.layout.parameters[-8:])
                raise InputError(f"personal.names: no tensor that trains has {pattern} in its name. Some are {some}.")
            found |= matches
        return frozenset(found)


PERSONALISATIONS = Choice(Personalisation, (Shared, FedBN, FedPer, FedRep, Ditto, FineTune, LocalOnly, Keep))
