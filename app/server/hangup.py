"""SIGHUP, on which a server reads --keys again.

The signal is blocked, and one thread waits for it. Every process that is started afterwards inherits the block, Ray's
too, so a SIGHUP to the whole process group or control group ends none of them.
"""

import asyncio
import inspect
import os
import signal
import socket
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from loramux.app.common.keys import Key, KeysRejected, has_admin, read_keys

log = structlog.get_logger()

Keys = dict[str, Key]


class KeysReloader:
    """Reads a server's keys at its start, and again after each SIGHUP."""

    def __init__(self) -> None:
        self._keys: Keys = {}
        self._hangups: socket.socket | None = None  # has a byte for each that has not been acted on

    def hold_signal(self, has_file: bool) -> None:
        """First of all, in the main thread. A SIGHUP that comes from now on is kept for `follow`."""
        self._hangups, writing = socket.socketpair()
        self._hangups.setblocking(False)
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        if not has_file and not under_nohup and any(map(os.isatty, range(3))):  # it means that the terminal has closed
            on_hangup(lambda: os.kill(os.getpid(), signal.SIGTERM))
        else:
            on_hangup(lambda: writing.send(b"."))

    def read(self, path: str | None, admin_key: str | None, api_key: str | None) -> Keys:
        self._path, self._flags = path, (admin_key, api_key)
        self._keys = read_keys(path, admin_key, api_key)
        return self._keys

    async def follow(self, replace: Callable[[Keys], Awaitable[None] | None]) -> None:
        """Until it is cancelled. In a fleet's replica, which gets its keys from the ingress, it does nothing."""
        while self._hangups:
            await asyncio.get_running_loop().sock_recv(self._hangups, 4096)
            try:
                keys = await asyncio.to_thread(self._read_again)
                if inspect.isawaitable(replacing := replace(keys)):
                    await replacing
            except KeysRejected as error:
                log.error("Kept the old keys", cause=str(error))
            except Exception:
                log.exception("Failed to replace the keys. Send SIGHUP again")
            else:
                log.info("Read the keys again", **differences(self._keys, keys))
                self._keys = keys

    def _read_again(self) -> Keys:
        if not self._path:
            raise KeysRejected("The server was started without --keys, so SIGHUP has no file to read.")
        if Path(self._path).expanduser().is_fifo():
            raise KeysRejected("--keys is a pipe, which can be read only once. Restart the server with a file.")
        keys = read_keys(self._path, *self._flags)
        if has_admin(self._keys) and not has_admin(keys):
            raise KeysRejected(f"{self._path} has no admin key left. To revoke the last one, give it a new `key`.")
        return keys


def on_hangup(action: Callable[[], object]) -> None:
    def wait() -> None:
        while signal.sigwait({signal.SIGHUP}):
            action()

    signal.signal(signal.SIGHUP, lambda *_: action())  # a thread that is older than the block may still take it
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    threading.Thread(target=wait, name="hangup", daemon=True).start()


def differences(old: Keys, new: Keys) -> dict[str, list[str]]:
    """The keys' names, by what became of them."""
    return {
        "added": [name for name in new if name not in old],
        "changed": [name for name in new if name in old and new[name] != old[name]],
        "removed": [name for name in old if name not in new],
    }


reloader = KeysReloader()  # a process has one SIGHUP
