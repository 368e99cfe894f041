"""python -m loramux.app.engine.structured_output FOLDER, where FOLDER is to hold its two sockets."""

import shutil
import sys
import threading
from typing import NoReturn

import msgspec
import zmq

from loramux.app.common.parent import exit_with_parent
from loramux.app.engine.structured_output.protocol import Answer, Orders
from loramux.app.engine.structured_output.worker import Worker


def main(folder: str) -> NoReturn:
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    orders, answers = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    for socket, name in ((orders, "orders"), (answers, "answers")):
        socket.hwm = 0
        socket.bind(f"ipc://{folder}/{name}")
    exit_with_parent(before=lambda: shutil.rmtree(folder, ignore_errors=True))
    orders.poll()
    answers.poll(flags=zmq.POLLOUT)
    shutil.rmtree(folder)  # both are connected: leave no files, even if killed
    sending = threading.Lock()

    def send(answer: Answer) -> None:
        frame = msgspec.msgpack.encode(answer)
        with sending:
            answers.send(frame)

    worker, decode = Worker(send), msgspec.msgpack.Decoder(Orders).decode
    while True:
        worker.take(decode(orders.recv()))


if __name__ == "__main__":
    main(sys.argv[1])
