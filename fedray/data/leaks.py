"""Images and patients that are both trained on and scored on."""

from collections.abc import Callable, Iterator

import numpy as np
import xxhash

from fedray.data import spelling


def image_hashes(pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Give some rows of an image store each a number that only identical images share."""
    digests = (xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels[row]).data) for row in rows.tolist())
    return np.fromiter(digests, np.uint64, len(rows))


def repeated_images(
    trained: np.ndarray,
    scored: np.ndarray,
    split: str,
    where_trained: Callable[[int], str],
    where: Callable[[int], str],
) -> Iterator[str]:
    """Describe the images of a split that also train, given both splits' numbers from `image_hashes`."""
    repeats = np.flatnonzero(np.isin(scored, trained))
    if len(repeats):
        twin = int((trained == scored[repeats[0]]).argmax())
        yield (
            f"{len(repeats):,} of {len(scored):,} {split} images are identical to a training image, so its scores may "
            f"be too good. For one, {where(int(repeats[0]))} is {where_trained(twin)}."
        )


def shared_patients(trained: np.ndarray | None, scored: np.ndarray | None, split: str) -> Iterator[str]:
    """Describe the patients of a split who also train, however their ids are spelt."""
    if trained is None or scored is None:
        return
    known = {spelling.plain_form(str(patient)) for patient in np.unique(trained).tolist()}
    patients = [str(patient) for patient in np.unique(scored).tolist()]
    both = [name for name in patients if spelling.plain_form(name) in known and not spelling.is_missing(name)]
    if both:
        yield (
            f"{len(both):,} of {len(patients):,} {split} patients are in train too, so its scores will be too good: "
            f"{spelling.listed(both, 5)}."
        )
