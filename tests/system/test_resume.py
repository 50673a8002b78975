import errno
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import MODELS, blobs, record_of, save_blobs, train
from sample_models import OWN_PARTS, normed

import fedray
from fedray.storage.client_states import ClientStates, Index
from fedray.storage.folder import claimed

EVERY_ROUND = {"runtime.checkpoint_seconds": 0, "model": f"{MODELS}:noisy", "devices.dropout": 0.1}
STATEFUL = [
    {"schedule": "fedasync", "compression": "topq", "weighting": "fedvg"},
    {"schedule": {"kind": "fedbuff", "buffer": 7}, "compression": "binary", "server": "yogi", "local.lr_decay": 0.9},
    {"algorithm": "feddyn", "compression": "topq", "schedule": "quorum"},
    {"algorithm": "scaffold", "server": "adam", "lora.rank": 2},
    {section: f"{MODELS}:{name}" for section, name in OWN_PARTS.items()},
]


@pytest.mark.parametrize("settings", STATEFUL, ids=range(5))
def test_extending_a_run_gives_the_longer_runs_bytes(settings, monkeypatch):
    whole = train({**EVERY_ROUND, **settings, "rounds": 6, "runtime.checkpoint_seconds": 99})
    monkeypatch.setattr("fedray.storage.client_states.MEMORY_BYTES", 10_000)
    extended = fedray.resume(train({**EVERY_ROUND, **settings, "rounds": 3}).folder, {"rounds": 6})
    assert record_of(extended) == record_of(whole)
    assert {**extended.result, "wall_seconds": 0} == {**whole.result, "wall_seconds": 0}
    assert record_of(fedray.resume(extended.folder)) == record_of(whole)


@pytest.mark.parametrize("pattern", ["round-00000003*", "clients-*"])
def test_a_damaged_checkpoint_falls_back_and_says_so(pattern, capsys):
    settings = {**EVERY_ROUND, "compression": "topq"}
    run = train({**settings, "rounds": 3})
    newest = max((run.folder / "checkpoint").glob(pattern), key=lambda path: path.stat().st_mtime_ns)
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    assert record_of(fedray.resume(run.folder, {"rounds": 5})) == record_of(train({**settings, "rounds": 5}))
    printed = capsys.readouterr()
    assert "damaged" in printed.err and "Continuing after round 2" in printed.out


def test_a_full_disk_leaves_the_last_checkpoint_whole(monkeypatch, capsys):
    def half_written(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(fedray.RunError, match="disk is full"):
        settings = {**EVERY_ROUND, "rounds": 5, "output": "run"}
        train(
            settings, on_round=lambda record: record["round"] == 2 and patch.setattr(Path, "write_bytes", half_written)
        )
    assert record_of(fedray.resume("run")) == record_of(train({**settings, "output": None}))
    assert "Continuing after round 2" in capsys.readouterr().out


def test_old_checkpoints_and_states_are_cleared_away():
    run = train({**EVERY_ROUND, "compression": "topq", "rounds": 30})
    states = sum(path.stat().st_size for path in (run.folder / "checkpoint").glob("clients-*"))
    assert len(list((run.folder / "checkpoint").glob("round-*"))) == 2
    assert states <= 5 * 20 * 4 * sum(parameter.numel() for parameter in run.model.parameters())


def test_what_would_change_the_arithmetic_is_refused():
    run = train({"data": save_blobs(), "clients": 3, "local.lr_schedule": "cosine"})
    before = record_of(run), (run.folder / "config.yaml").read_text()

    def refused(cause, overrides=None):
        with pytest.raises(fedray.InputError, match=cause):
            fedray.resume(run.folder, overrides)

    refused("local.lr", {"local.lr": 0.1})
    refused("rounds", {"rounds": 9})
    refused("already played 2", {"rounds": 1})
    refused("kind", {"weighting": "uniform"})
    with claimed(run.folder):
        refused("still live")
    save_blobs(counts=(60, 24, 27))
    refused("data has changed")
    manifest = run.folder / "checkpoint/run.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 99}))
    refused("newer fedray")
    assert (
        before == (record_of(run), (run.folder / "config.yaml").read_text()) and (run.folder / "result.json").exists()
    )


def test_a_callback_stops_a_run_that_can_go_on_with_its_objects():
    objects = {"model": lambda channels, classes: normed(channels, classes), "data": blobs(200)}
    stopped = train({"rounds": 5, "evaluate.every": 5}, on_round=lambda record: record["round"] == 2, **objects)
    assert stopped["rounds"] == len(stopped.history) == 2
    assert record_of(fedray.resume(stopped.folder, **objects)) == record_of(
        train({"rounds": 5, "evaluate.every": 5}, **objects)
    )


def test_a_checkpoint_writes_only_the_states_that_changed_and_keeps_them_at_hand(tmp_path):
    rows, states = np.arange(6, dtype=np.float32).reshape(3, 2), ClientStates(tmp_path, Index())
    states.put(0, rows[0])
    states.put(1, rows[1])
    before = dict(states.flush().places)
    states.put(1, rows[2])
    index = states.flush()
    assert index.places[0] == before[0] and index.places[1] != before[1]
    assert np.shares_memory(states.get(0), rows)
    assert np.array_equal([ClientStates(tmp_path, index).get(client) for client in (0, 1)], rows[::2])
