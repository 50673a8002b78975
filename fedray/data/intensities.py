"""A scan's physical values become a model's input by a rule that suits its kind. One run has one rule."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from fedray.base.errors import InputError
from fedray.data.scan import Scan

Window = tuple[float, float]
Kind = Literal["hounsfield", "relative", "displayed"]
"""CT has absolute units, MRI has arbitrary ones, and a picture such as an X-ray states how it is displayed."""

CT_WINDOW = (-1000.0, 1000.0)

_PERCENTILES = (0.5, 99.5)
_BRIGHTEST = 3.0
"""A small bright lesion reaches a model as at most this, which is one whole range beyond white."""
_AIR = (-1100, -800)
_BELOW_AIR = (-1450, -1150)
_LEAST_SHARE_OF_AIR = 0.01
_FAT = -30
"""Nearly any part of a CT has a value below this. MRI has none, even when it has been standardised."""
_NAMES: dict[Kind, str] = {
    "hounsfield": "CT in Hounsfield units",
    "relative": "in arbitrary units, as MRI is",
    "displayed": "a picture with its own black and white, as an X-ray is",
}


class Evidence(NamedTuple):
    """One scan shows this about its kind."""

    kind: Kind
    is_stated: bool
    """Whether its file says so. Otherwise its values do."""
    may_be_ct: bool = False
    """Whether it could be a part of a CT that has no air in it."""

    @classmethod
    def of(cls, scan: Scan) -> "Evidence":
        if scan.window:
            return cls("displayed", True)
        if scan.modality:
            return cls("hounsfield" if scan.modality == "CT" else "relative", True)
        if all(map(_has_air, np.moveaxis(scan.pixels, -1, 0))):
            return cls("hounsfield", False)
        return cls("relative", False, may_be_ct=bool(scan.pixels.min() < _FAT))


@dataclass(frozen=True)
class Rule:
    """`choose` picks it for the training scans, `model.json` stores it, and `apply` prepares any one scan by it."""

    kind: Kind
    setting: Window | Literal["normalised"] | None = None
    """This is `data.scale`, which takes the place of the kind's own black and white."""

    @classmethod
    def choose(
        cls, evidence: Sequence[Evidence], setting: Window | Literal["normalised"] | None, where: Callable[[int], str]
    ) -> Self:
        """Choose the rule that all these scans can share, or refuse them."""
        surest = max(range(len(evidence)), key=lambda row: (evidence[row].is_stated, evidence[row].kind != "relative"))
        rule = cls(evidence[surest].kind, setting)
        for row, own in enumerate(evidence):
            if not rule.suits(own):
                raise InputError(
                    f"{where(row)} {_seems(own)}, but {where(surest)} {_seems(evidence[surest])}. One model cannot "
                    f"scale both alike. Train on one kind{_way_out(own)}."
                )
        return rule

    @classmethod
    def of_run(cls, about: dict[str, Any]) -> Self | None:
        """Read the rule back from `model.json`. A run that was not trained on scans has none."""
        if not (stored := about.get("intensities")):
            return None
        setting = stored["setting"]
        return cls(stored["kind"], (setting[0], setting[1]) if isinstance(setting, list | tuple) else setting)

    def about(self) -> dict[str, Any]:
        """Give the rule's part of `model.json`."""
        return {"intensities": {**asdict(self), "description": self.describe()}}

    def describe(self) -> str:
        if self.setting == "normalised":
            return "normalised already, so left as they are"
        if self.setting or self.kind == "hounsfield":
            black, white = self.setting or CT_WINDOW
            units = f"{_NAMES['hounsfield']}, where " if self.kind == "hounsfield" else ""
            advice = "" if self.setting else " (data.scale sets another window)"
            return f"{units}{black:.5g} is black and {white:.5g} is white{advice}"
        if self.kind == "displayed":
            return "each file's own window, or else its bit depth, gives black and white"
        return "arbitrary units, so each scan's own percentiles {} and {} are black and white".format(*_PERCENTILES)

    def suits(self, evidence: Evidence) -> bool:
        """`data.scale` settles the kind of any scan whose file does not state one."""
        is_settled = self.setting is not None and not evidence.is_stated
        return evidence.kind == self.kind or is_settled or (self.kind == "hounsfield" and evidence.may_be_ct)

    def check(self, evidence: Evidence, where: str) -> None:
        """Refuse a further scan that is of another kind than the training scans."""
        if not self.suits(evidence):
            raise InputError(f"{where} {_seems(evidence)}, but each training scan is {_NAMES[self.kind]}.")

    def apply(self, scan: Scan, where: str) -> np.ndarray:
        """Give a scan as float32 with black at −1 and white at 1, or refuse it for its kind."""
        self.check(Evidence.of(scan), where)
        return self.scaled(scan)

    def scaled(self, scan: Scan) -> np.ndarray:
        """Do as `apply` does, for a scan that is known to suit the rule."""
        if self.setting == "normalised":
            return scan.pixels.astype(np.float32)
        return intensities(scan.pixels, "CT" if self.kind == "hounsfield" else None, self.setting or scan.window)


def intensities(pixels: np.ndarray, modality: str | None, window: Window | None) -> np.ndarray:
    """Give one scan as float32, with black at −1 and white at 1.

    A `window`, which is `data.scale` or else the scan's own, gives black and white. Without one, CT has `CT_WINDOW`,
    and each channel of anything else has its own percentiles. `Rule` makes these choices for a whole run.
    """
    values = pixels.astype(np.float32)
    if window := window or (CT_WINDOW if modality == "CT" else None):
        _put_on(values, window, 1.0)
    else:
        for channel in np.moveaxis(values, -1, 0):
            _put_on(channel, _own_range(channel), _BRIGHTEST)
    return values


def _put_on(values: np.ndarray, window: Window, brightest: float) -> None:
    black, white = window
    values -= black
    values /= (white - black) / 2
    values -= 1
    values.clip(-1, brightest, out=values)


def _own_range(values: np.ndarray) -> Window:
    """White is measured without the background, so that it does not depend on how much of that there is."""
    black = float(np.percentile(values, _PERCENTILES[0]))
    brighter = values[values > black]
    return black, float(np.percentile(brighter, _PERCENTILES[1])) if len(brighter) else black + max(1.0, abs(black))


def _has_air(values: np.ndarray) -> bool:
    """Air is a peak with next to nothing just below it, unlike the tail of a phase image or a difference."""
    air, below = (np.count_nonzero((values > low) & (values < high)) for low, high in (_AIR, _BELOW_AIR))
    return bool(air >= _LEAST_SHARE_OF_AIR * values.size and air > 10 * below)


def _seems(evidence: Evidence) -> str:
    return f"{'is' if evidence.is_stated else 'seems to be'} {_NAMES[evidence.kind]}"


def _way_out(evidence: Evidence) -> str:
    return "" if evidence.is_stated else " or, if they are in the same units, set data.scale=[black,white]"
