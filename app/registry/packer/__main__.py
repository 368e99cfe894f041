"""The packer: its arguments are SETTINGS_JSON BASE_NAME ARENA_FD. Jobs come on stdin."""

import os
import sys
import threading
from queue import SimpleQueue

import msgspec

from loramux.app.common.messages import EngineSettings
from loramux.app.registry.packer.protocol import LENGTH_BYTES, Job


def receive(jobs: SimpleQueue[Job]) -> None:
    try:
        while length := sys.stdin.buffer.read(LENGTH_BYTES):
            jobs.put(msgspec.msgpack.decode(sys.stdin.buffer.read(int.from_bytes(length)), type=Job))
    finally:
        os._exit(0)


def main() -> None:
    settings, base_name, arena_fd = sys.argv[1:]
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    jobs: SimpleQueue[Job] = SimpleQueue()
    threading.Thread(target=receive, args=(jobs,), daemon=True).start()
    try:
        from loramux.app.registry.packer.worker import work  # seconds of imports, during which stdin is watched already

        work(msgspec.json.decode(settings, type=EngineSettings), base_name, int(arena_fd), jobs, replies)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)  # an orderly exit would wait for the thread that holds stdin


if __name__ == "__main__":
    main()
