"""Child processes: how each is started, talks to its parent, and ends with it.

The parent holds a `Child`, and the child a `Parent`. They are the two ends of one `Channel`.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from loramux.app.common.channel import Channel, In, Out


def python_module(name: str) -> tuple[str, ...]:
    """The command that runs a module, with no imports from the working directory."""
    return sys.executable, "-P", "-m", name


class Child(Channel[In, Out]):
    """A running child process, as its parent sees it."""

    def __init__(
        self,
        command: Sequence[str],
        arguments: object,
        receives: Any,
        *,
        descriptors: Sequence[int] = (),
        environment: Mapping[str, str] = {},
        stderr: int | None = None,
    ) -> None:
        """Returns while it still loads, and messages wait for it. Raises OSError if it cannot be started.

        `arguments` becomes its `Parent.arguments`. It inherits only `descriptors`, under the same numbers, and this
        process's environment with `environment` laid over it.
        """
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # closes when this process ends, however it does, and the child follows
                stderr=stderr,
                pass_fds=[theirs.fileno(), *descriptors],
                env={**os.environ, **environment},
                # Ctrl-C then reaches only this process, which lets running requests finish. And the system hangs up
                # on a child that is stopped when this process ends.
                process_group=0,
            )
            super().__init__(socket.socket(fileno=ours.detach()), receives)
        self.send(arguments)  # type: ignore[arg-type]

    def close(self) -> None:
        """Kill it, and wait until it has gone. One that was ending already keeps its own `process.returncode`."""
        self.process.kill()
        with self.process:
            super().close()


class Parent(Channel[In, Out]):
    """The parent, as a child sees it. The child makes it first of all, and from then on exits when the parent ends."""

    def __init__(self, arguments: Any, receives: Any, before_exit: Callable[[Any], None] | None = None) -> None:
        """`arguments` is the type of those that the parent gave. `before_exit` is called with them."""
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may write to the terminal, though not in the foreground
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # that is for the first process, which reads its keys again
        connection = socket.socket(fileno=int(sys.argv[-1]))
        connection.set_inheritable(False)
        super().__init__(connection, arguments)
        self._before_exit = None
        self.arguments: Any = self.receive()
        self._before_exit = before_exit
        self._expect(receives)
        threading.Thread(target=self._watch, name="parent", daemon=True).start()

    def exit(self, last_words: Out) -> NoReturn:
        """Send a last message, and end with status 1."""
        self.send(last_words)
        self.flush()
        os._exit(1)  # an orderly exit would wait for threads, and for a device that may have hung

    def _watch(self) -> NoReturn:
        """On a thread, so that the parent's end is seen even from inside an import or a collective."""
        os.read(sys.stdin.fileno(), 1)
        self._ended()

    def _ended(self) -> NoReturn:
        if self._before_exit:
            self._before_exit(self.arguments)
        os._exit(0)
