"""Files for `loramux batch`, and a run of it in which each side is killed once."""

import json
import os
import random
import socket
import subprocess
import sys
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.adapters import handmade
from tests.support.server.serving import ADMIN_KEY, serve, wait_until


def request_line(custom_id, body, url="/generate"):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def read_results(path):
    with Path(path).open("rb") as file:
        return [json.loads(line) for line in file]


@contextmanager
def running_batch(url, *arguments, key=ADMIN_KEY, **options):
    command = [sys.executable, "-m", "loramux", "batch", *map(str, arguments), "--url", url]
    env = os.environ | {"LORAMUX_API_KEY": key, "PYTHONDONTWRITEBYTECODE": "1"}  # a limit on files would cut that short
    with subprocess.Popen(command, env=env, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class GrowingFile:
    """Follows an output file, and the memory of whoever writes it."""

    def __init__(self, path):
        self.path, self.lines, self.size = path, 0, 0
        self.peak_mib = {}  # by the name of a process, and then by the tenth of the work

    def follow(self, batch, server, until, total):
        """Returns at so many lines, or once the batch has ended."""

        def reached():
            ended = batch.poll() is not None
            with suppress(FileNotFoundError), self.path.open("rb") as file:
                file.seek(self.size)
                whole = file.read().rpartition(b"\n")
                self.lines += whole[0].count(b"\n") + bool(whole[1])
                self.size += len(whole[0]) + len(whole[1])
            for name, pid in pids.items():
                with suppress(psutil.NoSuchProcess):
                    peaks, tenth = self.peak_mib.setdefault(name, [0] * 10), min(10 * self.lines // total, 9)
                    peaks[tenth] = max(peaks[tenth], psutil.Process(pid).memory_info().rss >> 20)
            return ended or self.lines >= until

        pids = {"batch": batch.pid, "api": server.process.pid, "engine": server.engine_pid}
        wait_until(reached, 300 + total / 10)


def survive_kills(model, folder, lines, adapters, concurrency):
    """SIGKILL for the batch after a third of the lines, and for the server after two. Returns what it saw."""
    rng, source, target = random.Random(0), folder / "in.jsonl", folder / "out.jsonl"
    asked = [(rng.randrange(adapters), rng.randint(1, 8)) for _ in range(lines)]
    with source.open("w") as file:
        for n, (adapter, length) in enumerate(asked):
            body = {"adapter_id": f"n{adapter}", "input_ids": [2 + n % 250] * length, "max_new_tokens": 1}
            print(request_line(f"line-{n}", body), file=file)
    arguments, output, seen = (source, target, "--concurrency", concurrency), GrowingFile(target), {}

    def snapshot():
        with target.open("rb") as file:
            return {zlib.crc32(line) for line in file if line.endswith(b"\n")}

    with socket.socket() as reserved:  # so that nothing else takes the port between the two servers
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        flags = "--port", port, "--store", folder / "store", "--log-requests", "none", "--adapter-memory", "1MiB"
        with serve(model, *flags) as server:
            for n in range(adapters):
                weights = handmade.safetensors(handmade.PAIR, 128, 1 + n % 16)
                config = handmade.CONFIG.replace(b'"lora_alpha":2', b'"lora_alpha":%d' % (1 + n))
                files = {"adapter_config.json": config, "adapter_model.safetensors": weights}
                server.add(f"n{n}", handmade.write(Path(model).parent / "adapter", files))
            with running_batch(server.url, *arguments) as batch:
                output.follow(batch, server, lines // 3, lines)
            kept, seen["batch_killed_at"] = snapshot(), output.lines
            with running_batch(server.url, *arguments) as batch:
                output.follow(batch, server, max(2 * lines // 3, len(kept) + 1), lines)
                server.process.kill()
                server.process.wait()
                kept, seen["server_killed_at"] = kept | snapshot(), output.lines
                with serve(model, *flags) as second:
                    output.follow(batch, second, lines + 1, lines)
                    assert batch.wait() == 0
                    seen["requests_to_the_second_server"] = second.http.get("/status").json()["requests"]
    assert kept <= snapshot()  # a reply has a random id, so none of those was asked for again
    assert seen["requests_to_the_second_server"] <= lines - seen["server_killed_at"]
    with target.open("rb") as file:
        for n, (line, (adapter, length)) in enumerate(zip(file, asked, strict=True)):
            result = json.loads(line)
            assert (result["custom_id"], result["error"]) == (f"line-{n}", None)
            reply = result["response"]["body"]
            assert (reply["adapter"]["id"], reply["usage"]["prompt_tokens"]) == (f"n{adapter}", length)
    return seen | {"peak_mib_by_tenth": output.peak_mib}
