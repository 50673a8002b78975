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
from fedray.reports.criteria import Criteria
from fedray.settings import trees
from fedray.settings.schema import Settings, choices, sections
from fedray.studies.campaign import CampaignFile, anchored_values, check_distinct
from fedray.tasks.task import WORST_TENTH

RANDOM_TRIALS = 10
"""TPE draws this many trials at random before it learns from their results."""
_MOST_AT_ONCE = 16
_MAX_KIND_COMBINATIONS = 2000


class Range(Section):
    """A key is searched from `low` to `high`, or among `choices`."""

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
        elif not all(math.isfinite(number) for number in (self.low, self.high, self.step or 1)):
            raise ValueError("low, high and step must be finite.")
        elif self.log and (self.low <= 0 or self.step):
            raise ValueError("a log range needs a low above 0, and takes no step.")
        elif self.step is not None and self.step <= 0:
            raise ValueError("step must be above 0.")
        elif self.step is not None and self.step > (self.high - self.low) * (1 + 1e-9) > 0:
            raise ValueError("step is larger than the range, so only low would be tried. Lower it.")
        return self

    @property
    def extremes(self) -> list[Any]:
        return self.choices or [self.low, self.high]

    def check_whole(self, key: str) -> None:
        """Refuse a range that would give fractions to a key that takes whole numbers."""
        for name, value in (("low", self.low), ("high", self.high), ("step", self.step)):
            if value is not None and value != int(value):
                raise InputError(f"space.{key}.{name}: {key} takes whole numbers, and {value} is not one. Change it.")


class StudyFile(CampaignFile):
    space: dict[str, Range] = Field(
        min_length=1, description="Keys, each with `low`, `high`, `log`, `step` or `choices`."
    )
    objectives: list[str] = Field(
        [], min_length=1, description="Default: the task's first metric, on validation. Several give a Pareto front."
    )
    trials: PositiveInt = Field(30, description="In all, pruned and failed ones included.")
    seeds: list[int] = Field([], description="Each trial averages these. Default: the base's seed alone.")
    pruning: bool = Field(True, description="End trials that trail the median. Needs one `val_` objective.")
    parallel: PositiveInt | None = Field(
        None, description="Trials at once. Default: one for each actor, up to a sixth of `trials` and up to 16."
    )
    sampler_seed: int = Field(0, ge=0, lt=2**31, description="Seeds the search itself.")

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        for name in self.objectives:
            if name.startswith(("test_", "best_test_", WORST_TENTH)):
                raise BadKey(
                    "objectives", f"{name} is measured on the test split, which must not select. Use a val_ one."
                )
        check_distinct("objectives", self.objectives)
        check_distinct("seeds", self.seeds)
        if fixed := [key for key in self.space if key.partition(".")[0] in ("seed", "output", "tracking")]:
            raise BadKey(f"space.{fixed[0]}", "this key cannot be searched. Remove it; seeds averages over several.")
        return self

    def fitted(self, criteria: Criteria) -> Self:
        """Settle the objectives and check them, once the data has shown what the task is."""
        known = criteria.objectives
        for name in self.objectives:
            if name not in known:
                raise InputError(f"objectives: {name} is not measured in every trial. {suggest(name, known)}")
        return self.model_copy(update={"objectives": self.objectives or [f"val_{criteria.leading}"]})

    @property
    def varied(self) -> list[str]:
        return [*self.space, *super().varied]

    @property
    def prunes(self) -> bool:
        return self.pruning and len(self.objectives) == 1 and self.objectives[0].startswith("val_")

    @property
    def trials_at_once(self) -> int:
        """Trials that run together cannot learn from each other, so by default a search has at least six waves."""
        if self.parallel:
            return self.parallel
        if self.trials <= RANDOM_TRIALS:
            return self.trials
        return min(_MOST_AT_ONCE, max(2, self.trials // 6))

    @classmethod
    def anchored(cls, tree: dict[str, Any], folder: Path) -> dict[str, Any]:
        tree = dict(super().anchored(tree, folder))
        if isinstance(tree.get("space"), dict):
            space = {}
            for key, spec in tree["space"].items():
                if isinstance(spec, dict) and "choices" in spec:
                    key, values = anchored_values(key, spec["choices"], folder)
                    spec = {**spec, "choices": values}
                space[key] = spec
            tree["space"] = space
        return tree

    def draw(self, pick: Callable[[str, Range, bool], Any]) -> dict[str, Any]:
        """Return a value for each searched key that the kinds in force use. `pick` is told whether the key is whole."""
        drawn: dict[str, Any] = {}
        for key in sorted(self.space, key=lambda key: not key.endswith(".kind")):
            section, _, name = key.partition(".")
            if section in choices() and name != "kind":
                field = self._part_in_force(section, drawn).model_fields.get(name)
                if field is None or field.exclude:
                    continue
            elif name:
                owners = sections().get(section)
                field = owners[0].model_fields.get(name) if owners else None
            else:
                field = Settings.model_fields.get(key)

            spec = self.space[key]
            whole = _is_whole(field.annotation) if field else _has_only_whole_numbers(spec)
            if whole:
                spec.check_whole(key)
            drawn[key] = pick(key, spec, whole)
        return drawn

    def _part_in_force(self, section: str, drawn: dict[str, Any]) -> type[Section]:
        choice = choices()[section]
        given = trees.merge(self.base, trees.normalise(drawn, Path.cwd())).get(section, {})
        return choice.part(str(given.get("kind", choice.default)))

    def corners(self) -> Iterator[dict[str, Any]]:
        """Yield draws that between them try every combination of kinds, and every end of a range under each."""
        kinds = {key: spec.extremes for key, spec in self.space.items() if key.endswith(".kind")}
        if math.prod(map(len, kinds.values())) > _MAX_KIND_COMBINATIONS:
            raise InputError(f"space: it is past the limit of {_MAX_KIND_COMBINATIONS:,} combinations of kinds.")
        used: set[str] = set()
        for combination in itertools.product(*kinds.values()):
            for end in range(max(len(spec.extremes) for spec in self.space.values())):
                corner = self._corner(dict(zip(kinds, combination)), end)
                used |= corner.keys()
                yield corner
        if unused := [key for key in self.space if key not in used]:
            raise InputError(
                f"space.{unused[0]}: no trial's kind has this key. Check its spelling, and the kind in base."
            )

    def _corner(self, kinds: dict[str, Any], end: int) -> dict[str, Any]:
        def pick(key: str, spec: Range, whole: bool) -> Any:
            return kinds.get(key, spec.extremes[end % len(spec.extremes)])

        try:
            return self.draw(pick)
        except BadKey as error:
            raise InputError(f"space: {error}") from None


def _has_only_whole_numbers(spec: Range) -> bool:
    return all(isinstance(number, int) for number in (spec.low, spec.high, spec.step or 1))


def _is_whole(annotation: Any) -> bool:
    """A key is whole if it takes integers, and no other numbers."""
    return _allows(annotation, int) and not _allows(annotation, float)


def _allows(annotation: Any, kind: type) -> bool:
    return annotation is kind or any(_allows(inner, kind) for inner in get_args(annotation))
