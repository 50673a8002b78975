"""Tables of images, as CSV files and as workbooks."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from image_files import dataset, in_order, notes, refused, save, save_all, write_folders
from PIL import Image

from fedray.timing.devices import DeviceTable

OWN_NAMES = {"path": "File Name", "label": "Diagnosis", "site": "Hospital", "split": "Set"}


def write_table(rows, path="t.csv"):
    Path(path).write_text("\n".join(rows))
    return path


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_hospitals_own_columns_give_the_clean_tables_data(suffix):
    table = write_folders()
    table.to_csv("scans/clean.csv", index=False)
    own = table.rename(columns=OWN_NAMES).assign(subject_id=1)
    own.to_csv("scans/own.csv", sep=";")
    own.to_excel("scans/own.xlsx", startrow=2, startcol=1)
    message = refused(f"scans/own.{suffix}")
    assert "File Name, Diagnosis, Hospital" in message and "data.columns" in message
    data = dataset(f"scans/own.{suffix}", columns=OWN_NAMES)
    assert data.fingerprint == dataset("scans/clean.csv").fingerprint and set(data.train.sites) == {"A", "B"}
    assert "not used: subject_id." in notes(data)
    assert "no column named Patient" in refused(f"scans/own.{suffix}", columns={**OWN_NAMES, "patient": "Patient"})
    assert dataset(f"scans/own.{suffix}", columns={**OWN_NAMES, "site": ""}).train.sites is None


def test_a_column_for_each_class():
    save_all([f"{row}.png" for row in range(36)])
    cells = ["1.0,0.000e+00,", "0,yes,0", ",,1"]
    rows = ["image,MEL,NV,BCC", *(f"{row},{cells[row % 3]}" for row in range(36))]
    columns = {"path": "image", "label": ["MEL", "NV", "BCC"]}
    data = dataset(write_table(rows), columns=columns)
    assert data.classes == ("MEL", "NV", "BCC") and in_order(data)[1].tolist() == [0, 1, 2] * 12
    rows[1:4] = ["0,1,1,", "1,,,", "2,1,-1,"]
    assert "line 4: 2 has a missing or uncertain value, not 0 or 1, for NV" in refused(
        write_table(rows), columns=columns
    )
    findings = in_order(dataset("t.csv", columns=columns, skip_unlabelled=True))[1]
    assert findings[:3].tolist() == [[1, 1, 0], [0, 0, 0], [1, 0, 0]]


def test_ids_with_no_extension_or_folder():
    paths = [f"part{row % 2}/images/{row:04}.png" for row in range(36)]
    save_all(paths)

    def listing(names):
        return write_table(["path,label", *(f"{name},{row % 2}" for row, name in enumerate(names))])

    wanted = dataset(listing(paths)).fingerprint
    for spell in (lambda path: path[:-4], lambda path: path[-8:].upper(), lambda path: int(path[-8:-4])):
        assert dataset(listing(map(spell, paths))).fingerprint == wanted
    save_all(["thumbnails/0003.png"])
    assert "line 5: 3 could be" in refused("t.csv")
    Path(paths[3]).unlink()
    assert "line 5: there is no file" in refused(listing([*paths[:3], "0003.png"]))


def test_a_workbook_is_read_as_its_sheet_shows_it():
    save_all([f"{row:03}.png" for row in range(60)])
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the study"])
    sheet = workbook.create_sheet("Scans")
    sheet.append(["path", "label", "patient"])
    for row in range(60):
        sheet.append([row, float(row // 30), row // 2])
        sheet.cell(row + 2, 3).number_format = "0000"
    for row in range(2, 62, 2):
        sheet.merge_cells(start_row=row, end_row=row + 1, start_column=3, end_column=3)
    workbook.save("t.xlsx")
    data = dataset("t.xlsx")
    assert data.classes == ("0", "1")
    assert data.train.patients.tolist() == [f"{row // 2:04}" for row in data.train.rows]
    workbook.copy_worksheet(sheet)
    workbook.save("t.xlsx")
    assert "Scans, Scans Copy" in refused("t.xlsx")
    assert dataset("t.xlsx", sheet="Scans").fingerprint == data.fingerprint
    Path("t.xlsx").write_bytes(Path("t.xlsx").read_bytes()[:-50])
    assert "not a readable workbook" in refused("t.xlsx")


def test_devices_from_a_workbook():
    speeds = {"client": [0, 1], "samples_per_second": [1500, 80], "upload_mbps": [1.125, 2], "download_mbps": [20, 8]}
    pd.DataFrame(speeds).to_excel("devices.xlsx")
    fleet = DeviceTable(path="devices.xlsx").fleet(2, None)
    assert np.array(list(vars(fleet).values()))[:3].tolist() == [[1500, 80], [1.125, 2], [20, 8]]


def replace_text(old, new):
    Path("scans/labels.csv").write_text(Path("scans/labels.csv").read_text().replace(old, new))


@pytest.mark.parametrize(
    ("spoil", "causes"),
    [
        (
            lambda: Path("scans/train/class 2/1.png").write_bytes(Path("scans/train/class 2/1.png").read_bytes()[:60]),
            ["line 3", "not a readable"],
        ),
        (lambda: Path("scans/train/class 2/1.png").unlink(), ["line 3", "no file"]),
        (lambda: save("scans/train/class 2/1.png", Image.new("1", (10_000, 9_000))), ["line 3", "megapixels"]),
        (
            lambda: save("scans/train/class 2/1.png", np.full((8, 8), np.nan, np.float32), format="TIFF"),
            ["line 3", "NaN"],
        ),
        (lambda: replace_text(",class 2,B,test", ",rare,B,test"), ["line 87", "'rare'"]),
        (lambda: replace_text(",class 2,B,val", ",class 2,#N/A,val"), ["line 63", "site '#N/A'"]),
        (lambda: replace_text(",val\n", ",holdout\n"), ["line 62", "holdout"]),
        (lambda: replace_text("class 2/4.png", "class 2/1.png"), ["line 6", "line 3"]),
    ],
)
def test_a_bad_row_is_named(spoil, causes):
    write_folders().to_csv("scans/labels.csv", index=False)
    spoil()
    message = refused("scans/labels.csv")
    assert all(cause in message for cause in ["labels.csv", *causes]), message
