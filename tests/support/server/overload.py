"""Clients that overload a server: some read their replies, some stall and some vanish.

    python -m tests.support.server.overload [SECONDS]

measures what a tiny model on a CPU can serve, sends ten times that, and prints the answers and the memory as it goes.
"""

import asyncio
import json
import random
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import uvloop

from tests.support.models.tiny import make_adapter, make_model
from tests.support.server.serving import ADMIN_KEY, serve, wait_until

BODY = {"prompt": "x", "max_new_tokens": 32, "ignore_eos": True}
LONG = BODY | {"max_new_tokens": 200}
STALLS = "stalls in its headers", "stalls in its body", "does not read"
KINDS = "reads", "reads", "reads a stream", "reads a stream", "vanishes", "vanishes from a stream", *STALLS


def request(body, padding=0, key=ADMIN_KEY):
    """Padding makes a request that is not freed show in the server's memory."""
    content = json.dumps(body).encode() + b" " * padding
    head = f"POST /generate HTTP/1.1\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(content)}\r\n"
    return f"{head}Connection: close\r\n\r\n".encode() + content


async def client(port, kind, body, padding=0, leave=None):
    """Returns "ok", the code of an error, or what became of a client that did not wait for one."""
    body = body | {"stream": "stream" in kind or kind == "does not read"}
    data = request(body | {"top_logprobs": 20} if kind == "does not read" else body, padding)
    loop, answer = asyncio.get_running_loop(), b""
    with socket.socket() as connection:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        await loop.sock_connect(connection, ("127.0.0.1", port))
        with suppress(ConnectionError):
            await loop.sock_sendall(connection, data[: {STALLS[0]: 30, STALLS[1]: -5}.get(kind)])
            if kind.startswith("vanishes") or kind == "does not read":
                await leave(kind)
                return "left"
            while received := await loop.sock_recv(connection, 1 << 16):
                answer += received
    if error := re.search(rb'"code":"(\w+)"', answer):
        return error[1].decode()
    return "ok" if b'"finish_reason"' in answer else "dropped"


def memory(server):
    """MiB of the API process and of the engine."""
    return [round(psutil.Process(pid).memory_info().rss / 2**20, 1) for pid in (server.process.pid, server.engine_pid)]


async def served_a_second(port, clients, bodies, seconds=10):
    count, end = 0, time.monotonic() + seconds

    async def work():
        nonlocal count
        while time.monotonic() < end:
            assert await client(port, "reads", random.choice(bodies)) == "ok"
            count += time.monotonic() < end

    await asyncio.gather(*(work() for _ in range(clients)))
    return count / seconds


async def flood(server, port, rate, bodies, seconds):
    answers, clients, started, sent = Counter(), set(), time.monotonic(), 0

    async def one(kind):
        answer = await client(port, kind, random.choice(bodies), 8000, leave)
        answers[answer if kind.startswith("reads") else f"({kind})"] += 1

    def leave(kind):
        return asyncio.sleep(25 if kind in STALLS else random.random())

    for report in range(15, seconds + 1, 15):
        while (elapsed := time.monotonic() - started) < report:
            while sent < rate * elapsed:
                clients.add(task := asyncio.create_task(one(random.choice(KINDS))))
                task.add_done_callback(clients.discard)
                sent += 1
            await asyncio.sleep(0.01)
        print(f"{report} s: {sent} sent, {len(clients)} open, MiB {memory(server)}", flush=True)
    await asyncio.gather(*clients)
    print(dict(answers))


def main(seconds="120"):
    flags = "--max-running", "16", "--max-queue", "64", "--client-timeout", "20"
    with tempfile.TemporaryDirectory() as folder, serve(model := make_model(Path(folder, "model")), *flags) as server:
        server.add("a", make_adapter(model, Path(folder, "a")))
        port, bodies = httpx.URL(server.url).port, [LONG, LONG | {"adapter_id": "a"}]
        rate = uvloop.run(served_a_second(port, 32, bodies))
        print(f"Before: {rate:.0f} requests a second, MiB {memory(server)}", flush=True)
        uvloop.run(flood(server, port, 10 * rate * len(KINDS) / (len(KINDS) - 2), bodies, int(seconds)))
        wait_until(lambda: not server.http.get("/status").json()["sequences"])
        print(f"After: {uvloop.run(served_a_second(port, 32, bodies)):.0f} requests a second, MiB {memory(server)}")
        assert "Traceback" not in server.log()


if __name__ == "__main__":
    main(*sys.argv[1:])
