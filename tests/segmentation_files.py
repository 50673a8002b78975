"""Tiny cases to segment: bright boxes on noise."""

from pathlib import Path

import numpy as np
from PIL import Image


def case(seed, sides=(16, 16), classes=1):
    """Give 8-bit pixels and their class numbers. Each class is a box of its own brightness, off the centre."""
    rng = np.random.default_rng(seed)
    mask = np.zeros(sides, np.uint8)
    for number in range(1, classes + 1):
        corner = [rng.integers(side - 6) for side in sides]
        mask[tuple(slice(start, start + rng.integers(4, 7)) for start in corner)] = number
    return (rng.integers(60, size=sides) + mask * (180 // classes)).astype(np.uint8), mask


def save(pixels, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_cases(folder, count, sides=lambda row: (16, 16), values=(0, 255)) -> Path:
    """Write images/ and masks/ of PNG files, and give their table. The cases come from three sites in turn."""
    folder = Path(folder).absolute()
    lines = ["path,mask,site"]
    for row in range(count):
        image, mask = case(row, sides(row), len(values) - 1)
        save(image, folder / f"images/{row}.png")
        save(np.array(values, np.uint8)[mask], folder / f"masks/{row}.png")
        lines.append(f"images/{row}.png,masks/{row}.png,{'abc'[row % 3]}")
    table = folder / "cases.csv"
    table.write_text("\n".join(lines) + "\n")
    return table
