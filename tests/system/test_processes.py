"""The command as a process: what it listens on, what it sends, and what it leaves behind."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import faults
import psutil
import pytest
from helpers import (
    FEDRAY,
    MODELS,
    NO_REPORTING,
    QUICK,
    UNTRACKED,
    actors,
    alive,
    background,
    cli,
    free_port,
    record_of,
    rounds_in,
    train,
    wait_for,
    words,
)
from mlflow import MlflowClient

import fedray

ENDLESS = {"rounds": 10**6, "runtime.actors": 1, "runtime.gpus_per_actor": 0, "tracking.report": False}
UNSET = (*NO_REPORTING, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "CI", "PYTEST_CURRENT_TEST", "NO_PROXY", "no_proxy")


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell starts its background jobs with Ctrl-C ignored, and the commands started here would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_the_default_run_learns_logs_and_sends_nothing_anywhere():
    """With every library's own switches unset, and all web traffic pointed at a proxy that only listens."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        environment = {key: value for key, value in os.environ.items() if key not in UNSET}
        environment |= dict.fromkeys(names, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        environment |= {"HOME": str(Path("home").absolute()), "no_proxy": "127.0.0.1,localhost"}
        Path("home").mkdir()
        seen, addresses, tokens = set(), set(), set()
        with background([*FEDRAY, "run"], env=environment) as driver:

            def look():
                with contextlib.suppress(psutil.Error):
                    seen.update(tree := [driver, *driver.children(recursive=True)])
                    sockets = [c for process in tree for c in process.net_connections("tcp")]
                    addresses.update(
                        end.ip for c in sockets for end in (c.laddr, c.raddr) if end and c.status != "CLOSE"
                    )
                    tokens.update(
                        p.environ().get("RAY_AUTH_MODE") for p in tree if p.name() in ("raylet", "gcs_server")
                    )
                return driver.poll() is not None

            wait_for(look)
            assert driver.returncode == 0
            wait_for(lambda: not alive(seen), 3)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert tokens - {None} == {"token"} and not list(Path("home").glob(".ray/*"))

    [folder] = Path("runs").glob("2*")
    result, log = json.loads((folder / "result.json").read_text()), Path("background.log").read_text()
    assert result["test_accuracy"] >= 0.9 and (folder / "report.html").exists()
    assert log.count("\nround ") == 30 and not any(noise in log for noise in ("\x1b", "INFO", "WARN", "Warn", "pid="))
    run = MlflowClient(f"sqlite:///{Path('runs/mlflow.db').absolute()}").get_run(result["mlflow_run_id"])
    assert run.info.status == "FINISHED" and run.data.metrics["test_accuracy"] == result["test_accuracy"]


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_a_run_that_resumes_in_the_same_mlflow_run(interrupt):
    with background([*FEDRAY, "run", *words(ENDLESS), "output=run"]) as driver:
        wait_for(lambda: rounds_in("run") > 5 and Path("run/mlflow.json").exists())
        tree = driver.children(recursive=True)
        os.killpg(driver.pid, interrupt) if interrupt == signal.SIGINT else driver.terminate()
        assert driver.wait(60) == 130
        wait_for(lambda: not alive(tree), 3)
    assert f"fedray resume {Path('run').absolute()}" in Path("background.log").read_text()
    assert "Traceback" not in Path("background.log").read_text()
    client, rounds = MlflowClient(f"sqlite:///{Path('runs/mlflow.db').absolute()}"), rounds_in("run") + 2
    assert [run.info.status for run in client.search_runs(["1"])] == ["KILLED"]
    cli("resume", "run", f"rounds={rounds}", "runtime.actors=0")
    [run] = client.search_runs(["1"])
    assert run.info.status == "FINISHED"
    assert [metric.step for metric in client.get_metric_history(run.info.run_id, "train_loss")] == list(
        range(1, rounds + 1)
    )


def in_session(leader):
    """Return the live processes that a command has started, also those that are no longer its children."""

    def belongs(process):
        with contextlib.suppress(OSError):
            return os.getsid(process.pid) == leader.pid

    return alive(filter(belongs, psutil.process_iter()))


@pytest.mark.parametrize(("interrupt", "delay"), [(signal.SIGTERM, 0), (signal.SIGINT, 0.3)])
def test_an_interrupt_while_ray_starts_leaves_no_process(interrupt, delay):
    def has_raylet():
        with contextlib.suppress(psutil.Error):
            return any(child.name() == "raylet" for child in driver.children())

    with background([*FEDRAY, "run", *words({**ENDLESS, **UNTRACKED})]) as driver:
        wait_for(has_raylet)
        time.sleep(delay)
        driver.send_signal(interrupt)
        try:
            assert driver.wait(60) == 130
            wait_for(lambda: not in_session(driver), 3)
        finally:
            for process in in_session(driver):
                process.kill()
    assert Path("background.log").read_text().strip() == ""


def test_training_goes_on_when_the_reader_of_its_output_has_gone():
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    command = [*FEDRAY, "run", *words({**QUICK, "model": "mlp", "rounds": 3, "output": "run"})]
    done = subprocess.run(command, stdout=writing_end, stderr=subprocess.PIPE, text=True)
    os.close(writing_end)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(Path("run/result.json").read_text())["rounds"] == 3


def test_a_disk_that_is_full_at_the_start_is_named():
    """The disk is a tiny file system that only the command can see."""
    Path("disk").mkdir()
    script = 'mount -t tmpfs -o size=4k tmpfs disk && head -c 4096 /dev/zero > disk/filler && exec "$@"'
    on_full_disk = ["unshare", "--mount", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*on_full_disk, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system")
    command = [*on_full_disk, *FEDRAY, "run", *words({**QUICK, "model": "mlp", "output": "disk/run"})]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
    assert done.stderr.startswith(f"Error: The disk is full at {Path('disk/run').absolute()}")


def test_a_damaged_log_is_named_and_the_remedy_works():
    run = train({"model": "mlp", "output": "run"})
    whole = record_of(run)
    lines = Path("run/events.jsonl").read_text().splitlines(keepends=True)
    Path("run/events.jsonl").write_text("".join([*lines[:2], lines[2][:30], *lines[3:]]))
    with pytest.raises(fedray.InputError, match=r"events\.jsonl is damaged at line 3"):
        run.events  # noqa: B018
    Path("run/events.jsonl").unlink()
    assert record_of(fedray.resume("run", quiet=True)) == whole


def test_an_error_leaves_no_process():
    with background([*FEDRAY, "run", *words(ENDLESS), f"model={MODELS}:Broken"]) as driver:
        wait_for(lambda: actors("ClientActor", driver))
        tree = driver.children(recursive=True)
        assert driver.wait(60) == 1
        wait_for(lambda: not alive(tree), 3)


def test_killing_the_whole_process_tree_changes_no_byte():
    found, wanted = faults.trial(2)
    assert found == wanted


def test_two_runs_at_once_do_not_disturb_each_other():
    command = [*FEDRAY, "run", *words({**ENDLESS, "rounds": 5})]
    with background([*command, "output=a"]) as first, background([*command, "output=b"]) as second:
        assert first.wait(200) == second.wait(200) == 0
    assert record_of("a") == record_of("b") == record_of(train({"rounds": 5}))
    assert (
        len(MlflowClient(f"sqlite:///{Path('runs/mlflow.db').absolute()}").search_runs(["1"], "status = 'FINISHED'"))
        == 2
    )


def test_an_address_that_does_not_answer_is_refused():
    assert (
        "no Ray to join" in cli("run", *words(UNTRACKED), f"runtime.address=127.0.0.1:{free_port()}", status=2).stderr
    )


def test_in_a_terminal_there_is_a_bar_and_a_table():
    command = [*FEDRAY, "run", *words({**UNTRACKED, "runtime.actors": 0})]
    script = f"import pty; pty.spawn({command!r})"
    screen = subprocess.check_output(
        [sys.executable, "-c", script],
        text=True,
        stdin=subprocess.DEVNULL,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "120"},
    )
    assert (
        all(part in screen for part in ("Algorithm", "━", "val accuracy", "left", "balanced"))
        and "dropped" not in screen
    )


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_gpu_actors_learn_and_repeat_themselves(precision):
    settings = {"rounds": 30, "runtime.gpus_per_actor": "auto", "runtime.precision": precision, "weighting": "fedvg"}
    runs = [train({**settings, "runtime.actors": count}) for count in (0, 2)]
    assert runs[0]["test_accuracy"] > 0.85 and record_of(runs[0]) == record_of(runs[1])
