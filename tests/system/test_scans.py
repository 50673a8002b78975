"""Whole runs on DICOM and NIfTI."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, cli, train
from PIL import Image
from scan_files import MARK, UID_MARK, ct, mri, save_dicom, save_nifti, save_series

import fedray

LABELS = ("well", "ill")
SMALL = {"model": "mlp", "clients": 2}


def block(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/scans.md").read_text(), re.DOTALL)[1]


def probabilities(run, source):
    return fedray.predict(run.folder, source).select_dtypes(float).to_numpy()


def test_the_pages_example_runs_and_keeps_header_text_out_of_everything(capfd):
    rows = ["path,label,site,patient"]
    for number in range(30):
        volume = ct(number, (4 + number % 2, 8, 8), is_ill=number % 2)
        path = f"{number}" if number % 3 else f"{number}.nii.gz"
        save_series(f"ct/{path}", volume) if number % 3 else save_nifti(f"ct/{path}", volume)
        rows.append(f"{path},{LABELS[number % 2]},{'Lyon' if number < 15 else 'Oslo'},p{number}")
    Path("ct/cases.csv").write_text("\n".join(rows))
    Path("ct.yaml").write_text(block("yaml"))
    save_series("new/a", ct())
    save_nifti("new/b.nii", ct())

    printed = []
    for line in block("sh").splitlines():
        _, verb, *arguments = shlex.split(line)
        quick = ["runtime.actors=0", "rounds=2", "data.shape=[4,8,8,1]"] * (verb == "run")
        printed.append(str(cli(verb, *arguments, *quick)))
    text = "".join([*printed, *capfd.readouterr()])
    assert "Hounsfield" in text and "new/a," in text and "new/b.nii," in text
    assert json.loads(Path("runs/ct/model.json").read_text())["intensities"]["kind"] == "hounsfield"

    files = [path for folder in ("runs", ".cache") for path in Path(folder).rglob("*") if path.is_file()]
    assert {"mlflow.db", "report.html", "MLmodel"} <= {path.name for path in files}
    for content in (text.encode(), *map(Path.read_bytes, files)):
        assert MARK.encode() not in content and UID_MARK.encode() not in content


def test_predict_and_an_outside_guide_scale_scans_as_training_did():
    for number in range(30):
        label = LABELS[number % 2]
        save_nifti(f"ct/{label}/{number}.nii", ct(number, (4 + number % 3, 8, 8), is_ill=number % 2))
        save_nifti(f"mri/{label}/{number}.nii", mri(number))
    for number in range(4):
        save_series(f"guide/{LABELS[number % 2]}/{number}", ct(number, (3, 6, 6), is_ill=number % 2))
    settings = {**SMALL, "data.name": "ct", "data.scale": [-200, 800], "weighting.kind": "fedvg"}
    run = train({**settings, "weighting.data": "guide"})

    tested = pd.read_csv(run.folder / "predictions.csv")
    alone = np.concatenate([probabilities(run, f"ct/{path}") for path in tested["path"]])
    assert np.allclose(alone, tested.select_dtypes(float), atol=1e-5)
    together = probabilities(run, "guide")
    assert np.array_equal(together[2], probabilities(run, "guide/well/0")[0])
    assert np.array_equal(together[2], probabilities(run, ct(0, (3, 6, 6))[None, ..., None])[0])

    save_series("other", ct(), modality="MR")
    with pytest.raises(fedray.InputError, match="other is in arbitrary units, as MRI is, but each training scan is CT"):
        probabilities(run, "other")
    with pytest.raises(fedray.InputError, match=r"weighting\.data: .* in arbitrary units"):
        train({**settings, "weighting.data": "mri"})


def test_a_number_is_learnt_from_scans():
    rows = [f"{save_nifti(f'{number}.nii', mri(number))},{number + 0.5}" for number in range(30)]
    Path("ages.csv").write_text("\n".join(["path,label", *rows]))
    run = train({**SMALL, "data.name": "ages.csv", "task": "regression"})
    brighter = save_nifti("brighter.nii", mri(0, gain=1000))
    assert np.allclose(probabilities(run, brighter), probabilities(run, "ages.csv")[0], atol=1e-3)


def test_a_model_of_8_bit_images_takes_an_x_ray_as_it_is_shown():
    for number in range(30):
        Path("shown", LABELS[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mri(number, (8, 8)).astype(np.uint8)).save(f"shown/{LABELS[number % 2]}/{number}.png")
    run = train({**SMALL, "data.name": "shown"})
    save_dicom("new/0.dcm", mri(0, (8, 8)).astype(np.uint16) * 257, "DX")
    assert np.array_equal(probabilities(run, "new"), probabilities(run, "shown/well/0.png"))
