"""The guide set that the server scores clients' models on."""

from dataclasses import replace

import numpy as np

from fedray.base.errors import InputError, suggest
from fedray.base.randomness import stream
from fedray.data.dataset import Dataset, Split
from fedray.data.readers import images, sources
from fedray.methods.weighting import Guided


def special_guide(weighting: Guided, dataset: Dataset, root: str | None) -> tuple[Split | None, list[str]]:
    """A guide set other than the data's own guide half, if the settings ask for one, and notes about it."""
    if weighting.label_map and weighting.data is None:
        raise InputError("weighting.label_map would be ignored without weighting.data. Set both, or neither.")
    if weighting.data is None and weighting.max_samples is None and weighting.imbalance == 1 and not weighting.shift:
        return None, []
    guide, notes = _outside(weighting, dataset, root) if weighting.data else (dataset.splits["guide"], [])
    guide = guide.take(stream(0, "guide thinning").permutation(len(guide)))
    strata, keep = guide.strata, np.ones(len(guide), bool)
    for label in range(len(dataset.classes)):
        rows = np.flatnonzero(strata == label)
        keep[rows[max(1, round(len(rows) * weighting.imbalance**label)) :]] = False
    guide = guide.take(np.flatnonzero(keep)[: weighting.max_samples])
    array = images.fit_all(guide.pixels, guide.rows, dataset.train.shape)
    array = _shifted(array, weighting.shift, guide.value_range) if weighting.shift else array
    return replace(guide, array=array, rows=np.arange(len(guide))), [
        *notes,
        f"The guide set has {len(guide):,} images.",
    ]


def _shifted(pixels: np.ndarray, strength: float, value_range: tuple[float, float]) -> np.ndarray:
    """At full strength: a Gaussian blur of 1/28 of each side, and channel gains from 0.75 to 1.25."""
    from scipy.ndimage import gaussian_filter

    (low, high), (_, *sides, channels) = value_range, pixels.shape
    blurred = gaussian_filter(pixels.astype(np.float32), (0, *(strength * side / 28 for side in sides), 0))
    gains = 1 + strength * np.linspace(-0.25, 0.25, channels, dtype=np.float32)
    return ((blurred - low) * gains + low).clip(low, high)


def _outside(weighting: Guided, dataset: Dataset, root: str | None) -> tuple[Split, list[str]]:
    assert weighting.data
    source = sources.read("weighting.data", weighting.data, root, None)
    guide = source.splits.get("val", source.splits["train"])
    if guide.labels.shape[1:] != dataset.train.labels.shape[1:] or (dataset.multi_label and weighting.label_map):
        raise InputError("weighting.data: a multi-label guide set needs the data's own label columns, and no map.")
    if dataset.multi_label:
        return guide, []
    for name, target in weighting.label_map.items():
        for value, known, whose in ((name, source.classes, "outside"), (target, dataset.classes, "training")):
            if value is not None and value not in known and not (value.isdigit() and int(value) < len(known)):
                raise InputError(f"weighting.label_map: the {whose} data has no {value!r}. {suggest(value, known)}")

    own = {name.casefold(): number for number, name in enumerate(dataset.classes)}
    own_named, outside_named = (not all(map(str.isdigit, names)) for names in (dataset.classes, source.classes))
    by_number = {str(number): number for number in range(len(own))} if own_named else {}

    def match(number: int, name: str) -> int:
        usual = str(number) if outside_named and not own_named else name
        target = weighting.label_map.get(name, weighting.label_map.get(str(number), usual) if outside_named else usual)
        return -1 if target is None else {**by_number, **own}.get(target.casefold(), -1)

    matches = np.array([match(number, name) for number, name in enumerate(source.classes)])
    labels = matches[guide.labels]
    if (labels < 0).all():
        raise InputError(f"weighting.data: no class of {weighting.data} matches the data's. Set weighting.label_map.")
    left = [name for name, found in zip(source.classes, matches) if found < 0]
    notes = [f"{len(left)} guide classes are left out: {', '.join(left[:12])}{'…' * (len(left) > 12)}."] if left else []
    return replace(guide, labels=labels).take(labels >= 0), notes
