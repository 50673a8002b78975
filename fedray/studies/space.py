"""A study's file: what is searched, and for what."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import Field, PositiveInt, model_validator

from fedray.base.errors import InputError, suggest
from fedray.base.parts import BadKey, Section
from fedray.settings import trees
from fedray.settings.schema import choices, sections
from fedray.studies.campaign import CampaignFile, anchored_values

MAXIMISED = ("val_accuracy", "val_balanced_accuracy", "val_auc")
MINIMISED = ("val_loss", "bytes_up", "bytes_down", "sim_seconds", "rounds")
_MAX_KIND_COMBINATIONS = 2000


class Range(Section):
    low: int | float | None = None
    high: int | float | None = None
    log: bool = False
    step: int | float | None = None
    choices: list[str | bool | int | float | None] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if self.choices is not None:
            if self.model_fields_set != {"choices"}:
                raise ValueError("give either choices, or low and high.")
        elif self.low is None or self.high is None or self.low > self.high:
            raise ValueError("give low and high, in that order, or choices.")
        elif self.log and (self.low <= 0 or self.step):
            raise ValueError("a log range needs a low above 0, and takes no step.")
        elif self.step is not None and self.step <= 0:
            raise ValueError("step must be above 0.")
        return self

    @property
    def extremes(self) -> list[Any]:
        return self.choices or [self.low, self.high]


class StudyFile(CampaignFile):
    space: dict[str, Range] = Field(
        min_length=1, description="Keys, each with `low`, `high`, `log`, `step` or `choices`."
    )
    objectives: list[str] = Field(["val_accuracy"], min_length=1, description="Several give a Pareto front.")
    trials: PositiveInt = Field(30, description="In all, pruned and failed ones included.")
    seeds: list[int] = Field([], description="Each trial averages these. Default: the base's seed alone.")
    pruning: bool = Field(True, description="End trials that trail the median. Needs one `val_` objective.")
    sampler_seed: int = Field(0, ge=0, lt=2**31, description="Seeds the search itself.")

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        for name in self.objectives:
            if "test" in name or name == "worst_tenth_accuracy":
                raise BadKey(
                    "objectives", f"{name} is measured on the test split, which must not select. Use val_accuracy."
                )
            if name not in MAXIMISED + MINIMISED:
                raise BadKey("objectives", f"unknown objective {name}. {suggest(name, MAXIMISED + MINIMISED)}")
        for key, values in (("objectives", self.objectives), ("seeds", self.seeds)):
            if len(set(values)) < len(values):
                raise BadKey(key, "a value is listed twice. Keep one.")
        if fixed := [key for key in self.space if key.partition(".")[0] in ("seed", "output", "tracking")]:
            raise BadKey(f"space.{fixed[0]}", "this key cannot be searched. Remove it; seeds averages over several.")
        return self

    @property
    def varied(self) -> list[str]:
        return [*self.space, *["seed"] * bool(self.seeds)]

    @classmethod
    def anchored(cls, tree: dict[str, Any], folder: Path) -> dict[str, Any]:
        tree = dict(super().anchored(tree, folder))
        if isinstance(tree.get("space"), dict):
            space, tree["space"] = tree["space"], {}
            for key, spec in space.items():
                if isinstance(spec, dict) and "choices" in spec:
                    key, values = anchored_values(key, spec["choices"], folder)
                    spec = {**spec, "choices": values}
                tree["space"][key] = spec
        return tree

    def draw(self, pick: Callable[[str, Range, bool], Any]) -> dict[str, Any]:
        """A value for each searched key that the kinds in force use. `pick` is told whether the key is whole."""
        drawn: dict[str, Any] = {}
        for key in sorted(self.space, key=lambda key: not key.endswith(".kind")):
            section, _, name = key.partition(".")
            owners = sections().get(section, ())
            if section in choices() and name != "kind":
                kinds = trees.merge(self.base, trees.normalise(drawn, Path.cwd())).get(section, {})
                owners = (choices()[section].part(str(kinds.get("kind", choices()[section].default))),)
                if name not in owners[0].model_fields or owners[0].model_fields[name].exclude:
                    continue
            spec, field = self.space[key], owners[0].model_fields.get(name) if owners else None
            whole = _is_whole(field.annotation) if field else isinstance(spec.low, int) and isinstance(spec.high, int)
            drawn[key] = pick(key, spec, whole)
        return drawn

    def corners(self) -> Iterator[dict[str, Any]]:
        """Draws that between them try every combination of kinds, and every end of a range under each."""
        kinds = {key: spec.extremes for key, spec in self.space.items() if key.endswith(".kind")}
        if math.prod(map(len, kinds.values())) > _MAX_KIND_COMBINATIONS:
            raise InputError(f"space: it is past the limit of {_MAX_KIND_COMBINATIONS:,} combinations of kinds.")
        used: set[str] = set()
        for combination in itertools.product(*kinds.values()):
            for end in range(max(len(spec.extremes) for spec in self.space.values())):
                fixed = {key: spec.extremes[end % len(spec.extremes)] for key, spec in self.space.items()}
                fixed |= zip(kinds, combination)
                try:
                    corner = self.draw(lambda key, *_: fixed[key])  # noqa: B023
                except BadKey as error:
                    raise InputError(f"space: {error}") from None
                used |= corner.keys()
                yield corner
        if unused := [key for key in self.space if key not in used]:
            raise InputError(
                f"space.{unused[0]}: no trial's kind has this key. Check its spelling, and the kind in base."
            )


def _is_whole(annotation: Any) -> bool:
    return annotation is int or any(map(_is_whole, get_args(annotation)))
