"""The `data` section of the settings."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedray.base import hub
from fedray.base.errors import suggest
from fedray.base.parts import BadKey, Need, Section, Side
from fedray.data import spelling

LEVELS = ("class", "site", "patient", "split", "any")
"""What a level of folders can stand for in `data.layout`."""


TaskKind = Literal["classification", "regression", "segmentation", "language"]
InputKind = Literal["images", "table", "text"]
MaskSetting = Literal["classes", "binary", "soft"] | tuple[int | str, ...]


@dataclass(frozen=True)
class Reading:
    """The other sections of the settings ask this of the data's reader. None leaves it to the data."""

    task: TaskKind | None = None
    tokenizer: str | None = None


class Columns(Section):
    """A table's own names for its columns, or the keys of a Dataset's dictionaries. An empty name reads none."""

    path: str | None = None
    mask: str | None = None
    label: str | tuple[str, ...] | None = None
    site: str | None = None
    patient: str | None = None
    split: str | None = None
    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    features: tuple[str, ...] | None = None
    categories: tuple[str, ...] | None = None

    @property
    def label_titles(self) -> tuple[str, ...]:
        return self.label if isinstance(self.label, tuple) else (self.label or "label",)

    @model_validator(mode="after")
    def _names_the_needed_columns(self) -> Self:
        for key in ("path", "mask", "label", "text", "prompt", "response", "features"):
            name = getattr(self, key)
            if name is not None and not (name and all(name)):
                raise BadKey(key, "it is empty. Name a column, or remove the key.")
        return self


class Data(Section):
    """Where the examples come from, and how to read them where the files leave that open."""

    name: str = Field(
        "digits", description="A named set, an `.npz`, a folder, a table (CSV, `.xlsx`, `.jsonl`) or `module:function`."
    )
    root: str | None = Field(None, description="Where named sets are kept: `FEDRAY_DATA`, else `~/.medmnist`.")
    size: Side | None = Field(None, description="Side in pixels. MedMNIST: 28, 64, 128 or 224. Others are resized.")
    shape: tuple[Side, ...] | None = Field(
        None,
        min_length=3,
        max_length=4,
        description="Instead of `size`: [height, width, channels], with the depth first for volumes.",
    )
    scale: tuple[float, float] | Literal["normalised"] | None = Field(
        None, description="The pixel values of [black, white], or `normalised` to leave pixels as they are."
    )
    columns: Columns | None = Field(
        None,
        description="A table's own names for `path`, `mask`, `text`, `prompt`, `response`, `label`, `site`, "
        "`patient` and `split`, and lists of its `features` and `categories`. `label` may be a list.",
    )
    sheet: str | None = Field(None, description="The sheet of a workbook, where several have the columns.")
    layout: str | None = Field(
        None, description="What each level of folders is, such as `site/class`: class, site, patient, split or any."
    )
    labels: Literal["single", "multi", "verbatim", "numbers"] | None = Field(
        None,
        description="`single` or `multi` classes an image; `verbatim`: each spelling is a class, even `NA`; "
        "`numbers`: Datasets' class numbers are not matched by name.",
    )
    masks: MaskSetting | None = Field(
        None,
        description="Which values of masks are classes: each but 0 (`classes`); all but 0 as one (`binary`); one with "
        "`soft` edges; or a list of values or `'#rrggbb'` colours.",
    )
    patch: Side | tuple[Side, ...] | None = Field(
        None, description="A segmentation's patch: a side, or [(depth,) height, width]. Default: the median case."
    )
    tokenizer: str | None = Field(
        None,
        description="`hf/NAME`, `bytes` or `words`. Default: an `hf/` model's, else bytes for language, else words.",
    )
    max_tokens: int | None = Field(None, ge=2, description="Cut longer texts: 512, or the model's limit if less.")
    skip_unlabelled: bool | None = Field(None, description="Leave out rows with no label, rather than refuse.")
    split_seed: int | None = Field(
        None, ge=0, lt=2**32, description="It draws the folds, and the splits that the source lacks. Default: 0."
    )
    folds: int | None = Field(None, ge=2, description="Cross-validate: cut all rows into this many folds, by patient.")
    fold: int | None = Field(None, ge=0, description="The fold that is the test split, from 0.")
    test_sites: tuple[str, ...] | None = Field(
        None, description="A site, or a list of sites, that never train or validate, and are the test split."
    )
    validation: Literal["halves", "whole"] | None = Field(
        None, description="`halves` (default): one selects, and one is the guide set. `whole`: all of it selects."
    )
    legacy: bool | None = Field(
        None, description="Read labels, folders and pixels by the first release's rules. Its own runs go on under them."
    )

    @property
    def full_depth(self) -> bool:
        """Whether deep files are read as a viewer shows them, and not as Pillow alone gives them."""
        return not self.legacy

    @property
    def is_verbatim(self) -> bool:
        """Whether each spelling is its own class, site or patient."""
        return self.labels == "verbatim" or (bool(self.legacy) and self.labels is None)

    @property
    def moves_rows(self) -> bool:
        """Whether the study's design may put a row in another split than the source does."""
        return bool(self.folds or self.test_sites)

    def plain_name(self, name: str) -> str:
        """Give what all the spellings of one site have in common."""
        return name if self.is_verbatim else spelling.plain_form(name)

    def without_design(self) -> Self:
        """Give the settings for an outside source, which is never cut."""
        return self.model_copy(update=dict.fromkeys(("split_seed", "folds", "fold", "test_sites", "validation")))

    def needs(self) -> set[Need]:
        """A site that never trains has no model of its own to be tested with."""
        return {Need.WHOLE_MODEL} if self.test_sites else set()

    def forbids(self) -> dict[Need, str]:
        if self.validation != "whole":
            return {}
        return {Need.GUIDE_SET: "data.validation=whole leaves none. Remove that key, or set weighting.data."}

    def sheet_of(self, path: Path) -> str | None:
        """Give the sheet to read in a file that `predict` is given. Only the run's own workbook has its sheet."""
        return self.sheet if path.resolve() == Path(self.name).resolve() else None

    @field_validator("split_seed", "validation", "test_sites")
    @classmethod
    def _default_is_unset(cls, value: Any) -> Any:
        """A run or a comparison goes on whether or not a default is spelt out."""
        return None if value in (0, "halves", ()) else value

    @field_validator("test_sites", mode="before")
    @classmethod
    def _is_a_list(cls, sites: Any) -> Any:
        return [sites] if isinstance(sites, str | int | float) else sites

    @field_validator("tokenizer")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        if name in (None, "bytes", "words") or hub.is_named(str(name)):
            return name
        raise ValueError(f"unknown tokenizer {name!r}. Use bytes, words or hf/NAME.")

    @field_validator("masks", mode="before")
    @classmethod
    def _is_a_rule_or_values(cls, masks: Any) -> Any:
        if masks in (None, "classes", "binary", "soft"):
            return masks
        values = list(masks) if isinstance(masks, list | tuple) else [masks]
        are_values = all(type(value) is int or re.fullmatch("#[0-9a-fA-F]{6}", str(value)) for value in values)
        if not (are_values and 0 < len(values) == len(set(values)) <= 255):
            raise ValueError("give classes, binary, soft, or each class's value once, as in [1,2] or ['#ff0000'].")
        return values

    @field_validator("patch", mode="before")
    @classmethod
    def _has_sides(cls, patch: Any) -> Any:
        sides = patch if isinstance(patch, list | tuple) else [patch] * 2
        if patch is None or (len(sides) in (2, 3) and all(type(side) is int and side > 0 for side in sides)):
            return patch
        raise ValueError("give a side in pixels, or two or three of them, as in [64,128,128].")

    @field_validator("scale", mode="before")
    @classmethod
    def _is_a_pair_or_the_word(cls, scale: Any) -> Any:
        if scale == "normalized":
            return "normalised"
        if scale in (None, "normalised") or (isinstance(scale, list | tuple) and len(scale) == 2):
            return scale
        raise ValueError("give the values of black and white, such as [0, 4095], or the word normalised.")

    @field_validator("layout")
    @classmethod
    def _names_levels(cls, layout: str | None) -> str | None:
        if layout is None:
            return None
        levels = layout.strip("/").split("/")
        for level in levels:
            if level not in LEVELS:
                raise ValueError(f"{level!r} is not a level of folders. {suggest(level, LEVELS)}")
            if level != "any" and levels.count(level) > 1:
                raise ValueError(f"it names {level} twice. Call one of them any.")
        return "/".join(levels)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.size and self.shape:
            raise BadKey("shape", "size is set too, and would be ignored. Keep one, and set the other to null.")
        if isinstance(self.scale, tuple) and self.scale[0] >= self.scale[1]:
            raise BadKey("scale", "black must be less than white, as in [0, 4095].")
        return self

    @model_validator(mode="after")
    def _has_one_test_split(self) -> Self:
        if self.folds and self.test_sites:
            raise BadKey("test_sites", "folds is set too, and both choose the test split. Keep one.")
        if self.folds is None and self.fold is not None:
            raise BadKey("fold", "without data.folds this key would be ignored. Set both.")
        if self.folds and (self.fold is None or self.fold >= self.folds):
            raise BadKey(
                "fold", f"choose the fold to test on, from 0 to {self.folds - 1}. A comparison's grid can run them all."
            )
        return self
