"""The engine's end of the grammar process. Nothing here waits, unless it is told to."""

import os
import shutil
import subprocess
import sys
import tempfile
import weakref

import msgspec
import zmq

from loramux.app.engine.structured_output.protocol import Answer, Orders

COMMAND = (sys.executable, "-P", "-m", "loramux.app.engine.structured_output")
ANSWERS_A_TURN = 1024


class GrammarProcess:
    def __init__(self) -> None:
        folder = tempfile.mkdtemp(prefix="loramux-")  # only this user can reach the sockets in it
        quiet = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"}
        try:
            self.process = subprocess.Popen([*COMMAND, folder], stdin=subprocess.PIPE, env=os.environ | quiet)
        except OSError:
            os.rmdir(folder)
            raise
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._orders, self._answers = context.socket(zmq.PUSH), context.socket(zmq.PULL)
        for socket, name in ((self._orders, "orders"), (self._answers, "answers")):
            socket.hwm, socket.reconnect_ivl = 0, 10
            socket.connect(f"ipc://{folder}/{name}")  # what is sent before the process listens is queued
        self._decode = msgspec.msgpack.Decoder(Answer).decode
        self.close = weakref.finalize(self, _close, self.process, [self._orders, self._answers], folder)

    def send(self, orders: Orders) -> None:
        self._orders.send(msgspec.msgpack.encode(orders), zmq.NOBLOCK)

    def receive(self, wait_ms: int) -> list[Answer]:
        answers: list[Answer] = []
        if self._answers.poll(wait_ms):
            for _ in range(ANSWERS_A_TURN):
                try:
                    answers.append(self._decode(self._answers.recv(zmq.NOBLOCK)))
                except zmq.Again:
                    break
        return answers


def _close(process: "subprocess.Popen[bytes]", sockets: "list[zmq.Socket[bytes]]", folder: str) -> None:
    process.kill()
    process.communicate()
    for socket in sockets:
        socket.close(linger=0)
    sockets[0].context.term()
    shutil.rmtree(folder, ignore_errors=True)
