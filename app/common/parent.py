"""Ends a child process with its parent, which holds the other end of its stdin. That closes however the parent ends."""

import os
import sys
import threading
from collections.abc import Callable


def exit_with_parent(status: int = 0, before: Callable[[], None] = lambda: None) -> None:
    """Returns at once. The process then ends without waiting for its threads, or for a device."""

    def wait() -> None:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        before()
        os._exit(status)

    threading.Thread(target=wait, daemon=True).start()
