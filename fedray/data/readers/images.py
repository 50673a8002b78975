"""One image file, read as a viewer shows it: upright, over black, with black as the least value, at its full depth."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from fedray.base.errors import InputError
from fedray.data.readers.arrays import Shape

SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm"}
MAX_PIXELS = 80_000_000

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "LA")
_TAGS = ExifTags.Base
_METADATA_KEYS = frozenset({"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"})
_SIDEWAYS = (5, 6, 7, 8)
_MIRRORED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}
"""For each EXIF orientation, the axes to mirror once a sideways image has been transposed."""
_WHITE_IS_ZERO = 0
_UNASSOCIATED_ALPHA = (2,)
_MOST_THUMBNAILS = 32


class Form(NamedTuple):
    """The shape and the type of an image's pixels."""

    shape: Shape
    dtype: np.dtype


def read_form(path: Path, where: str, full_depth: bool) -> Form:
    """Tell a file's form from its header alone. Any type but uint8 is given as float32."""
    with _opened(path, where) as image:
        width, height = image.size
        if image.format != "TIFF" and _orientation(image) in _SIDEWAYS:  # Pillow gives a TIFF's size upright.
            width, height = height, width
        channels = 1 if _is_deep_grey(image) or image.mode in _GREY_MODES else 3
        is_deep = _is_deep_grey(image) or (full_depth and _is_deep_colour(image))
        return Form((height, width, channels), np.dtype(np.float32 if is_deep else np.uint8))


def read(path: Path, where: str, full_depth: bool) -> np.ndarray:
    """Decode a file as height × width × channels, in the file's own type."""
    with _opened(path, where) as image:
        if full_depth and _is_deep_colour(image):
            return _deep_colour(path, image)
        return to_array(image, full_depth)


def to_array(image: Image.Image, full_depth: bool) -> np.ndarray:
    """Give a Pillow image as height × width × channels."""
    tags = _tiff_tags(image)
    image.load()
    if _orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    if _is_deep_grey(image):
        pixels = np.asarray(image)[..., None]
        is_16_bit_pgm = image.format == "PPM" and image.mode == "I"
        pixels = pixels.astype(np.uint16 if is_16_bit_pgm else pixels.dtype.newbyteorder("="))
        if full_depth and tags.get(_TAGS.PhotometricInterpretation) == _WHITE_IS_ZERO:
            return (np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1) - pixels
        return pixels
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(image: Any) -> bool:
    """Tell whether a file that has not been loaded yet has 16-bit colour, of which Pillow keeps only 8 bits."""
    if image.mode not in ("RGB", "RGBA") or image.format not in ("TIFF", "PNG", "PPM"):
        return False
    if image.format == "TIFF":
        return image.tag_v2.get(_TAGS.BitsPerSample, (8,))[0] == 16
    tile = image.tile[0]
    if image.format == "PPM":
        return tile.codec_name == "ppm" and tile.args[1] > 255
    return ";16" in tile.args


def _deep_colour(path: Path, image: Any) -> np.ndarray:
    has_alpha = image.mode == "RGBA"
    if image.format == "TIFF":
        import tifffile

        with tifffile.TiffFile(path) as file:
            page = file.pages[image.tell()]
            pixels = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
        has_alpha = image.tag_v2.get(_TAGS.ExtraSamples) == _UNASSOCIATED_ALPHA
        orientation = image.tag_v2.get(_TAGS.Orientation, 1)
    elif image.format == "PNG":
        import imagecodecs

        pixels = imagecodecs.png_decode(path.read_bytes())
        orientation = _orientation(image)
    else:
        tile = image.tile[0]
        samples = np.fromfile(path, ">u2", image.height * image.width * 3, offset=tile.offset)
        pixels = np.rint(samples.reshape(image.height, image.width, 3) * (65535 / tile.args[1]))
        orientation = 1
    colours = pixels[..., :-1] * (pixels[..., -1:] / 65535) if has_alpha else pixels[..., :3]
    upright = colours.swapaxes(0, 1) if orientation in _SIDEWAYS else colours
    return np.flip(upright, _MIRRORED_AXES.get(orientation, ())).astype(np.uint16)


def _orientation(image: Image.Image) -> int:
    """Read the EXIF orientation without decoding, which a PNG's own `getexif` would do."""
    if _METADATA_KEYS.isdisjoint(image.info):
        return 1
    return Image.Image.getexif(image).get(_TAGS.Orientation, 1)


def _tiff_tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _go_to_main_page(image: Image.Image, where: str) -> None:
    """Choose the one full page of a TIFF. Others must be marked as reduced copies, or be at most half as wide."""
    pages = [
        (not _tiff_tags(page).get(_TAGS.NewSubfileType, 0) & 1, page.width)
        for page in itertools.islice(ImageSequence.Iterator(image), _MOST_THUMBNAILS + 1)
    ]
    main = pages.index(max(pages))
    full_pages = [width for is_unmarked, width in pages if is_unmarked and 2 * width > pages[main][1]]
    if len(full_pages) > 1 or len(pages) > _MOST_THUMBNAILS:
        raise InputError(f"{where} has several pages. Save one image a file, or volumes as an .npz.")
    image.seek(main)


@contextlib.contextmanager
def _opened(path: Path, where: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                _go_to_main_page(image, where)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{where} is past the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it first.") from None
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        raise InputError(f"{where} is not a readable image ({error}). Replace or remove it.") from None
