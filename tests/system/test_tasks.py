"""MedMNIST's kinds of task. The multi-label and 3D files are generated, in the official layout."""

import hashlib
import http.server
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, real_data, refusal, save_blobs, train

import fedray
from fedray.data.readers import named, npz


@pytest.fixture
def official(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # Importing medmnist makes a folder there.
    from medmnist import evaluator

    def check(run, path, name):
        test, task = np.load(path), named.medmnist_info()[name]["task"]
        chances = run.predict(path).iloc[:, 2:].to_numpy()
        assert run["test_accuracy"] == pytest.approx(evaluator.getACC(test["test_labels"], chances, task))
        assert run["test_auc"] == pytest.approx(evaluator.getAUC(test["test_labels"], chances, task), abs=1e-4)

    return check


@pytest.mark.parametrize(
    ("file", "name"),
    [("breastmnist", "breastmnist"), ("retinamnist", "retinamnist"), ("dermamnist_rebuilt", "dermamnist")],
)
def test_binary_ordinal_and_multi_class(file, name, official):
    Path(f"{name}.npz").symlink_to(real_data(file))
    official(train({"data.name": name.upper(), "data.root": ".", "rounds": 1}), f"{name}.npz", name)


def test_multi_label(official):
    rng, arrays = np.random.default_rng(0), {}
    for split in ("train", "val", "test"):
        labels = (rng.random((300, 14)) < 0.2).astype(np.uint8)
        stripes = np.repeat(labels, 2, axis=1)[:, :, None] * 200 + rng.integers(50, size=(300, 28, 28))
        arrays |= {f"{split}_images": stripes.astype(np.uint8), f"{split}_labels": labels}
    np.savez("chestmnist.npz", **arrays)
    run = train(
        {"data": "chestmnist", "data.root": ".", "clients": 3, "weighting": "fedvg", "rounds": 5, "local.lr": 0.5}
    )
    official(run, "chestmnist.npz", "chestmnist")
    assert run["test_auc"] > 0.8


@pytest.mark.parametrize("model", ["cnn", "lenet", "mlp", "resnet18"])
def test_volumes(model, official):
    path = save_blobs("nodulemnist3d.npz", (12, 8, 8), shape=(28, 28, 28), classes=2)
    settings = {"data": "nodulemnist3d", "data.root": ".", "model": model, "model.input_size": 16, "local.crop": 1}
    official(train({**settings, "clients": 2, "rounds": 1}), path, "nodulemnist3d")


def test_all_18_sets_are_known_at_all_their_sizes(monkeypatch):
    asked = []
    monkeypatch.setattr("fedray.data.download.download", lambda url, md5, target: asked.append((url, target.name)))
    monkeypatch.setattr(npz, "read", lambda path, classes: None)
    for name in named.medmnist_info():
        for size in (28, 64) if name.endswith("3d") else (28, 64, 128, 224):
            named.read(name, ".", size)
    assert len(set(asked)) == 12 * 4 + 6 * 2 and all(f"/{file}" in url for url, file in asked)
    assert "28, 64, 128, 224" in refusal({"data": "bloodmnist", "data.size": 32})


@pytest.fixture
def served(monkeypatch):
    """A loopback server in place of MedMNIST's, which sends the first `length` bytes of a made-up file."""
    content = save_blobs("whole.npz", classes=2).read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        length = len(content)

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: self.length])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        info = named.medmnist_info()["breastmnist"]
        monkeypatch.setitem(info, "url", f"http://127.0.0.1:{server.server_port}/breastmnist.npz")
        monkeypatch.setitem(info, "MD5", hashlib.md5(content).hexdigest())
        monkeypatch.setenv("FEDRAY_DATA", "downloads")
        yield Handler
        server.shutdown()


def test_a_download_is_whole_or_absent(served):
    served.length -= 10
    assert f"save it as {Path('downloads/breastmnist.npz').absolute()}" in refusal({"data": "breastmnist"})
    assert [path.name for path in Path("downloads").iterdir() if path.stat().st_size] == []
    served.length += 10
    assert train({"data": "breastmnist", "clients": 2}).details["test_recall"].keys() == {"malignant", "normal, benign"}


def test_torchvision_reads_its_own_files(monkeypatch):
    monkeypatch.setattr("torchvision.datasets.FashionMNIST.mirrors", [])
    Path("FashionMNIST/raw").mkdir(parents=True)
    assert "Put torchvision's files" in refusal({"data": "fashionmnist", "data.root": "."})
    images, labels = blobs(200, (28, 28), classes=10)
    for prefix in ("train", "t10k"):
        Path(f"FashionMNIST/raw/{prefix}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 200, 28, 28) + images.tobytes()
        )
        Path(f"FashionMNIST/raw/{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, 200) + bytes(labels.tolist())
        )
    dataset = fedray.plan({"data": "fashionmnist", "data.root": "."}).dataset
    assert dataset.classes[1] == "Trouser" and len(dataset.train) == 180
    assert np.array_equal(dataset.splits["test"].pixels[..., 0], images)
