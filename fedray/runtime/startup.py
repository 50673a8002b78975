"""Starting a Ray that is private to this process, or joining one."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil

from fedray.base.errors import InputError
from fedray.settings.sections import Runtime

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
}
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}


@contextlib.contextmanager
def connected(runtime: Runtime) -> Iterator[bool]:
    """Yield whether the Ray is private. A Ray that the caller has already initialised is used, and left running."""
    address = runtime.address or os.environ.get("RAY_ADDRESS")
    with contextlib.ExitStack() as undo:
        undo.enter_context(_environment(_ALWAYS))
        import ray

        if ray.is_initialized():
            yield False
            return
        private = address in (None, "", "local")
        with _stopping_cleanly(), warnings.catch_warnings(action="ignore"):
            if private:
                _start_private(runtime, undo)
            else:
                _join(str(address), undo)
        yield private


def _start_private(runtime: Runtime, undo: contextlib.ExitStack) -> None:
    import ray
    from ray._private import node, ray_constants, utils
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    # Socket paths are capped at 107 bytes, which a long TMPDIR would pass.
    folder = tempfile.mkdtemp(prefix="fedray", dir=None if len(tempfile.gettempdir()) < 25 else "/tmp")
    undo.callback(shutil.rmtree, folder, ignore_errors=True)
    undo.callback(AuthenticationTokenLoader.instance().reset_cache)
    private = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": folder,
        "RAY_worker_niceness": "0",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        # Huge pages make fresh memory far cheaper to touch, above all in a virtual machine.
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"),
    }
    undo.enter_context(_environment(private))
    undo.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))  # Listen on loopback only.
    AuthenticationTokenLoader.instance().reset_cache()
    undo.callback(_shut_down, folder)

    cpus = max(utils.get_num_cpus(), (runtime.actors or 1) * runtime.threads)
    with (
        # The dashboard's process is the one that asks cloud metadata addresses who they are, whatever the settings.
        # A run needs neither it nor these two monitors, and leaving them out halves the time to start.
        patch.object(node.Node, "start_api_server"),
        patch.object(node.Node, "start_monitor"),
        patch.object(node.Node, "start_log_monitor"),
        patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError("not needed")),
    ):
        ray.init(address="local", num_cpus=cpus, include_dashboard=False, **_QUIET)


def _shut_down(folder: str) -> None:
    """End Ray, and whichever of its processes a start that was cut short has left."""
    import ray

    # Workers rename themselves, so they can only be found as children while their raylet lives.
    started = _ray_processes(folder)
    ray.shutdown()
    _kill(started)
    # A raylet that was still starting may have launched an agent since, which is now nobody's child.
    _kill(_ray_processes(folder))


def _ray_processes(folder: str) -> list[psutil.Process]:
    """Find the processes of the private Ray in `folder`, which was given to them and which their commands name."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            names_folder = any(folder in word for word in process.cmdline())
            if names_folder and process.environ().get("RAY_TMPDIR") == folder:
                found += [process, *process.children(recursive=True)]
    return found


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _join(address: str, undo: contextlib.ExitStack) -> None:
    import ray

    if "://" in address:
        raise InputError(
            f"runtime.address: {address} is not a cluster's own address, and the server must share a disk with this "
            "command. Use `ray job submit -- fedray run ...`, or HOST:PORT on one of the cluster's nodes."
        )
    try:
        if address != "auto":
            place = urlsplit(f"//{address}")
            socket.create_connection((place.hostname, place.port or 6379), timeout=5).close()
        undo.callback(ray.shutdown)
        ray.init(address=address, **_QUIET)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"runtime.address: no Ray to join at {address} ({cause}). Check it, or RAY_ADDRESS.") from None


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Let Ctrl-C and SIGTERM end a start through Python's exceptions, so that what has been started is undone."""
    from ray._private import ray_constants, utils, worker

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as patches:
        # Ray installs a handler that exits. It serves during the start, unless the caller has one of its own.
        patches.callback(signal.signal, signal.SIGTERM, handler)
        if callable(handler):
            patches.enter_context(patch.object(utils, "set_sigterm_handler"))
        # An exception in the middle of `connect` aborts the process from C++, and nothing would be undone.
        patches.enter_context(patch.object(worker, "connect", _signals_put_off()(worker.connect)))
        patches.enter_context(patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True, create=True))
        yield


@contextlib.contextmanager
def _signals_put_off() -> Iterator[None]:
    """Deliver Ctrl-C or SIGTERM only when the block has ended."""
    received = []
    handlers = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
