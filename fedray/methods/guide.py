"""The guide set that the server scores clients' models on."""

from dataclasses import replace

import numpy as np

from fedray.base.errors import InputError, suggest
from fedray.base.randomness import stream
from fedray.data import scale, spelling
from fedray.data.dataset import Dataset
from fedray.data.image_data import ImageDataset, ImageSplit, Source
from fedray.data.intensities import Evidence
from fedray.data.readers import arrays, sources
from fedray.data.readers.labelling import Labelled
from fedray.data.scale import Range
from fedray.data.settings import Data
from fedray.data.split import Split
from fedray.methods.weighting import Guided

_LEFT_OUT = -1


def special_guide(weighting: Guided, dataset: Dataset, root: str | None) -> tuple[Split | None, list[str]]:
    """Give a guide set other than the data's own guide half, if the settings ask for one, and notes about it."""
    if weighting.label_map and weighting.data is None:
        raise InputError("weighting.label_map would be ignored without weighting.data. Set both, or neither.")
    if weighting.data is None and weighting.max_samples is None and weighting.imbalance == 1 and not weighting.shift:
        return None, []
    guide = dataset.splits["guide"]
    notes: list[str] = []
    source: Source | Labelled | None = None
    if weighting.data:
        if isinstance(dataset, ImageDataset):
            source = _read_outside(weighting.data, root, dataset)
            _check_kind(source, dataset)
        else:
            source = sources.read_alike("weighting.data", weighting.data, dataset)
        guide, notes = _relabelled(source, weighting, dataset)
    guide = _thinned(guide, weighting, len(dataset.classes))
    if isinstance(dataset, ImageDataset):
        guide = _fitted(guide, weighting.shift, dataset)
        is_plain = isinstance(source, Source) and not source.scale.normalised
        if is_plain and dataset.normalised and dataset.settings.scale is None:
            guide = _normalised(guide, dataset)
    return guide, [*notes, f"The guide set has {len(guide):,} {dataset.noun}."]


def _fitted(guide: ImageSplit, shift: float, dataset: ImageDataset) -> ImageSplit:
    """Copy the guide's images in the training images' shape, and shift their looks."""
    array = arrays.fit_all(guide.pixels, guide.rows, dataset.train.shape)
    if shift:
        array = _shifted(array, shift, guide.value_range)
    return replace(guide, array=array, rows=np.arange(len(guide)))


def _read_outside(name: str, root: str | None, dataset: ImageDataset) -> Source:
    """Read an outside set as it is or, where that leaves a doubt, with the keys that settle the run's own data."""
    own = dataset.settings
    plain = Data(name=name, root=root, legacy=own.legacy, labels="verbatim" if own.labels == "verbatim" else None)
    try:
        if dataset.scale.intensities:  # Outside scans get the window and the shape of the training scans.
            as_scans = plain.model_copy(update={"scale": own.scale, "shape": dataset.train.shape})
            if (source := sources.read_images("weighting.data", as_scans, dataset.task)).scale.intensities:
                return source
        return sources.read_images("weighting.data", plain, dataset.task)
    except InputError:
        alike = own.model_copy(update={"name": name, "root": root, "size": None})
        if dataset.scale.intensities:
            alike = alike.model_copy(update={"shape": dataset.train.shape})
        if alike == plain:
            raise
    return sources.read_images("weighting.data", alike, dataset.task)


def _check_kind(source: Source, dataset: ImageDataset) -> None:
    outside, own = source.scale.intensities, dataset.scale.intensities
    if outside and own:
        own.check(Evidence(outside.kind, is_stated=True), f"weighting.data: {source.where['train'](0)}")


def _thinned[S: Split](guide: S, weighting: Guided, classes: int) -> S:
    """Keep a random part of each class, as `imbalance` and `max_samples` say."""
    guide = guide.take(stream(0, "guide thinning").permutation(len(guide)))
    strata = guide.strata
    keep = np.ones(len(guide), bool)
    for label in range(classes):
        rows = np.flatnonzero(strata == label)
        kept = max(1, round(len(rows) * weighting.imbalance**label))
        keep[rows[kept:]] = False
    return guide.take(np.flatnonzero(keep)[: weighting.max_samples])


def _shifted(pixels: np.ndarray, strength: float, value_range: Range) -> np.ndarray:
    """Blur and tint images. Full strength is a Gaussian of 1/28 of each side, and channel gains from 0.75 to 1.25."""
    from scipy.ndimage import gaussian_filter

    black, white = value_range
    _, *sides, channels = pixels.shape
    blurred = gaussian_filter(pixels.astype(np.float32), (0, *(strength * side / 28 for side in sides), 0))
    gains = 1 + strength * np.linspace(-0.25, 0.25, channels, dtype=np.float32)
    return ((blurred - black) * gains + black).clip(black, white)


def _normalised(guide: ImageSplit, dataset: ImageDataset) -> ImageSplit:
    """Normalise outside images as the training data's own transform does."""
    statistics = dataset.scale.normalisation
    if statistics is None:
        raise InputError(
            "weighting.data: the training images are normalised, and the guide images are not. Normalise them alike, "
            "or set data.scale=normalised to use both as they are."
        )
    unit = scale.converted(guide.pixels, guide.value_range, scale.UNIT_RANGE)
    array = ((unit - statistics.mean) / statistics.std).astype(np.float32)
    return replace(guide, array=array, value_range=scale.CENTRED_RANGE, clip=None)


def _relabelled(source: Source | Labelled, weighting: Guided, dataset: Dataset) -> tuple[Split, list[str]]:
    """Give an outside set's validation split, or else its training split, with the run's own class numbers."""
    guide = source.splits.get("val", source.splits["train"])
    if dataset.task != "classification":
        return guide, []
    if guide.labels.shape[1:] != dataset.train.labels.shape[1:] or (dataset.multi_label and weighting.label_map):
        raise InputError("weighting.data: a multi-label guide set needs the data's own label columns, and no map.")
    if dataset.multi_label:
        if sorted(source.classes) == sorted(dataset.classes):
            guide = replace(guide, labels=guide.labels[:, [source.classes.index(name) for name in dataset.classes]])
        return guide, []
    for name, target in weighting.label_map.items():
        _check_class(name, source.classes, "outside")
        if target is not None:
            _check_class(target, dataset.classes, "training")

    matches = _matches(source.classes, dataset.classes, weighting)
    labels = matches[guide.labels]
    if (labels == _LEFT_OUT).all():
        raise InputError(f"weighting.data: no class of {weighting.data} matches the data's. Set weighting.label_map.")
    left_out = [name for name, match in zip(source.classes, matches) if match == _LEFT_OUT]
    notes = [f"{len(left_out)} guide classes are left out: {spelling.listed(left_out)}."] if left_out else []
    return replace(guide, labels=labels).take(labels != _LEFT_OUT), notes


def _check_class(name: str, classes: tuple[str, ...], whose: str) -> None:
    is_a_number = name.isdigit() and int(name) < len(classes)
    if name not in classes and not is_a_number:
        raise InputError(f"weighting.label_map: the {whose} data has no {name!r}. {suggest(name, classes)}")


def _matches(outside: tuple[str, ...], own: tuple[str, ...], weighting: Guided) -> np.ndarray:
    """Give each outside class its own number: by the map, else by name, else by number where one side has no names."""
    own_has_names = not all(map(str.isdigit, own))
    outside_has_names = not all(map(str.isdigit, outside))
    numbers = {str(number): number for number in range(len(own))} if own_has_names else {}
    numbers |= {name.casefold(): number for number, name in enumerate(own)}

    def match(number: int, name: str) -> int:
        target: str | None = str(number) if outside_has_names and not own_has_names else name
        if outside_has_names:
            target = weighting.label_map.get(str(number), target)
        target = weighting.label_map.get(name, target)
        return _LEFT_OUT if target is None else numbers.get(target.casefold(), _LEFT_OUT)

    return np.array([match(number, name) for number, name in enumerate(outside)])
