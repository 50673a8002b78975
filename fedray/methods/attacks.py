"""An attack says what the bad clients do: to their labels, to their own updates, or together."""

import math
from statistics import NormalDist

import numpy as np
from pydantic import Field, PositiveFloat

from fedray.base.errors import InputError, suggest
from fedray.base.parts import Choice, Need, Part, Share
from fedray.base.vectors import Vector
from fedray.methods.updates import Updates


class Attack(Part):
    """Every hook does nothing by default. Buffers, such as BatchNorm's statistics, stay honest."""

    clients: Share = Field(0.2, description="The share of the clients that is bad: the first ones.")

    def relabel(self, labels: np.ndarray, classes: tuple[str, ...], rng: np.random.Generator) -> np.ndarray:
        """Give the classes that the bad clients train on, for all their rows."""
        return labels

    def send(self, delta: Vector, rng: np.random.Generator) -> Vector:
        """Give what a bad client sends in place of the update that it trained."""
        return delta

    def forge(self, honest: Updates, bad: int) -> Vector:
        """Give what all `bad` clients of a step send, having seen its honest updates."""
        raise NotImplementedError

    def count(self, clients: int) -> int:
        """So many of the clients are bad."""
        return max(1, math.floor(self.clients * clients + 0.5))

    @property
    def relabels(self) -> bool:
        return type(self).relabel is not Attack.relabel

    @property
    def colludes(self) -> bool:
        return type(self).forge is not Attack.forge

    def needs(self) -> set[Need]:
        if self.colludes:
            return {Need.SINGLE_UPDATES, Need.SHARED_MODEL, Need.ROUNDS, Need.READS_UPDATES, Need.MORE_THAN_A_SUM}
        return set() if type(self).send is Attack.send else {Need.SINGLE_UPDATES, Need.SHARED_MODEL}

    def forbids(self) -> dict[Need, str]:
        reason = f"attack {self.kind} waits for a step's honest updates. Use the virtual clock."
        return {Need.WALL_CLOCK: reason} if self.colludes else {}


def checked(attack: Attack, sent: Vector, size: int) -> Vector:
    if np.shape(sent) != (size,):
        raise InputError(
            f"attack: {attack.kind} gave a shape of {np.shape(sent)}, and must give an update's ({size},)."
        )
    return np.asarray(sent, np.float32)


class NoAttack(Attack):
    """Every client is honest."""

    kind: str = "none"
    clients: Share = Field(0.2, exclude=True)

    def model_post_init(self, context: object) -> None:
        if "clients" in self.model_fields_set:
            raise ValueError("kind none would ignore clients. Remove it, or choose a kind such as sign_flip.")

    def count(self, clients: int) -> int:
        return 0


class _Scaled(Attack):
    factor: PositiveFloat = Field(1.0, description="The factor on what is sent.")


class SignFlip(_Scaled):
    """Send the opposite of the update."""

    kind: str = "sign_flip"

    def send(self, delta: Vector, rng: np.random.Generator) -> Vector:
        return delta * np.float32(-self.factor)


class Scale(Attack):
    """Send a multiple of the update."""

    kind: str = "scale"
    factor: PositiveFloat = Field(10.0, description="The factor on what is sent.")

    def send(self, delta: Vector, rng: np.random.Generator) -> Vector:
        return delta * np.float32(self.factor)


class Noise(Attack):
    """Send Gaussian noise."""

    kind: str = "noise"
    deviation: PositiveFloat = Field(1.0, description="The deviation of each entry.")

    def send(self, delta: Vector, rng: np.random.Generator) -> Vector:
        return rng.standard_normal(len(delta), np.float32) * np.float32(self.deviation)


class LabelFlip(Attack):
    """Train honestly on the classes in reverse order."""

    kind: str = "label_flip"

    def relabel(self, labels: np.ndarray, classes: tuple[str, ...], rng: np.random.Generator) -> np.ndarray:
        return len(classes) - 1 - labels


class Backdoor(Attack):
    """Train on images of which some carry a patch in a corner, and the target's label (Gu et al., 2017)."""

    kind: str = "backdoor"
    share: Share = Field(0.5, description="The share of a bad client's images that carry the patch.")
    target: str = Field("0", description="The class that the patch is to call up, by name or by number.")

    def target_among(self, classes: tuple[str, ...]) -> int:
        if self.target in classes:
            return classes.index(self.target)
        if self.target.isdecimal() and int(self.target) < len(classes):
            return int(self.target)
        raise InputError(f"attack.target: the data has no class {self.target!r}. {suggest(self.target, classes)}")


class InnerProduct(_Scaled):
    """Send the opposite of the honest updates' mean (Xie et al., 2020)."""

    kind: str = "ipm"

    def forge(self, honest: Updates, bad: int) -> Vector:
        return honest.weighted_sum(np.full(len(honest), -self.factor / len(honest)))


class Mimic(Attack):
    """Send a copy of the update of the first honest client in the step (Karimireddy et al., 2022)."""

    kind: str = "mimic"

    def forge(self, honest: Updates, bad: int) -> Vector:
        return honest.vectors[int(honest.clients.argmin())]


class LittleIsEnough(Attack):
    """Send the honest mean, less as many deviations as a majority would still hide (Baruch et al., 2019)."""

    kind: str = "alie"

    def forge(self, honest: Updates, bad: int) -> Vector:
        deviations = np.float32(self.deviations(len(honest) + bad, bad))
        return honest.by_coordinate(lambda block: block.mean(axis=0) - deviations * block.std(axis=0))

    @staticmethod
    def deviations(count: int, bad: int) -> float:
        """The formula has no value where the bad clients are a majority, or where no honest one may stand out."""
        honest = count - bad
        supporters = max(1, count // 2 + 1 - bad)
        return NormalDist().inv_cdf((honest - supporters) / honest) if supporters < honest else 0.0


ATTACKS = Choice(Attack, (NoAttack, SignFlip, Noise, Scale, LabelFlip, InnerProduct, LittleIsEnough, Mimic, Backdoor))
