"""Whole runs on users' own files and objects, and predictions from them."""

import io
import json
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MODELS, blobs, cli, model_bytes, refusal, save_blobs, train
from image_files import NAMES, dataset, save, save_all, write_folders
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms
from torchvision.datasets import ImageFolder

import fedray
from fedray.data.readers import npz
from fedray.methods.guide import special_guide
from fedray.methods.weighting import FedVG

SMALL = {"clients": 2, "model": "mlp"}
Guide = namedtuple("Guide", ["guide", "notes"])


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


def test_a_model_or_weights_that_do_not_fit_are_refused():
    assert "10 classes" in refusal({"model": f"{MODELS}:too_few_outputs"})
    save_file({"head.weight": torch.zeros(3, 3)}, "wrong.safetensors")
    assert "stage1.conv.weight is absent" in refusal({"model.weights": "wrong.safetensors"})
    torch.save({}, "pickled.pt")
    assert "never opened" in refusal({"model.weights": "pickled.pt"})


def guide_of(own="own.npz", **weighting):
    return Guide(*special_guide(FedVG(**weighting), dataset(own), None))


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


def test_a_warm_session_notices_changed_files():
    write_folders()
    with fedray.warm():
        first = train({"data": "scans", "clients": 2})
        save("scans/train/new/0.png", blobs(1)[0][0])
        assert (
            len(train({"data": "scans", "clients": 2}).details["test_recall"]) == len(first.details["test_recall"]) + 1
        )


def chances(run, source):
    return run.predict(source).iloc[:, 2:].to_numpy()


@pytest.mark.parametrize("gain", [1, 16])
def test_a_files_prediction_is_the_same_in_any_company(gain):
    images, labels = blobs(90)
    run = train(SMALL, data=(images if gain == 1 else images.astype(np.uint16) * gain, labels))
    forms = [np.array, lambda x: np.kron(x, np.ones((2, 3), np.uint8)), lambda x: np.dstack([x] * 3)]
    if gain == 1:
        forms += [lambda x: x.astype(np.uint16) * 257, lambda x: np.float32(x / 250), np.float32]
    else:
        forms += [lambda x: x.astype(np.uint16) * 16, lambda x: np.where(x == x.max(), 65535, x * np.uint16(16))]
    paths = [f"new/{row}.tif" for row in range(16)]
    save_all(paths, [forms[row % len(forms)](image) for row, image in enumerate(images)])
    alone = np.concatenate([chances(run, path) for path in paths])
    rng = np.random.default_rng(0)
    for _ in range(6):
        company = rng.permutation(16)[: rng.integers(2, 16)]
        Path("company.csv").write_text("\n".join(["path", *(paths[row] for row in company)]))
        assert np.array_equal(chances(run, "company.csv"), alone[company])


def test_an_input_on_another_scale_is_converted_or_refused():
    images, labels = blobs(90)
    deep = images.astype(np.uint16)
    on_bytes = train(SMALL, data=(images, labels))
    on_12_bits = train(SMALL, data=(deep * 16, labels))
    for same in (deep * 257, images / 255, images * 1.0, np.concatenate([images[:9] / 255, images[9:]])):
        np.testing.assert_allclose(chances(on_bytes, same), chances(on_bytes, images), atol=1e-5)
    np.testing.assert_allclose(chances(on_12_bits, images), chances(on_12_bits, deep * 16), atol=0.01)
    for run, other in (
        (on_bytes, deep * 16),
        (on_bytes, images / 60 - 2),
        (on_12_bits, deep * 257),
        (on_12_bits, images / 255),
    ):
        with pytest.raises(fedray.InputError, match=r"Image 0 has pixels from .* far outside"):
            run.predict(other)


def test_a_normalised_dataset_predicts_alike_from_its_files_or_refuses():
    write_folders()
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.25, 0.3])])
    folder = ImageFolder("scans/train", transform)
    tensors = torch.stack([image for image, _ in folder])
    run = train(SMALL, data=folder)
    wanted = run.model(tensors[:1]).softmax(1).detach()
    np.testing.assert_allclose(chances(run, folder.samples[0][0]), wanted, atol=1e-5)
    np.testing.assert_allclose(chances(run, tensors[0].numpy()), wanted, atol=1e-5)
    on_tensors = train(SMALL, data=(tensors, folder.targets))
    for unnormalised in ("scans/test", blobs(20, (8, 8, 3))[0] / 255):
        with pytest.raises(fedray.InputError, match="trained on normalised pixels"):
            on_tensors.predict(unnormalised)

    guide = guide_of(folder, data="scans/train").guide
    np.testing.assert_allclose(np.sort(guide.pixels.ravel()), np.sort(tensors.ravel()), atol=1e-5)


def test_files_are_refused_after_a_transform_that_predict_cannot_repeat():
    write_folders()
    folder = ImageFolder("scans/train", transforms.Compose([transforms.ToTensor(), transforms.Lambda(lambda x: 1 - x)]))
    run = train(SMALL, data=folder)
    with pytest.raises(fedray.InputError, match="went through Lambda"):
        run.predict("scans/test")
    wanted = run.model(folder[0][0][None] * 2 - 1).softmax(1).detach()
    np.testing.assert_allclose(chances(run, folder)[:1], wanted, atol=1e-5)


def test_model_json_is_enough_to_prepare_an_input():
    images, labels = blobs(90, (8, 8, 6))
    slices = images.astype(np.int16) * 8 - 1000
    slices[:, 0, 0] = -32768
    run = train({**SMALL, "data.shape": [8, 8, 6]}, data=(slices, labels))
    about = json.loads((run.folder / "model.json").read_text())
    black, white = about["value_range"]
    inputs = (2 * (torch.tensor(slices * 1.0).float() - black) / (white - black) - 1).clamp(
        -about["clip"], about["clip"]
    )
    np.testing.assert_allclose(chances(run, slices), run.model(inputs.movedim(-1, 1)).softmax(1).detach(), atol=1e-5)


def test_a_workbook_with_its_own_columns_trains_resumes_and_predicts():
    write_folders().rename(columns={"path": "File", "label": "Finding"}).to_excel("scans/t.xlsx")
    settings = {**SMALL, "data": "scans/t.xlsx", "data.columns": {"path": "File", "label": "Finding"}}
    run = fedray.resume(train(settings).folder, {"rounds": 3}, quiet=True)
    assert model_bytes(run) == model_bytes(train({**SMALL, "data": "blobs.npz", "rounds": 3}))
    assert len(run.predict("scans/t.xlsx")) == 108


def test_predict_takes_the_objects_that_a_run_trains_on():
    images, labels = blobs(90, (8, 8, 3))
    run = train(SMALL, data=(images, labels))
    paletted = [Image.fromarray(image).quantize() for image in images[:4]]
    images = np.stack([picture.convert("RGB") for picture in paletted])
    paths = [f"{row}.png" for row in range(4)]
    save_all(paths, paletted)
    wanted = chances(run, images)
    tensors = torch.utils.data.TensorDataset(torch.tensor(images / 255).movedim(-1, 1), torch.tensor(labels[:4]))
    mixed = [images[0], images[1] / 255, images[2].astype(np.uint16) * 257, paletted[3]]
    for source in (paletted, paths, tensors, mixed, [{"image": image} for image in paletted], images.tolist()):
        np.testing.assert_allclose(chances(run, source), wanted, atol=1e-5)
    np.testing.assert_allclose(chances(run, paletted[0]), wanted[:1], atol=1e-5)
