"""Files are read as a viewer shows them."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from image_files import dataset, save, write_folders
from PIL import Image

import fedray
from fedray.data.readers import images, sources
from fedray.data.settings import Data

COLOUR = np.random.default_rng(0).integers(4096, size=(6, 10, 3), dtype=np.uint16)
GREY = (COLOUR[..., 0] // 16).astype(np.uint8)


def decoded(name, full_depth=True):
    pixels = images.read(Path(name), name, full_depth)
    assert images.read_form(Path(name), name, full_depth).shape == pixels.shape
    return pixels


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def test_16_bit_colour_keeps_its_low_byte():
    tifffile.imwrite("plain.tif", COLOUR, photometric="rgb")
    tifffile.imwrite("lzw.tif", COLOUR, photometric="rgb", compression="lzw", byteorder=">")
    tifffile.imwrite("planes.tif", np.moveaxis(COLOUR, 2, 0), photometric="rgb", planarconfig="separate")
    Path("plain.png").write_bytes(imagecodecs.png_encode(COLOUR))
    Path("opaque.png").write_bytes(imagecodecs.png_encode(np.dstack([COLOUR, np.full((6, 10), 65535, np.uint16)])))
    Path("plain.ppm").write_bytes(b"P6 10 6 65535 " + COLOUR.astype(">u2").tobytes())
    for name in ("plain.tif", "lzw.tif", "planes.tif", "plain.png", "opaque.png", "plain.ppm"):
        assert np.array_equal(decoded(name), COLOUR), name
    assert np.array_equal(decoded("plain.tif", full_depth=False), COLOUR >> 8)


def test_white_is_zero_is_inverted_at_any_depth():
    tifffile.imwrite("deep.tif", 65535 - COLOUR[..., 0], photometric="miniswhite")
    tifffile.imwrite("bytes.tif", 255 - GREY, photometric="miniswhite")
    assert np.array_equal(decoded("deep.tif"), COLOUR[..., :1])
    assert np.array_equal(decoded("bytes.tif")[..., 0], GREY)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_a_turned_image_keeps_its_proportions(suffix):
    save(f"turned.{suffix}", np.rot90(GREY), exif=turned(6), lossless=True)
    assert np.array_equal(decoded(f"turned.{suffix}")[..., 0], GREY)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_colour_is_turned_as_8_bit_colour_is(orientation):
    for name, pixels in (("deep.tif", COLOUR >> 4), ("bytes.tif", (COLOUR >> 4).astype(np.uint8))):
        tifffile.imwrite(name, pixels, photometric="rgb", extratags=[(0x0112, "H", 1, orientation)])
    assert np.array_equal(decoded("deep.tif"), decoded("bytes.tif"))


def test_a_png_may_state_its_turn_after_its_pixels():
    save("plain.png", np.rot90(GREY))
    chunk = b"eXIf" + turned(6).tobytes()[6:]
    content = Path("plain.png").read_bytes()
    late = content[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    for label in "ab":
        Path("late", label).mkdir(parents=True)
        Path("late", label, "0.png").write_bytes(late + content[-12:])
    assert np.array_equal(sources.read_images("", Data(name="late")).splits["train"].pixels[0, ..., 0], GREY)


@pytest.mark.parametrize("thumbnail_first", [False, True])
@pytest.mark.parametrize("marked", [0, 1])
@pytest.mark.parametrize("pixels", [GREY[..., None], COLOUR], ids=["grey", "deep colour"])
def test_a_thumbnail_is_not_a_page(thumbnail_first, marked, pixels):
    pages = [(pixels.squeeze(), 0), (GREY[::2, ::2], marked)]
    with tifffile.TiffWriter("scan.tif") as file:
        for page, kind in reversed(pages) if thumbnail_first else pages:
            file.write(page, subfiletype=kind)
    assert np.array_equal(decoded("scan.tif"), pixels)


def test_a_stack_of_pages_is_refused():
    tifffile.imwrite("stack.tif", np.stack([GREY, GREY]), photometric="minisblack")
    with pytest.raises(fedray.InputError, match="several pages"):
        decoded("stack.tif")


def test_images_as_they_really_come():
    ramp = np.tile(np.linspace(0, 255, 16).astype(np.uint8), (16, 1))
    rgb, sideways = np.stack([ramp] * 3, axis=2), Image.Exif()
    sideways[0x0112] = 6
    forms = {
        "grey.PNG": ramp,
        "colour é.bmp": rgb,
        "alpha.png": np.dstack([np.full_like(rgb, 255), ramp]),
        "deep.png": ramp.astype(np.uint16) * 257,
        "deep.tiff": ramp.astype(np.uint16) * 257,
        "large.png": np.kron(ramp, np.ones((3, 2), np.uint8)),
        "palette.gif": Image.fromarray(rgb).quantize(),
    }
    for label in "ab":
        for name, pixels in forms.items():
            save(f"mixed/{label}/{name}", pixels)
        save(f"mixed/{label}/turned.jpg", np.rot90(ramp), exif=sideways, quality=100)
    split = sources.read_images("", Data(name=str(Path("mixed").absolute()), size=16)).splits["train"]
    assert split.shape == (16, 16, 3) and np.abs(split.pixels * 255 / split.value_range[1] - rgb).max() < 4


def test_the_cache_decodes_once_and_notices_changes():
    write_folders()
    first = dataset("scans").train.array
    stamp = first.stat().st_mtime_ns
    assert dataset("scans").train.array.stat().st_mtime_ns == stamp
    save("scans/train/bénin/0.png", np.full((8, 8), 7, np.uint8))
    changed = dataset("scans").train
    assert (changed.pixels[changed.rows[0]] == 7).all() and not first.exists()
