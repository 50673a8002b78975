"""These test the cache of compiled kernels on a tiny package of their own."""

import importlib
import sys

import numba
import numpy as np
import pytest

KERNEL = """
from fedray.accel.kernels.compiling import kernel
from tiny_kernels.shared import answer

@kernel
def write_answer(out):
    out[0] = answer()
"""
SHARED = """
from fedray.accel.kernels.compiling import inlined

@inlined
def answer():
    return {}
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "tiny_kernels"
    folder.mkdir()
    (folder / "writing.py").write_text(KERNEL)
    (folder / "shared.py").write_text(SHARED.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python's own cache misses two edits within a second.
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return folder


def answer_after_import():
    """Import the package afresh, as a new process would, and run its kernel."""
    out = np.zeros(1)
    try:
        importlib.import_module("tiny_kernels.writing").write_answer(out)
    finally:
        for name in ("tiny_kernels", "tiny_kernels.writing", "tiny_kernels.shared"):
            sys.modules.pop(name, None)
    return out[0]


def test_an_edit_to_a_function_in_another_file_reaches_the_kernel(package):
    assert answer_after_import() == 1
    (package / "shared.py").write_text(SHARED.format(2))
    assert answer_after_import() == 2


def test_a_kernel_is_not_compiled_again_while_its_sources_say_the_same(package):
    def cached_code():
        return {path: path.stat().st_ino for path in package.rglob("*.nbc")}

    answer_after_import()
    before = cached_code()
    (package / "shared.py").write_text(SHARED.format(1))
    assert answer_after_import() == 1
    assert len(before) == 1
    assert cached_code() == before
