"""The program of the process that copies run folders into MLflow. `mirror.py` starts it and speaks to it."""

import contextlib
import json
import os
import queue
import sys
import threading
import time
from typing import Any

from fedray.base.process import loading_for_good

SYNC_SECONDS = 3

Message = dict[str, Any]
_DRIVER_GONE: Message = {"gone": True}


def main() -> None:
    os.nice(5)  # Training comes first.
    replies = sys.stdout
    sys.stdout = sys.stderr  # MLflow prints links to its runs.
    replying = threading.Lock()
    inbox: queue.Queue[Message] = queue.Queue()

    def reply(message: Message) -> None:
        with replying, contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=replies, flush=True)

    threading.Thread(target=_read, args=(inbox,), daemon=True).start()
    with loading_for_good():
        import mlflow.store.tracking.sqlalchemy_store  # noqa: F401

        from fedray.tracking.backlog import Backlog

    backlog = Backlog(reply)
    while True:
        messages = _collect(inbox)
        for message in messages:
            if "entry" in message:
                backlog.add(message["entry"])
        if _DRIVER_GONE in messages:
            backlog.close()
            os._exit(0)  # An upload may still be under way, and must not keep the process.
        flushes = [message["flush"] for message in messages if "flush" in message]
        if flushes:
            backlog.flush(max(flushes))
        else:
            backlog.work()


def _read(inbox: queue.Queue[Message]) -> None:
    try:
        for line in sys.stdin:
            inbox.put(json.loads(line))
    finally:
        inbox.put(_DRIVER_GONE)


def _collect(inbox: queue.Queue[Message]) -> list[Message]:
    """Gather entries for `SYNC_SECONDS`, so that short runs are logged in one go. Any other message ends the wait."""
    messages = []
    deadline = time.monotonic() + SYNC_SECONDS
    with contextlib.suppress(queue.Empty):
        while True:
            messages.append(inbox.get(timeout=max(0, deadline - time.monotonic())))
            if "entry" not in messages[-1]:
                deadline = 0
    return messages


if __name__ == "__main__":
    main()
