import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from task_files import patients, saved, stays

from fedray import InputError
from fedray.data.readers import sources
from fedray.data.table_data import Category, Number
from fedray.settings.loading import load


def read(path, **settings):
    loaded = load({"data.name": path, **{key.replace("__", "."): value for key, value in settings.items()}})
    return sources.load(loaded.data, loaded.reading)


def names(dataset):
    return [feature.name for feature in dataset.features]


def test_features_by_hand_from_the_training_rows_alone():
    Path("t.csv").write_text(
        "dose,ward,label,split\n1,north,a,train\n5,South,b,train\n,south,a,train\n3,south,b,train\n3,,a,train\n"
        "7,east,a,test\nNA, NORTH ,b,test\n900,north,a,val\n900,north,b,val\n"
    )
    dataset = read("t.csv")
    assert dataset.features == (Number("dose", 3, 2**0.5, True), Category("ward", ("", "north", "south")))
    test = dataset.splits["test"]
    np.testing.assert_allclose(test.values[test.rows], [[4 / 2**0.5, 0, 0, 0, 0], [0, 1, 0, 1, 0]])
    assert any("'east' on line 7" in note for note in dataset.notes)


def test_every_way_to_save_a_table_gives_the_same_data():
    frame = patients()
    frame.loc[::9, "dose"] = np.nan
    frame.to_csv("european.csv", sep=";", decimal=",", na_rep="-", index=False, encoding="utf-8-sig")
    frame.to_csv("pandas.tsv", sep="\t", na_rep="NA")
    frame.to_excel("book.xlsx", startrow=2, index=False)
    frame.to_json("lines.jsonl", orient="records", lines=True)
    frame.rename(columns=str.upper).to_csv("loud.csv", index=False, quoting=1)
    clean = read(saved(frame))
    for other in ("european.csv", "pandas.tsv", "book.xlsx", "lines.jsonl", "loud.csv", lambda: frame):
        assert read(other).fingerprint == clean.fingerprint, other


@pytest.mark.parametrize(
    ("title", "values"),
    [
        ("id", lambda rows: rows % 7),
        ("Encounter ID", lambda rows: rows % 50),
        ("caseId", lambda rows: rows % 50),
        ("MRN", lambda rows: rows * 977 % 1009),
        ("Unnamed: 0", lambda rows: rows),
        ("record", lambda rows: 3 * rows + 100),
        ("shuffled", lambda rows: rows * 7 % 160),
        ("chart", lambda rows: 10**7 + rows * 9973 % 100_003),
        ("person", lambda rows: [f"P-{row}" for row in rows]),
        ("Case No.", lambda rows: rows // 3),
        ("USUBJID", lambda rows: rows // 3),
        ("Surname", lambda rows: [f"Name {row // 4}" for row in rows]),
        ("twice", lambda rows: np.maximum(rows, 1)),
        ("with_gaps", lambda rows: np.where(rows % 9, rows, np.nan)),
        *[
            ("admitted", lambda rows, form=form: pd.to_datetime(rows % 28, unit="D").strftime(form))
            for form in ("%F", "%Y/%m/%d", "%d-%m-%Y", "%d-%b-%y", "%d%b%Y", "%b %d, %Y", "%Y%m%d", "%H:%d")
        ],
        ("seen", lambda rows: [f"2020-01-{row % 28:02}" if row % 28 else "pending" for row in rows]),
    ],
)
def test_an_id_or_a_date_is_no_feature_unless_it_is_listed(title, values):
    path = saved(patients().assign(**{title: values(np.arange(160))}))
    dataset = read(path)
    assert names(dataset) == ["age", "dose", "ward"] and any(title in note for note in dataset.notes)
    assert names(read(path, data__columns={"features": ["age", title]})) == ["age", title]


def test_measurements_that_all_differ_are_features():
    rng = np.random.default_rng(0)
    frame = patients(40).assign(
        platelets=rng.choice(np.arange(150_000, 450_000), 40, replace=False), lipid=rng.random(40)
    )
    assert names(read(saved(frame))) == ["age", "dose", "ward", "platelets", "lipid"]


def test_a_patient_id_keeps_a_patient_on_one_side():
    dataset = read(saved(patients().assign(patient_id=np.arange(160) // 4)))
    assert not set(dataset.train.patients) & set(dataset.splits["test"].patients)
    assert names(dataset) == ["age", "dose", "ward"]


@pytest.mark.parametrize("cell", ["<5", "12 mg", "1,500"])
def test_a_cell_that_is_no_number_is_named(cell):
    frame = patients().astype({"dose": object})
    frame.loc[30, "dose"] = cell
    with pytest.raises(InputError, match=f"line 32: dose is '{cell}'.*data.columns.categories"):
        read(saved(frame))


def test_numbers_can_be_categories():
    dataset = read(saved(patients().assign(grade=np.arange(160) % 3)), data__columns={"categories": ["Grade"]})
    assert dataset.features[-1] == Category("grade", ("0", "1", "2"))


def test_a_table_of_files_or_text_is_not_trained_on_its_other_columns():
    with pytest.raises(InputError, match="path: File"):
        read(saved(patients().assign(File=[f"{row}.png" for row in range(160)])))
    with pytest.raises(InputError, match="text: Report"):
        read(saved(patients().assign(Report=[f"the patient was seen on day {row}" for row in range(160)])))
    Path("scans").mkdir()
    for row in range(160):
        Image.new("L", (1, 1)).save(f"scans/ISIC_{row}.jpg")
    with pytest.raises(InputError, match="path: image_id"):
        read(saved(patients().assign(image_id=[f"ISIC_{row}" for row in range(160)])))


def test_the_labels_decide_the_task_only_where_they_leave_no_doubt():
    assert read(saved(patients())).task == "classification"
    assert read(saved(stays())).task == "regression"
    days = saved(patients().assign(label=np.arange(160) % 30))
    with pytest.raises(InputError, match="30 different whole numbers"):
        read(days)
    assert len(read(days, task="classification").classes) == 30
    train = read(days, task="regression").train
    assert np.array_equal(train.numbers, train.origins % 30)


def test_a_regression_names_a_row_with_no_number():
    frame = stays()
    frame.loc[3, "label"] = np.nan
    with pytest.raises(InputError, match="line 5 has no number"):
        read(saved(frame))
    assert sum(map(len, read(saved(frame), data__skip_unlabelled=True).splits.values())) == 159


@pytest.mark.parametrize(
    ("frame", "settings", "cause"),
    [
        (patients().drop(columns="label"), {}, "no column named label"),
        (patients()[["label", "site"]], {}, "no column that can be a feature"),
        (pd.concat([patients(), patients()[["age"]]], axis=1), {}, "two columns are named age"),
        (patients(), {"data__size": 8}, "data.size"),
        (patients(), {"task": "language"}, "task.kind"),
        (patients(), {"data__columns": {"features": ["agee"]}}, "Did you mean age"),
    ],
)
def test_a_table_that_cannot_train_says_why(frame, settings, cause):
    with pytest.raises(InputError, match=cause):
        read(saved(frame), **settings)


def test_a_line_that_is_not_json_is_named():
    Path("t.jsonl").write_text(json.dumps({"age": 1, "label": "a"}) + "\n\n{'age': 2}\n")
    with pytest.raises(InputError, match="line 3: it is not JSON"):
        read("t.jsonl")


@pytest.mark.parametrize("form", ["{} kg", "{}kg", "${}", "1{}/80", "1.0{},5", "1,0{},000", "{}\u00a0000"])
def test_a_whole_column_of_amounts_with_units_is_not_taken_for_categories(form):
    with pytest.raises(InputError, match=r"line 2: weight is .*plain number"):
        read(saved(patients().assign(weight=[form.format(50 + row % 40) for row in range(160)])))


def test_a_few_doses_and_many_codes_are_categories():
    rows = range(160)
    frame = patients().assign(
        tablet=[f"{5 + row % 3} mg" for row in rows], room=[f"{row % 7}{'ABC'[row % 3]}" for row in rows]
    )
    assert [len(feature.categories) for feature in read(saved(frame)).features[-2:]] == [3, 21]


def test_another_columns_commas_do_not_turn_thousands_into_decimals():
    frame = patients().assign(cells=["1,500", "900"] * 80, codes=["1,2", "3,4"] * 80)
    with pytest.raises(InputError, match="cells is '1,500', which may be thousands"):
        read(saved(frame), data__columns={"categories": ["codes"]})


def test_one_repeated_fraction_is_constant():
    assert Number.of("dose", np.full(115, 0.1)).std == 0
    assert names(read(saved(patients().assign(saline=0.1)))) == ["age", "dose", "ward"]


def test_genotypes_are_not_spellings_of_one_category():
    feature = Category.of("gene", ["AA", "Aa", "aa", "aa", "other", "Other"])
    assert feature.categories == ("AA", "Aa", "Other", "aa")
    assert feature.places(["aa", "Aa", "AA", "OTHER"]).tolist() == [3, 1, 0, 2]


def test_inpatient_is_a_feature_and_not_a_misspelt_patient():
    assert names(read(saved(patients().assign(inpatient=[True, False] * 80))))[-1] == "inpatient"


def test_an_id_that_repeats_is_offered_as_the_patient():
    assert "{patient: MRN}" in " ".join(read(saved(patients().assign(MRN=np.arange(160) // 3))).notes)
