"""A mask's file has a value at each pixel, and a model has a class number. Each becomes the other here."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np

FIRST_COLOUR = 2**32
"""A colour that is not a grey has this value plus its 24 bits, so that one number stands for any pixel."""


def packed(colours: np.ndarray) -> np.ndarray:
    """Give the value of each 8-bit colour. A grey has its own level."""
    red, green, blue = np.moveaxis(colours.astype(np.int64), -1, 0)
    return np.where((red == green) & (green == blue), red, FIRST_COLOUR + (red << 16 | green << 8 | blue))


def unpacked(values: np.ndarray) -> np.ndarray:
    """Give the red, green and blue of each value, along a new last axis."""
    channels = (values[..., None].astype(np.int64) >> np.array([16, 8, 0])) & 255
    return np.where(values[..., None] >= FIRST_COLOUR, channels, values[..., None])


def brightness(values: np.ndarray) -> np.ndarray:
    return unpacked(values).max(axis=-1) if values.max(initial=0) >= FIRST_COLOUR else values


def name_of(value: float) -> str:
    return f"#{int(value) - FIRST_COLOUR:06x}" if value >= FIRST_COLOUR else f"{value:.10g}"


def value_named(name: int | str) -> int:
    """Take a number, or a colour such as `#ff0000`."""
    return name if isinstance(name, int) else int(packed(np.array(list(bytes.fromhex(name[1:])))))


@dataclass(frozen=True)
class MaskValues:
    """This says how a data set's masks are read and written. It is stored in `model.json`."""

    values: tuple[int, ...]
    """The background has the first, and each class one of the others."""
    rule: Literal["exact", "listed", "binary", "soft"] = "exact"
    """Any further value is unknown, is background, is the one class, or is the one class from half its level on."""
    palette: tuple[int, ...] | None = None
    """If the values are indices into a palette, this has each index's red, green and blue in turn."""

    @classmethod
    def of(cls, about: dict[str, Any]) -> Self:
        return cls(tuple(about["values"]), about["rule"], about["palette"] and tuple(about["palette"]))

    def about(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def classes(self) -> tuple[str, ...]:
        """These are the names of the foreground classes."""
        return tuple(map(name_of, self.values[1:]))

    def numbered(self, mask: np.ndarray) -> np.ndarray:
        """Give each pixel's class number, with 0 for the background.

        Raises:
            ValueError: The mask has a value that is unknown, which is the error's text.
        """
        if self.rule == "binary":
            return (mask != 0).astype(np.uint8)
        if self.rule == "soft":
            levels = brightness(mask)
            full = 1 if levels.max() <= 1 else brightness(np.array(self.values[1]))
            return (levels >= full / 2).astype(np.uint8)
        numbers = np.zeros(mask.shape, np.uint8)
        for number, value in enumerate(self.values[1:], 1):
            numbers[mask == value] = number
        if self.rule == "exact" and (unknown := (numbers == 0) & (mask != self.values[0])).any():
            raise ValueError(name_of(mask[unknown][0]))
        return numbers

    def pixels(self, numbers: np.ndarray) -> np.ndarray:
        """Give class numbers the masks' own values. Colours get a last axis of red, green and blue."""
        values = np.array(self.values)
        if values.max() >= FIRST_COLOUR:
            return unpacked(values).astype(np.uint8)[numbers]
        return values.astype(np.int32 if values.min() < 0 else np.min_scalar_type(values.max()))[numbers]

    def describe(self) -> str:
        background, first = map(name_of, self.values[:2])
        return {
            "exact": f"{background} is background, and each other value is a class",
            "listed": "values that data.masks does not list are background",
            "binary": f"0 is background, and every other value is the class {first}",
            "soft": f"one class with soft edges, which are cut at half of {first}",
        }[self.rule]
