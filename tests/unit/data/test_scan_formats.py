"""One DICOM file, DICOM series or NIfTI file at a time."""

import gzip
import itertools
import shutil
import traceback
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from scan_files import AXIAL, MARK, ct, mri, save_dicom, save_nifti, save_series

from fedray import InputError
from fedray.data.intensities import Evidence
from fedray.data.readers import dicom, scans

REAL = Path("/work/shared/data/dicom")
RAMP = np.arange(12, dtype=np.uint16).reshape(3, 4) * 100
needs_real_files = pytest.mark.skipif(not REAL.exists(), reason="needs pydicom's sample files")


def read(path):
    return scans.read(Path(path), "it")


def grey(path):
    return read(path).pixels[..., 0]


def refused(path):
    with pytest.raises(InputError) as caught:
        read(path)
    assert MARK not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def changed(path, **elements):
    dataset = pydicom.dcmread(path)
    dataset.update(elements)
    dataset.save_as(path)


@needs_real_files
def test_every_real_file_is_read_or_refused_for_its_frames():
    frames = {"emri_small.dcm": 10, "examples_ybr_color.dcm": 30}
    for path in REAL.iterdir():
        if path.name in frames:
            assert refused(path).startswith(f"it has {frames[path.name]} frames.")
        else:
            assert read(path).pixels.std() > 0


@needs_real_files
@pytest.mark.parametrize(("pattern", "count"), [("MR_small*", 4), ("693_*", 2)])
def test_the_encodings_of_a_real_image_give_one_array(pattern, count):
    first, *others = [read(path).pixels for path in REAL.glob(pattern)]
    assert [np.array_equal(first, other) for other in others] == [True] * (count - 1)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless])
def test_stored_values_are_rescaled(syntax):
    save_dicom("a.dcm", RAMP, syntax=syntax, RescaleSlope=2, RescaleIntercept=-1024)
    assert np.array_equal(grey("a.dcm"), RAMP * 2.0 - 1024)


def test_a_modality_table_is_applied():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [3, 1, 16])
    table.add_new("LUTData", "US", [5, 50, 500])
    save_dicom("a.dcm", np.array([[0, 1, 2, 3]], np.uint16), "DX", ModalityLUTSequence=[table])
    assert grey("a.dcm").tolist() == [[5, 5, 50, 500]]


def test_monochrome1_is_the_same_picture_with_the_same_window():
    save_dicom("a.dcm", RAMP, "CR", BitsStored=12, WindowCenter=[500, 9], WindowWidth=[1000, 9])
    inverse = {"PhotometricInterpretation": "MONOCHROME1", "WindowCenter": 3596, "WindowWidth": 1000}
    save_dicom("b.dcm", 4095 - RAMP, "CR", BitsStored=12, **inverse)
    assert np.array_equal(grey("a.dcm"), grey("b.dcm"))
    assert read("a.dcm").window == read("b.dcm").window == (0, 999)


def test_an_x_ray_with_no_window_has_its_bit_depth_and_a_ct_has_neither():
    assert read(save_dicom("a.dcm", RAMP, "DX", BitsStored=12)).window == (0, 4095)
    assert read(save_dicom("b.dcm", RAMP, "CT", WindowCenter=40, WindowWidth=400)).window is None


def test_padding_becomes_black():
    save_dicom("a.dcm", np.array([[30000, -1000, 40, 30001]], np.int16))
    dataset = pydicom.dcmread("a.dcm")
    dataset.add_new("PixelPaddingValue", "SS", 30000)
    dataset.add_new("PixelPaddingRangeLimit", "SS", 30001)
    dataset.save_as("a.dcm")
    assert grey("a.dcm").tolist() == [[-1000, -1000, 40, -1000]]


def test_a_palette_and_ybr_become_rgb():
    save_dicom("a.dcm", np.array([[0, 1]], np.uint8), "US", PhotometricInterpretation="PALETTE COLOR")
    dataset = pydicom.dcmread("a.dcm")
    for colour, entries in {"Red": [0, 65535], "Green": [0, 0], "Blue": [65535, 0]}.items():
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [2, 0, 16])
        dataset.add_new(f"{colour}PaletteColorLookupTableData", "OW", np.array(entries, "<u2").tobytes())
    dataset.save_as("a.dcm")
    ybr = np.array([[[29, 255, 107], [76, 85, 255]]], np.uint8)
    save_dicom("b.dcm", ybr, "US", PhotometricInterpretation="YBR_FULL")
    for name in ("a.dcm", "b.dcm"):
        assert np.allclose(read(name).pixels, [[[0, 0, 255], [255, 0, 0]]], atol=1)


def test_a_baseline_jpeg_is_read_as_pillow_reads_it():
    colours = np.broadcast_to(np.array([200, 40, 90], np.uint8), (16, 16, 3)).copy()
    Image.fromarray(colours).save("a.jpg")
    dataset = pydicom.dcmread(save_dicom("a.dcm", colours, "XC", PhotometricInterpretation="RGB"))
    dataset.PhotometricInterpretation = "YBR_FULL_422"
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    dataset.PixelData = pydicom.encaps.encapsulate([Path("a.jpg").read_bytes()])
    dataset.save_as("a.dcm")
    assert np.allclose(read("a.dcm").pixels, np.asarray(Image.open("a.jpg")), atol=1)


@pytest.mark.parametrize(
    "directions", [AXIAL, (-1, 0, 0, 0, 1, 0), (0, 1, 0, 0, 0, -1), (1, 0, 0, 0, 0, -1), (1, 0, 0, 0, 0.96, -0.28)]
)
def test_a_series_is_its_nifti_conversion_and_its_mask_goes_back_in_place(directions):
    volume = ct(shape=(5, 6, 7))
    save_series("s", volume, directions, suffix="")
    row, column = np.reshape(directions, (2, 3))
    affine = np.eye(4)
    affine[:3] = np.column_stack([0.8 * row, 0.5 * column, 3 * np.cross(row, column), [10, 20, 30]]) * [[-1], [-1], [1]]
    converted = nibabel.Nifti1Image(volume.T, affine).as_reoriented([[0, 1], [1, -1], [2, 1]])
    save_nifti("s.nii.gz", np.asarray(converted.dataobj), converted.affine)

    series, nifti = read("s"), read("s.nii.gz")
    assert scans.is_scan(Path("s")) and series.modality == "CT" and nifti.modality is None
    assert np.array_equal(series.pixels, nifti.pixels) and np.allclose(series.affine, nifti.affine, atol=1e-4)
    assert nibabel.aff2axcodes(series.affine) == ("S", "P", "L")
    mask = nibabel.load(scans.write_mask(series.pixels[..., 0] > 0, Path("s"), Path("mask")))
    assert np.array_equal(mask.dataobj, volume.T > 0) and np.allclose(mask.affine, affine, atol=1e-4)


def test_an_axial_series_keeps_its_rows_and_columns():
    save_series("s", ct())
    assert np.array_equal(grey("s"), ct()) and np.allclose(read("s").spacing, (3, 0.5, 0.8))


@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 4, 5, 2), (3, 4, 1), (3, 4)])
def test_a_mask_goes_back_to_any_orientation_with_a_clean_header(shape):
    voxels = mri(shape=shape)
    first_channel = voxels[..., 0] if len(shape) == 4 else voxels
    for order in itertools.permutations(range(3)):
        like = save_nifti("a.nii", voxels, np.diag([2, -3, 4, 1])[:, [*order, 3]])
        written = scans.write_mask(grey(like).astype(int), like, Path("mask.1"))
        mask = nibabel.load(written)
        assert np.array_equal(mask.dataobj, first_channel) and np.array_equal(mask.affine, nibabel.load(like).affine)
        assert np.array_equal(scans.read_mask(written, "it").pixels[..., 0], grey(like))
        assert written.name == "mask.1.nii.gz" and MARK.encode() not in gzip.decompress(written.read_bytes())


def test_a_mask_keeps_its_numbers_and_has_no_fractions():
    like = save_dicom("a.dcm", RAMP, RescaleIntercept=-1024, PhotometricInterpretation="MONOCHROME1")
    mask = scans.read_mask(like, "it").pixels
    assert np.array_equal(Image.open(scans.write_mask(mask, like, Path("mask"))), RAMP)
    with pytest.raises(InputError, match=r"it holds 0\.5, but a mask holds whole numbers"):
        scans.read_mask(save_nifti("a.nii", np.full((2, 2, 2), 0.5)), "it")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda paths: paths[2].unlink(), "lie 6 mm apart, and other slices 3 mm"),
        (lambda paths: shutil.copy(paths[2], "s/copy.dcm"), "copy.dcm lie at one position"),
        (lambda paths: save_dicom("s/x.dcm", RAMP), "it: x.dcm belongs to another series"),
        (lambda paths: changed(paths[2], Rows=4), "has another size"),
        (lambda paths: changed(paths[2], ImageOrientationPatient=[0, 1, 0, 0, 0, -1]), "lies in another plane"),
        (lambda paths: changed(paths[2], ImagePositionPatient=None), "has no position"),
        (lambda paths: changed(paths[2], NumberOfFrames=2), "has 2 frames"),
        (lambda paths: paths[2].write_bytes(paths[2].read_bytes()[:-9]), "cut short"),
    ],
)
def test_a_faulty_series_is_refused_by_name(spoil, message):
    spoil(save_series("s", ct(shape=(6, 8, 8))))
    assert message in refused("s") and ".dcm" in refused("s")


def test_no_header_text_is_quoted(caplog, recwarn):
    path = save_dicom("a.dcm", RAMP, MARK.upper(), RescaleSlope="1.23456", RescaleIntercept=0)
    assert read(path).modality is None
    whole = path.read_bytes()
    for good in (b"1.23456", b"MONOCHR", b"1.2.840"):
        path.write_bytes(whole.replace(good, MARK.encode()))
        assert "is not a readable DICOM image" in refused(path)
    assert MARK not in caplog.text + "".join(str(warning.message) for warning in recwarn)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dim": [3, 2000, 2000, 2000, 1, 1, 1, 1]}, "past the limit of 500 million"),
        ({"dim": [3, 700, 700, 700, 1, 1, 1, 1]}, "cut short"),
        ({"dim": [4, 2, 2, 2, 100, 1, 1, 1]}, "has 100 frames"),
        ({"vox_offset": 2**30}, "header past the limit"),
        ({"srow_x": 0}, "no usable orientation"),
        ({"datatype": 32, "bitpix": 64}, "complex"),
    ],
)
def test_a_nifti_header_is_refused_before_its_voxels(fields, message):
    header = nibabel.load(save_nifti("a.nii", mri())).header
    for field, value in fields.items():
        header[field] = value
    Path("a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(2000)))
    assert message in refused("a.nii.gz")


def test_other_bad_files(monkeypatch):
    for name in ("a.dcm", "a.nii", "a.nii.gz"):
        Path(name).write_text(MARK * 100)
        assert refused(name).startswith("it is not a")
    assert "NaN" in refused(save_nifti("b.nii", np.full((2, 2, 2), np.nan)))
    changed(save_dicom("b.dcm", RAMP), Rows=20000, Columns=20000)
    assert "80 megapixels" in refused("b.dcm")
    monkeypatch.setattr(dicom, "MAX_INFLATED_BYTES", 10_000)
    save_dicom("c.dcm", np.zeros((200, 200), np.uint8), syntax=uid.DeflatedExplicitVRLittleEndian)
    assert "unpacks past the limit" in refused("c.dcm")


def test_names():
    names = ["a.b.NII.GZ", "a.b.dcm", "1.2.840", "IM1"]
    assert [scans.stem(Path(name)) for name in names] == ["a.b", "a.b", "1.2.840", "IM1"]
    Path("README").write_text("words")
    paths = [save_dicom("1.2.840", RAMP), save_dicom("DICOMDIR", RAMP), Path("README")]
    assert list(map(scans.is_scan, paths)) == [True, False, False]


def test_ct_has_one_window_and_mri_ignores_its_gain_and_a_hot_voxel():
    units = np.array([[[-3024], [-500], [0], [3000]]])
    assert scans.intensities(units, "CT", None).ravel().tolist() == [-1, -0.5, 0, 1]
    assert scans.intensities(units, "CT", (-500, 1500)).ravel().tolist() == [-1, -1, -0.5, 1]
    plain = mri(shape=(16, 16, 16, 1))
    bright = plain * 3000
    bright[0, 0, 0] = 1e9
    scaled = scans.intensities(bright, "MR", None)
    assert np.allclose(scaled[1:], scans.intensities(plain, None, None)[1:], atol=1e-5) and scaled.max() == 3
    assert np.all(scans.intensities(np.zeros((2, 2, 1)), None, None) == -1)


def test_ct_is_known_by_its_air():
    phase = np.random.default_rng(0).integers(-4096, 4096, (16, 16, 16))
    kinds = [Evidence.of(scans.Scan(voxels[..., None])).kind for voxels in (ct(), mri(), phase)]
    assert kinds == ["hounsfield", "relative", "relative"]
