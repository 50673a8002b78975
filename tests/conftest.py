import os

import pytest
import torch
from helpers import NO_REPORTING

os.environ.update(NO_REPORTING)
# The hub's client overflows on a timeout of more than 24 days, which a machine may have set to mean "never".
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "FEDRAY_DATA", "FEDRAY_HOME"):
    os.environ.pop(name, None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDRAY_CACHE", str(tmp_path / ".cache"))
