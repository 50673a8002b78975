"""Generated DICOM and NIfTI files, each with marked text in its header."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom import uid

MARK = "Zebedee"
UID_MARK = "1.2.826.0.1.77665544"
AXIAL = (1, 0, 0, 0, 1, 0)


def save_dicom(path, stored, modality="CT", series=None, syntax=uid.ExplicitVRLittleEndian, **elements):
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax.is_compressed else syntax
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    colours = elements.pop("PhotometricInterpretation", "MONOCHROME2")
    dataset.set_pixel_data(stored, colours, elements.pop("BitsStored", 8 * stored.itemsize))
    marked = ("PatientName", "PatientID", "InstitutionName", "SeriesDescription", "AccessionNumber")
    series_uid = uid.generate_uid(f"{UID_MARK}.", [str(series or path)])
    dataset.update({**dict.fromkeys(marked, MARK), "Modality": modality, "SeriesInstanceUID": series_uid, **elements})
    if syntax.is_compressed:
        dataset.compress(syntax)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def save_series(folder, volume, directions=AXIAL, suffix=".dcm", prefix="", **elements):
    """Save slices × rows × columns of 3 × 0.5 × 0.8 mm, under names that are not in the order of the slices."""
    normal = np.cross(directions[:3], directions[3:])
    names = np.random.default_rng(1).permutation(len(volume))
    return [
        save_dicom(
            Path(folder, f"{prefix}{name}{suffix}"),
            stored.astype(np.int16),
            series=f"{folder}{prefix}",
            ImagePositionPatient=np.round([10, 20, 30] + 3 * place * normal, 4).tolist(),
            ImageOrientationPatient=list(directions),
            PixelSpacing=[0.5, 0.8],
            **elements,
        )
        for place, (name, stored) in enumerate(zip(names, volume))
    ]


def save_nifti(path, voxels, affine=None):
    image = nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine)
    for field in ("descrip", "aux_file", "db_name", "intent_name"):
        image.header[field] = MARK
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", MARK.encode()))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return Path(path)


def ct(seed=0, shape=(4, 8, 8), is_ill=False):
    """Give soft tissue between two slabs of air, in Hounsfield units. An ill one is denser."""
    units = np.random.default_rng(seed).integers(-100, 100, shape) + 600 * is_ill
    units[..., [0, -1]] = -1000
    return units.astype(np.int16)


def mri(seed=0, shape=(4, 8, 8), gain=1.0):
    return (np.random.default_rng(seed).integers(0, 100, shape) * gain).astype(np.float32)
