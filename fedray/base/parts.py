"""Sections of the settings, and the parts that `kind` chooses among, derive from the classes here."""

import difflib
import enum
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import core_schema

from fedray.base import references
from fedray.base.errors import suggest

Share = Annotated[float, Field(gt=0, le=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=1, le=2048)]


class BadKey(ValueError):
    """A complaint about one key of the section that is being validated."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class UnknownKey(BadKey):
    """A key that its section does not have."""


class Need(enum.Enum):
    """One section may need these of a run, and another may forbid them. Each value completes "It needs …"."""

    ROUNDS = "every update of a step to start from one model"
    SERVER_STEP = "the server to step by its aggregator and optimiser"
    SGD = "each update to be a sum of gradients"
    ERROR_FEEDBACK = "what compression leaves out to be fed back"
    SINGLE_UPDATES = "to read or change each client's update"
    GUIDE_SET = "the guide half of the validation split"
    SHARED_MODEL = "the clients to share a model"
    WHOLE_MODEL = "a trained global model with all its tensors"
    LOCAL_STEP = "to take each local step in its own way"
    SELECTION = "to choose who takes part"
    DIRECTION = "to rescale or redirect the mean of the updates"
    WEIGHTS = "to weigh the clients unequally"
    MEMORY = "the server to add up every client's memory"
    READS_UPDATES = "the server to read single updates"
    MORE_THAN_A_SUM = "each client's part in a step to depend on the others, or on the time"
    UNNOISED = "to use the clients' data without noise"
    RAW_BATCHES = "to train on batches in its own way"
    WALL_CLOCK = "the wall clock"


class Section(BaseModel):
    """A section is a frozen block of settings that refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        for key, value in given.items() if isinstance(given, Mapping) else ():
            if key not in cls.model_fields:
                raise UnknownKey(str(key), f"unknown key. {suggest(str(key), cls.model_fields)}")
            annotation = cls.model_fields[key].annotation
            if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
                raise BadKey(key, f"{str(value).lower()} is not a value for this key, which is not a switch.")
        return given

    def needs(self) -> set[Need]:
        """A run is refused if another of its sections forbids one of these."""
        return set()

    def forbids(self) -> dict[Need, str]:
        """Each reason completes "It needs …, but …", and says what to use instead."""
        return {}


def one_of(given: Any, usual: str, default: float, other: str) -> Any:
    """Settle two keys that say the same thing in different units."""
    if not isinstance(given, Mapping):
        return given
    if given.get(other) is None:
        return given if given.get(usual) is not None else {**given, usual: default}
    if given.get(usual) is not None:
        raise BadKey(other, f"{usual} is set too, and would be ignored. Keep one, and set the other to null.")
    return given


class Part(Section):
    """One choice for a section of the settings. It owns its settings, its formula and its citation."""

    kind: str = ""

    @property
    def is_built_in(self) -> bool:
        return is_built_in(type(self))


@dataclass(frozen=True)
class Choice:
    """Annotates a field that takes one of `parts`, the first by default, or a user's subclass of `base`."""

    base: type[Part]
    parts: tuple[type[Part], ...]
    is_open: bool = True
    """Whether a user's subclass may be named."""

    @property
    def kinds(self) -> dict[str, type[Part]]:
        return {part.model_fields["kind"].default: part for part in self.parts}

    @property
    def default(self) -> str:
        return next(iter(self.kinds))

    def part(self, kind: str) -> type[Part]:
        if kind in self.kinds:
            return self.kinds[kind]
        if not (self.is_open and references.is_reference(kind)):
            raise BadKey("kind", f"unknown kind {kind!r}. {suggest(kind, self.kinds)}")
        part = references.resolve(kind)
        if not (isinstance(part, type) and issubclass(part, self.base)):
            raise BadKey("kind", f"{kind} must be a subclass of fedray.{self.base.__name__}.")
        if missing := sorted(part.__abstractmethods__):
            raise BadKey("kind", f"{kind} must define {' and '.join(missing)}.")
        self._check_hooks(part, kind)
        return part

    def _check_hooks(self, part: type[Part], kind: str) -> None:
        """Refuse a method that was meant for a hook, but that nothing would ever call."""
        hooks = _methods([ancestor for ancestor in part.__mro__ if is_built_in(ancestor)]).keys() - dir(Section)
        own = _methods([ancestor for ancestor in part.__mro__ if ancestor not in self.base.__mro__])
        called = {name for method in own.values() for name in names_in(method.__code__)}
        public_hooks = sorted(name for name in hooks if not name.startswith("_"))
        for name in sorted(own.keys() - hooks - called - set(dir(Section))):
            # A class with no hook at all would run as the default under a name of its own.
            likeness = 0.75 if hooks & own.keys() else 0
            nearest = difflib.get_close_matches(name, public_hooks, n=1, cutoff=likeness)
            if nearest and nearest[0] not in own and not name.startswith("_"):
                raise BadKey("kind", f"nothing would call the method {name} of {kind}. Did you mean {nearest[0]}?")

    def select(self, given: Any) -> Part:
        if isinstance(given, self.base):
            return given
        if not isinstance(given, Mapping):
            raise ValueError(f"expected a kind, or keys and values. The kinds are {', '.join(self.kinds)}.")
        values = dict(given)
        kind = str(values.pop("kind", self.default))
        part = self.part(kind)
        for key in values:
            users = [name for name, other in self.kinds.items() if key in other.model_fields]
            if users and key not in part.model_fields:
                raise BadKey(key, f"kind {kind} would ignore this key. Remove it, or choose kind {' or '.join(users)}.")
        chosen = part.model_validate(values)
        return chosen.model_copy(update={"kind": kind}) if "kind" in given else chosen

    def __get_pydantic_core_schema__(self, *_: Any) -> core_schema.CoreSchema:
        dump = core_schema.plain_serializer_function_ser_schema(lambda part: part.model_dump(warnings=False))
        return core_schema.no_info_plain_validator_function(self.select, serialization=dump)


def names_in(code: CodeType) -> set[str]:
    """These are the attributes, globals and strings that some code mentions, in its inner functions too."""
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_in(constant)
    return names


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("fedray.")


def _methods(classes: list[type]) -> dict[str, Any]:
    return {name: value for kind in classes for name, value in vars(kind).items() if inspect.isfunction(value)}
