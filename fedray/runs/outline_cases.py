"""A few test cases are kept in the run folder with their true and predicted masks, so that a report needs no data."""

import functools
import math

import numpy as np

from fedray.base.determinism import pinned
from fedray.data.case_data import CaseSplit
from fedray.data.own_rows import NOBODY
from fedray.data.store import Store
from fedray.prediction.masks import MaskPredictor
from fedray.reports import outlines
from fedray.reports.outlines import Outlined
from fedray.storage.folder import RunFolder
from fedray.tasks.segmentation import DICE, classes_of, whole_logits

MOST_CASES = 6
_MOST_PIXELS = 2**26
"""The cases are predicted again in the driver, so large volumes get fewer."""
_LONGEST_SIDE = 256


def write(folder: RunFolder, store: Store, observed: np.ndarray, threads: int) -> None:
    """Keep cases that are spread evenly from the worst Dice to the best. Empty ones would show nothing."""
    test = store.examples("test")
    assert isinstance(test, CaseSplit)
    owners = store.owners("test")
    scanning = store.scanning("test")
    rows = np.flatnonzero(test.labels.any(axis=1)) if test.labels.any() else np.arange(len(test))
    ranked = rows[np.argsort(observed[rows, DICE], kind="stable")]
    largest = max(math.prod(case.mask.shape) for case in test.own_cases)
    count = min(MOST_CASES, len(ranked), max(1, _MOST_PIXELS // largest))
    chosen = ranked[np.linspace(0, len(ranked) - 1, count).round().astype(int)]
    is_personal = "local_tensors" in folder.about()
    predictor_of = functools.lru_cache(1)(lambda client: MaskPredictor(folder, client=client))
    assert test.origins is not None
    kept = []
    with pinned(threads):
        for row in chosen:
            image, true = test.whole(row)
            if scanning:
                [image] = scanning.scanners.scan(image[None], owners[[row]])
            predictor = predictor_of(int(owners[row]) if is_personal and owners[row] != NOBODY else None)
            predicted = classes_of(whole_logits(predictor.outputs, image, test.preparation.patch, true.shape))
            views = _views(image.movedim(0, -1).numpy(), true, predicted)
            kept.append(Outlined(int(test.origins[row]), float(observed[row, DICE]), *views))
    outlines.save(folder, kept)


def _views(image: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give an 8-bit picture and the two masks. A volume shows the slice through the middle of its foreground."""
    if true.ndim == 3:
        areas = np.count_nonzero(true, axis=(1, 2)).cumsum()
        middle = int(np.searchsorted(areas, areas[-1] / 2)) if areas[-1] else len(true) // 2
        image, true, predicted = image[middle], true[middle], predicted[middle]
    image = image if image.shape[-1] == 3 else image[..., :1]
    black, white = np.quantile(image, (0.005, 0.995))
    picture = np.rint(255 * ((image - black) / (white - black or 1)).clip(0, 1)).astype(np.uint8)
    return _thinned(picture), _thinned(true), _thinned(predicted)


def _thinned(pixels: np.ndarray) -> np.ndarray:
    step = math.ceil(max(pixels.shape[:2]) / _LONGEST_SIDE)
    return np.array(pixels[::step, ::step])
