"""The connection between a parent process and a child: typed msgpack messages, each after its length, on a socket."""

import asyncio
import mmap
import os
import select
import socket
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import msgspec

In = TypeVar("In")
Out = TypeVar("Out")

LENGTH_BYTES = 8
SOCKET_BUFFER = 1 << 20  # asked of the system, which may give less
LARGE = 1 << 20  # a message from this size is read into fresh pages, as clearing a buffer for it would hold the GIL
WRITES_A_CALL = 512
MESSAGES_A_TURN = 64  # handled before the event loop's other work gets a turn
EMPTY_BYTES, LONG_BYTES = b"\xc4\x00", b"\xc6"  # msgpack's bin 8 of length 0, and its mark for bin 32


class Channel(Generic[In, Out]):
    """One end of the connection. Any thread may send, and never waits for the other end. One at a time may receive.

    Receiving takes no thread of its own: that would wait for the GIL while the engine polls its device.
    """

    def __init__(self, connection: socket.socket, receives: Any) -> None:
        """`receives` is `In` as a value, against which each message is checked."""
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER)
        self._socket = connection
        self._encode = msgspec.msgpack.Encoder(enc_hook=encode_extra).encode
        self._sending = threading.RLock()
        self._backlog: deque[memoryview] = deque()  # what the socket has not taken yet
        self._expect(receives)
        self._length = memoryview(bytearray(LENGTH_BYTES))
        self._part = self._missing = self._length  # the length or message that is being read, and its unread end

    def send(self, message: Out, tail: memoryview | None = None) -> None:
        """A message to a process that has ended is dropped: receiving tells of that end.

        A `tail` of bytes is sent without a copy, as the value of the message's last field, which must be empty.
        """
        body, parts = self._encode(message), []
        if tail is not None:
            assert body.endswith(EMPTY_BYTES)
            body, parts = body.removesuffix(EMPTY_BYTES) + LONG_BYTES + len(tail).to_bytes(4), [tail]
        length = (len(body) + sum(map(len, parts))).to_bytes(LENGTH_BYTES)
        with self._sending:
            flushing = bool(self._backlog)
            self._backlog += memoryview(length + body), *parts
            self._write()
            if self._backlog and not flushing:
                threading.Thread(target=self.flush, name="channel", daemon=True).start()

    def flush(self) -> None:
        """Wait until the socket has taken all that was sent."""
        while self._backlog:
            self._poll(select.POLLOUT, timeout=1)  # it may be closed meanwhile
            with self._sending:
                self._write()

    def wait(self, timeout: float | None) -> bool:
        """Whether there is something to read within `timeout` seconds: a message, a part of one, or the end."""
        return self._poll(select.POLLIN, timeout)

    def arrived(self, most: int) -> Iterator[In]:
        """The messages that can be read without waiting. Raises EOFError after the other end's last."""
        while most:
            try:
                count = self._socket.recv_into(self._missing)
            except BlockingIOError:
                return
            except ConnectionError:
                count = 0
            if not count:
                self._ended()
            self._missing = self._missing[count:]
            if self._missing:
                return
            if self._part is self._length:
                size = int.from_bytes(self._length)
                buffer = bytearray(size) if size < LARGE else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
                self._part = self._missing = memoryview(buffer)
            else:
                body, self._part, self._missing = self._part, self._length, self._length
                most -= 1
                yield self._decode(body)

    def receive(self, timeout: float | None = None) -> In:
        """Wait for the next message. Raises EOFError, or TimeoutError after `timeout` seconds of silence."""
        while self.wait(timeout):
            for message in self.arrived(1):
                return message
        raise TimeoutError

    async def listen(self, handle: Callable[[In], None]) -> None:
        """Have the event loop call `handle` with each message. Returns after the other end's last."""
        loop, descriptor, ended = asyncio.get_running_loop(), self._socket.fileno(), asyncio.Event()

        def read() -> None:
            try:
                for message in self.arrived(MESSAGES_A_TURN):
                    handle(message)
            except EOFError:
                ended.set()

        loop.add_reader(descriptor, read)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(descriptor)

    def close(self) -> None:
        with self._sending:
            self._backlog.clear()
            self._socket.close()

    def _expect(self, kind: Any) -> None:
        self._decode: Callable[[memoryview], In] = msgspec.msgpack.Decoder(kind, dec_hook=decode_extra).decode

    def _ended(self) -> NoReturn:
        raise EOFError

    def _poll(self, event: int, timeout: float | None) -> bool:
        poller = select.poll()
        with suppress(ValueError):  # closed
            poller.register(self._socket, event)
        return bool(poller.poll(None if timeout is None else timeout * 1000))

    def _write(self) -> None:
        """As much of the backlog as the socket takes now."""
        try:
            written = self._socket.sendmsg(islice(self._backlog, WRITES_A_CALL))
        except BlockingIOError:
            return
        except OSError:
            self._backlog.clear()
            return
        while self._backlog and written >= len(self._backlog[0]):
            written -= len(self._backlog.popleft())
        if written:
            self._backlog[0] = self._backlog[0][written:]


def encode_extra(value: object) -> object:
    """The types that messages may hold beside msgspec's own: paths, which need not be UTF-8, and int32 arrays."""
    if isinstance(value, Path):
        return os.fsencode(value)
    if isinstance(value, array) and value.typecode == "i":
        return value.tobytes()
    raise NotImplementedError(f"A message cannot hold a {type(value).__name__}.")


def decode_extra(kind: type, value: Any) -> object:
    if kind is Path:
        return Path(os.fsdecode(value))
    if kind is array:
        return array("i", value)  # from its bytes, or from a list that was sent in its place
    raise NotImplementedError(f"A message cannot hold a {kind.__name__}.")
