import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MODELS, QUICK, blobs, cli, model_bytes, refusal, save_blobs, train
from PIL import Image
from safetensors.torch import save_file

import fedray
from fedray.data.readers import npz, sources
from fedray.settings.loading import load

NAMES = ("bénin", "class 2", "class 10")


def dataset(name, **more):
    return sources.load(load({"data": {"name": name, **more}}).data)


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def write_folders(root="scans", pattern="{split}/{name}/{row}.png"):
    """The images of `save_blobs`, as files."""
    arrays, rows = np.load(save_blobs()), []
    for split in ("train", "val", "test"):
        for row, (image, [label]) in enumerate(zip(arrays[f"{split}_images"], arrays[f"{split}_labels"])):
            path = pattern.format(split=split, name=NAMES[label], row=row)
            save(Path(root, path), image)
            rows.append({"path": path, "label": NAMES[label], "site": "AB"[row % 2], "split": split})
    return pd.DataFrame(rows)


def test_a_table_trains_to_the_bytes_of_the_npz_and_predicts_with_its_class_names():
    write_folders().to_csv("scans/labels.csv", index=False)
    run = train({"data": "scans/labels.csv", "clients": 3})
    assert model_bytes(run) == model_bytes(train({"data": "blobs.npz", "clients": 3}))
    table = pd.read_csv(io.StringIO(cli("predict", run.folder, "scans/test").stdout))
    assert list(table.columns) == ["path", "prediction", *NAMES]
    assert (table["prediction"] == [Path(path).parent.name for path in table["path"]]).mean() == run["test_accuracy"]


def test_sites_become_clients_and_get_their_own_results():
    table = write_folders().drop(columns="split")
    table.assign(patient=table.index // 6 * 6 + table.index % 2).to_csv("scans/labels.csv", index=False)
    run = train({"data": "scans/labels.csv", "partition": "site"})
    assert set(run.events["client"]) == {0, 1} and list(run.details["sites"]) == ["A", "B"]
    patients = [set(split.patients) for split in dataset("scans/labels.csv").splits.values()]
    assert sum(map(len, patients)) == len(set.union(*patients))


def test_folders_with_and_without_splits_and_with_strays():
    write_folders()
    for stray in (
        "scans/.DS_Store",
        "scans/train/Thumbs.db",
        "scans/train/bénin/._0.png",
        "scans/train/bénin/notes.txt",
    ):
        Path(stray).write_text("x")
    Path("scans/val").rename("scans/Validation")
    Path("scans/test/bénin").rename("scans/test/be\u0301nin")
    whole, cut = dataset("scans"), dataset("scans/train")
    assert whole.classes == cut.classes == NAMES
    assert [len(whole.splits[name]) for name in ("train", "guide", "val", "test")] == [60, 12, 12, 24]
    assert [len(cut.splits[name]) for name in ("train", "guide", "val", "test")] == [43, 2, 3, 12]


def test_the_fedvg_papers_folder_layouts():
    write_folders("covid", "{name}/images/{split}{row}.png")
    write_folders("covid", "{name}/masks/{split}{row}.png")
    Path("covid/README.md.txt").write_text("x")
    assert sum(map(len, dataset("covid").splits.values())) == 108

    images, labels = blobs(30)
    for row, (image, label) in enumerate(zip(images, labels)):
        for path in (f"train/n{label}/images/{row}.JPEG", f"val/images/val_{row}.JPEG", f"test/images/{row}.JPEG"):
            save(f"tiny/{path}", image)
    Path("tiny/train/n0/n0_boxes.txt").write_text("x")
    Path("tiny/val/val_annotations.txt").write_text(
        "".join(f"val_{r}.JPEG\tn{c}\t0\t0\t7\t7\n" for r, c in enumerate(labels))
    )
    tiny = dataset("tiny")
    assert tiny.classes == ("n0", "n1", "n2") and np.bincount(tiny.splits["val"].labels).tolist() == [5, 5, 5]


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
    split = sources.read("", str(Path("mixed").absolute()), None, 16).splits["train"]
    assert split.shape == (16, 16, 3) and np.abs(split.pixels * 255 / split.value_range[1] - rgb).max() < 4


def test_the_cache_decodes_once_and_notices_changes():
    write_folders()
    first = dataset("scans").train.array
    stamp = first.stat().st_mtime_ns
    assert dataset("scans").train.array.stat().st_mtime_ns == stamp
    save("scans/train/bénin/0.png", np.full((8, 8), 7, np.uint8))
    changed = dataset("scans").train
    assert (changed.pixels[changed.rows[0]] == 7).all() and not first.exists()


def test_a_large_npz_is_mapped_from_disk(monkeypatch):
    settings = {"data": save_blobs(), "clients": 3}
    in_memory = train(settings)
    monkeypatch.setattr(npz, "IN_MEMORY_BYTES", 1000)
    assert isinstance(dataset("blobs.npz").train.array, Path)
    assert model_bytes(train(settings)) == model_bytes(in_memory)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: {"images": x / 255, "labels": y + 1},
        lambda x, y: {"x_train": np.moveaxis(x, -1, 1).astype(np.float32), "y_train": np.eye(3)[y]},
        lambda x, y: {"X": x.astype(np.uint16) * 257, "y": np.array(NAMES)[y]},
        lambda x, y: {"train_images": x / 127.5 - 1, "train_labels": y[:, None].astype(float)},
    ],
)
def test_forms_of_npz_train_alike(form):
    images, labels = blobs(90, (8, 8, 3))
    np.savez("clean.npz", train_images=images, train_labels=labels)
    np.savez("other.npz", **form(images, labels))
    clean, other = (train({"data": name, "clients": 3}) for name in ("clean.npz", "other.npz"))
    assert other["test_loss"] == pytest.approx(clean["test_loss"], rel=1e-3)
    np.testing.assert_allclose(other.predict("other.npz").iloc[:, 2:], clean.predict(images).iloc[:, 2:], atol=1e-3)


def test_datasets_as_objects():
    arrays = np.load(save_blobs())
    pairs = {split: (arrays[f"{split}_images"], arrays[f"{split}_labels"]) for split in ("train", "val", "test")}
    tensors = tuple(
        torch.utils.data.TensorDataset(torch.tensor(x[:, None]), torch.tensor(y)) for x, y in pairs.values()
    )
    pictures = {
        split: [(Image.fromarray(image), int(label[0])) for image, label in zip(*pair)] for split, pair in pairs.items()
    }
    wanted = model_bytes(train({"data": "blobs.npz", "clients": 3}))
    assert all(model_bytes(train({"clients": 3}, data=data)) == wanted for data in (pairs, tensors, pictures))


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
        (lambda: replace_text(",class 2,B,val", ",Class 2,B,val"), ["line 63", "one way"]),
        (lambda: replace_text(",val\n", ",holdout\n"), ["line 62", "holdout"]),
        (lambda: replace_text("class 2/4.png", "class 2/1.png"), ["line 6", "line 3"]),
    ],
)
def test_a_bad_row_is_named(spoil, causes):
    write_folders().to_csv("scans/labels.csv", index=False)
    spoil()
    message = refusal({"data": "scans/labels.csv"})
    assert all(cause in message for cause in ["labels.csv", *causes]), message


def replace_text(old, new):
    Path("scans/labels.csv").write_text(Path("scans/labels.csv").read_text().replace(old, new))


def test_bad_archives_are_named(monkeypatch):
    images, labels = blobs(30)
    Path("cut.npz").write_bytes(save_blobs().read_bytes()[:-300])
    np.savez("pickled.npz", images=images, labels=labels.astype(object))
    np.savez("short.npz", images=images, labels=labels[1:])
    np.savez("nan.npz", images=np.where(np.arange(30)[:, None, None] == 4, np.nan, images), labels=labels)
    np.savez("keys.npz", pictures=images)
    with zipfile.ZipFile("boastful.npz", "w") as archive:
        for name in ("images", "labels"):
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": "|u1", "fortran_order": False, "shape": (10**13, 8, 8)}
                )
    causes = {
        "cut": "cut off",
        "pickled": "pickle",
        "short": "29 rows",
        "nan": "row 4",
        "keys": "pictures",
        "boastful": "cut off",
    }
    for name, cause in causes.items():
        message = refusal({"data": f"{name}.npz"})
        assert f"{name}.npz" in message and cause in message
    monkeypatch.setattr("fedray.data.cache.MAX_UNPACKED_BYTES", 100)
    assert "limit" in refusal({"data": "blobs.npz"})


def test_a_model_or_weights_that_do_not_fit_are_refused():
    assert "10 classes" in refusal({"model": f"{MODELS}:too_few_outputs"})
    save_file({"head.weight": torch.zeros(3, 3)}, "wrong.safetensors")
    assert "stage1.conv.weight is absent" in refusal({"model.weights": "wrong.safetensors"})
    torch.save({}, "pickled.pt")
    assert "never opened" in refusal({"model.weights": "pickled.pt"})


def guide_of(**weighting):
    settings = {"data": "own.npz", "clients": 2, "weighting": {"kind": "fedvg", **weighting}}
    return fedray.plan(QUICK, settings).experiment


def test_outside_guide_sets_match_by_name_map_or_number():
    images, labels = blobs(600)
    np.savez("own.npz", images=images, labels=labels, classes=["cat", "dog", "car"])
    other, numbers = blobs(40, (12, 12, 3), classes=4)
    np.savez("named.npz", images=other, labels=numbers, classes=["Dog", "auto", "monkey", "cat"])
    np.savez("numbered.npz", images=other, labels=numbers)
    mapped = guide_of(data="named.npz", label_map={"auto": "car", "cat": None})
    assert np.bincount(mapped.guide.labels).tolist() == [0, 10, 10] and mapped.guide.shape == (8, 8, 1)
    assert any("monkey, cat" in note for note in mapped.notes)
    assert np.bincount(guide_of(data="numbered.npz").guide.labels).tolist() == [10, 10, 10]
    assert np.bincount(guide_of(imbalance=0.5).guide.labels).tolist() == [8, 4, 2]
    assert len(guide_of(max_samples=5).guide) == 5
    sharp, shifted = (guide_of(max_samples=5, shift=shift).guide.pixels for shift in (0, 1))
    assert shifted.mean() == pytest.approx(0.75 * sharp.mean(), rel=0.01) and shifted.std() < 0.75 * sharp.std()
    with pytest.raises(fedray.InputError, match="Did you mean car"):
        guide_of(data="named.npz", label_map={"auto": "cars"})
    own, outside = (
        train({"data": "own.npz", "weighting": {"kind": "fedvg", "data": data}}) for data in (None, "named.npz")
    )
    assert not own.events["weight"].equals(outside.events["weight"])


def test_split_folders_are_told_from_classes():
    write_folders("kaggle", "{split}_set/{name}/{row}.png")
    assert dataset("kaggle").classes == NAMES
    Path("kaggle/train_set/class 2").rename("kaggle/train_set/train")
    assert "train" in dataset("kaggle/train_set").classes
    Path("kaggle/validation").mkdir()
    assert "could both be the val split" in refusal({"data": "kaggle"})


def test_a_prediction_does_not_depend_on_the_files_beside_it():
    images, labels = blobs(90)
    run = train({"clients": 3}, data=(images.astype(np.uint16) * 16, labels))
    save("new/a.png", images[0])
    alone = run.predict("new")
    save("new/b.png", images[1].astype(np.uint16) * 16)
    assert run.predict("new")[:1].equals(alone)
    with pytest.raises(fedray.InputError, match="far outside"):
        run.predict(images * 1000.0)


def test_a_warm_session_notices_changed_files():
    write_folders()
    with fedray.warm():
        first = train({"data": "scans", "clients": 2})
        save("scans/train/new/0.png", blobs(1)[0][0])
        assert (
            len(train({"data": "scans", "clients": 2}).details["test_recall"]) == len(first.details["test_recall"]) + 1
        )
