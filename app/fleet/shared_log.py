"""The ingress's stderr, lent to the replicas on its machine. Lines that Ray forwards can arrive cut in two."""

import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

LOG_SOCKET = "LORAMUX_LOG_SOCKET"  # how the replicas' actors learn where to ask


def lend_stderr(path: Path) -> None:
    """To whoever connects, until this process ends. The path's folder must be private."""
    listener = socket.create_server(str(path), family=socket.AF_UNIX)

    def lend() -> None:
        while True:
            with listener.accept()[0] as borrower, suppress(OSError):
                socket.send_fds(borrower, [b"."], [sys.stderr.fileno()])

    threading.Thread(target=lend, daemon=True).start()


def borrow_stderr(path: str) -> int:
    with socket.socket(socket.AF_UNIX) as lender:
        lender.connect(path)
        return socket.recv_fds(lender, 1, 1)[1][0]
