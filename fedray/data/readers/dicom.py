"""One DICOM file holds one image. Only its numbers are kept, and no message quotes its header."""

import contextlib
import logging
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedray.base.errors import InputError
from fedray.data.readers.images import MAX_PIXELS
from fedray.data.scale import Range
from fedray.data.scan import Scan, check_size

SUFFIXES = (".dcm", ".dicom", ".ima")
MAX_INFLATED_BYTES = 2**28

_PREAMBLE_BYTES = 128
_META_START = _PREAMBLE_BYTES + 16
"""The file meta group's stated length counts from here, after the magic word and the length's own element."""
_MEASURED_MODALITIES = ("CT", "MR", "PT", "NM")
_PICTURED_MODALITIES = ("CR", "DX", "MG", "RG", "XA", "RF", "IO", "PX", "US", "ES", "OP", "OPT", "XC", "GM", "SM")
_GREYS = ("MONOCHROME1", "MONOCHROME2")


def is_dicom(path: Path) -> bool:
    """A file with no extension, or with a number for one as a UID has, is known by its first bytes."""
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:
        return True
    if (suffix and not suffix[1:].isdigit()) or path.name.upper() == "DICOMDIR" or not os.path.isfile(path):  # noqa: PTH113
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:] == b"DICM"
    return False


class File:
    """Opening one reads and checks its header alone."""

    def __init__(self, path: Path, where: str) -> None:
        self.path = path
        self.where = where
        with self._reading("its header is damaged"):
            header = self._read_header()
            if "Rows" not in header:
                raise InputError(f"{where} holds no image: it is a report, a contour or the like. Move it away.")
            if (frames := int(header.get("NumberOfFrames") or 1)) > 1:
                raise InputError(f"{where} has {frames:,} frames. Save one image a file, or a volume as NIfTI.")
            self.is_grey = header.PhotometricInterpretation in _GREYS
            self.shape: tuple[int, ...] = (int(header.Rows), int(header.Columns), 1 if self.is_grey else 3)
            self.series_key = hash(str(uid)) if (uid := header.get("SeriesInstanceUID")) else None
            """Within one process, the files of one series share this number."""
            self.position = _numbers(header, "ImagePositionPatient", 3)
            self.directions = _numbers(header, "ImageOrientationPatient", 6)
            spacing = _numbers(header, "PixelSpacing", 2) or _numbers(header, "ImagerPixelSpacing", 2)
            self.spacing = spacing if spacing and min(spacing) > 0 else None
        check_size(self.shape, where)
        if self.shape[0] * self.shape[1] > MAX_PIXELS:
            raise InputError(f"{where} is past the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it first.")

    def read(self) -> Scan:
        dataset, stored = self._decoded()
        with self._reading("its rescale, window or palette is damaged"):
            pixels, window = _grey(dataset, stored) if self.is_grey else _colour(dataset, stored)
            known = (*_MEASURED_MODALITIES, *_PICTURED_MODALITIES)
            modality = next((code for code in known if code == dataset.get("Modality")), None)
            is_screenshot = not self.is_grey or (dataset.BitsStored <= 8 and pixels.min() >= 0 and modality == "CT")
        is_measured = modality in _MEASURED_MODALITIES and not is_screenshot
        return Scan(np.atleast_3d(pixels), modality, self.spacing, window=None if is_measured else window)

    def read_stored(self) -> Scan:
        """Give the values as they are stored, with no rescale, inversion or palette."""
        return Scan(np.atleast_3d(self._decoded()[1]), spacing=self.spacing)

    def write_mask(self, mask: np.ndarray, target_stem: Path) -> Path:
        target = Path(f"{target_stem}.png")
        Image.fromarray(mask).save(target)
        return target

    def _read_header(self) -> Any:
        import pydicom

        meta = pydicom.filereader.read_file_meta_info(self.path)
        if meta.get("TransferSyntaxUID") == pydicom.uid.DeflatedExplicitVRLittleEndian:  # pydicom inflates all of it.
            with self.path.open("rb") as file:
                file.seek(_META_START + meta.FileMetaInformationGroupLength)
                inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), MAX_INFLATED_BYTES)
            if len(inflated) == MAX_INFLATED_BYTES:
                raise InputError(f"{self.where} unpacks past the limit of {MAX_INFLATED_BYTES // 2**20} MiB.")
        return pydicom.dcmread(self.path, stop_before_pixels=True)

    def _decoded(self) -> tuple[Any, np.ndarray]:
        """pydicom turns YBR into RGB."""
        import pydicom
        from pydicom import uid

        # GDCM may end the process on a damaged stream, so it gets only the forms that no other decoder reads.
        decoders = dict.fromkeys((uid.JPEGBaseline8Bit, uid.JPEG2000, uid.JPEG2000Lossless), "pillow")
        decoders[uid.RLELossless] = "pydicom"
        with self._reading("its pixels are missing, cut short, or compressed in a form that is not read"):
            dataset = pydicom.dcmread(self.path)
            decoder = decoders.get(dataset.file_meta.TransferSyntaxUID, "")
            stored = pydicom.pixels.pixel_array(dataset, decoding_plugin=decoder)
        if stored.ndim > 2 + (dataset.SamplesPerPixel > 1):
            raise InputError(f"{self.where} has {len(stored):,} frames. Save one image a file, or a volume as NIfTI.")
        return dataset, stored

    @contextlib.contextmanager
    def _reading(self, cause: str) -> Iterator[None]:
        """pydicom's errors, warnings and log lines quote header values, so none of them is passed on."""
        from pydicom.errors import InvalidDicomError

        logging.getLogger("pydicom").setLevel(logging.CRITICAL)
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except (InputError, MemoryError):
            raise
        except InvalidDicomError:
            raise InputError(f"{self.where} is not a DICOM file. Replace or remove it.") from None
        except Exception as error:  # pydicom raises a dozen types for a damaged file.
            cause = getattr(error, "strerror", None) or cause
            raise InputError(f"{self.where} is not a readable DICOM image ({cause}). Replace or remove it.") from None


def _numbers(dataset: Any, keyword: str, count: int) -> tuple[float, ...] | None:
    values = np.atleast_1d(np.array(dataset.get(keyword) or (), float))
    return tuple(values.tolist()) if len(values) == count and np.isfinite(values).all() else None


def _colour(dataset: Any, stored: np.ndarray) -> tuple[np.ndarray, Range]:
    from pydicom.pixels import apply_color_lut

    if dataset.PhotometricInterpretation != "PALETTE COLOR":
        return stored[..., :3].astype(np.float32), (0.0, 2.0**dataset.BitsStored - 1)
    colours = apply_color_lut(stored, dataset)[..., :3]
    is_deep = dataset.RedPaletteColorLookupTableDescriptor[2] > 8
    return colours.astype(np.float32) / (257 if is_deep else 1), (0.0, 255.0)


def _grey(dataset: Any, stored: np.ndarray) -> tuple[np.ndarray, Range]:
    """Give the physical values, with black as the least, and the file's own window or else its whole range."""
    values = _rescaled(dataset, stored)
    low, high = _whole_range(dataset, values)
    black, white = _window(dataset) or (low, high)
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        values = low + high - values
        black, white = low + high - white, low + high - black
    is_padding = _is_padding(dataset, stored)
    if is_padding.any() and not is_padding.all():
        values[is_padding] = values[~is_padding].min()
    return values, (black, white)


def _rescaled(dataset: Any, stored: np.ndarray) -> np.ndarray:
    """An enhanced file of one frame keeps its rescale in a functional group."""
    from pydicom.pixels import apply_modality_lut

    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, dataset).astype(np.float32)
    groups = [*dataset.get("PerFrameFunctionalGroupsSequence", ()), *dataset.get("SharedFunctionalGroupsSequence", ())]
    rescale = next((item for group in groups for item in group.get("PixelValueTransformationSequence", ())), dataset)
    slope, intercept = float(rescale.get("RescaleSlope") or 1), float(rescale.get("RescaleIntercept") or 0)
    return (stored * slope + intercept).astype(np.float32)


def _whole_range(dataset: Any, values: np.ndarray) -> Range:
    if tables := dataset.get("ModalityLUTSequence"):
        return 0.0, 2.0 ** tables[0].LUTDescriptor[2] - 1
    if "BitsStored" not in dataset:  # The pixels are floats.
        return float(values.min()), max(float(values.max()), float(values.min()) + 1)
    levels = 2**dataset.BitsStored
    least = -levels // 2 if dataset.PixelRepresentation else 0
    low, high = sorted(_rescaled(dataset, np.array([least, least + levels - 1])).tolist())
    return low, high


def _window(dataset: Any) -> Range | None:
    """A file may offer several windows, and the first is its default."""
    if dataset.get("WindowCenter") in (None, "") or not dataset.get("WindowWidth"):
        return None
    centre, width = (float(np.ravel(value)[0]) for value in (dataset.WindowCenter, dataset.WindowWidth))
    return (centre - width / 2, centre + width / 2 - 1) if width > 1 else None


def _is_padding(dataset: Any, stored: np.ndarray) -> np.ndarray:
    """Some writers give a signed image's padding as an unsigned number, which the cast undoes."""
    ends = [dataset.get(keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    padding = np.array([end for end in ends if isinstance(end, int)], np.int64).astype(stored.dtype)
    return (stored >= padding.min()) & (stored <= padding.max()) if len(padding) else np.zeros(stored.shape, bool)
