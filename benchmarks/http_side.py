"""How many tokens a second the API process alone can stream.

    python benchmarks/http_side.py [--clients 256] [--step-ms 12]

A real API process is fed by token_source.py in place of the engine, with a vocabulary of Llama 3's size. Each request
has 512 tokens in and 256 out, and a connection of its own. The source offers clients / step tokens a second.
"tokens an event" above 1 means that the server fell behind and joined tokens. "a CPU second" divides by the API
process's own CPU time, so it is the rate at which one core would be full, at that many tokens an event.
"""

import argparse
import asyncio
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
import uvloop
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 128_256


def write_model(folder: Path) -> None:
    """All that the API process reads of a model."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"Ġw{n}" for n in range(VOCAB - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    shape = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "transformers_version": "5.17.0",
    }
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": VOCAB, **shape}))
    tensors = {
        "model.embed_tokens.weight": np.ones((VOCAB, 64), np.float16),
        "model.norm.weight": np.ones(64, np.float16),
    }
    save_file(tensors, folder / "model.safetensors")


def run_api(folder: str, port: str, step_seconds: str) -> None:
    from loramux.app.cli.main import app

    source = (sys.executable, str(Path(__file__).with_name("token_source.py")), step_seconds)
    flags = ["--port", port, "--device", "cpu", "--store", f"{folder}/store", "--host-adapter-memory", "1MiB"]
    app(["serve", folder, *flags], obj={"engine_command": source})


class Reader(asyncio.Protocol):
    """A client that does next to nothing, so that it leaves the machine to the server."""

    def __init__(self, request: bytes) -> None:
        self.request, self.events, self.tail, self.first = request, 0, b"", 0.0
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        transport.write(self.request)

    def data_received(self, data: bytes) -> None:
        self.first = self.first or time.perf_counter()
        self.events += data.count(b"data: {")
        self.tail = self.tail[-256:] + data[-1024:]

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(None)


async def drive(port: int, protocol: str, clients: int, requests: int) -> tuple[int, int, list[float]]:
    """Returns the tokens and the events received, and the milliseconds to each first token, sorted."""
    rng, jobs, events, firsts = random.Random(0), [], 0, []
    for _ in range(requests):
        count = rng.randint(128, 384)
        sampling = {"max_new_tokens": count, "ignore_eos": True}
        body = {"input_ids": rng.choices(range(300, VOCAB), k=512), "stream": True}
        text = json.dumps(body | (sampling if protocol == "native" else {"sampling_params": sampling}))
        head = f"POST /generate HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(text)}\r\n\r\n"
        jobs.append((count, (head + text).encode()))
    queue, loop = iter(jobs), asyncio.get_running_loop()

    async def client() -> None:
        nonlocal events
        for count, request in queue:
            sent = time.perf_counter()
            _, reader = await loop.create_connection(partial(Reader, request), "127.0.0.1", port)
            await reader.closed
            assert b'"completion_tokens":%d,' % count in reader.tail and b"[DONE]" in reader.tail, reader.tail
            events += reader.events
            firsts.append(1000 * (reader.first - sent))

    await asyncio.gather(*(client() for _ in range(clients)))
    return sum(count for count, _ in jobs), events, sorted(firsts)


def wait_until_ready(server: subprocess.Popen, port: int, log: Path) -> None:
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(f"http://127.0.0.1:{port}/ready", trust_env=False).is_success:
                return
        time.sleep(0.2)
    raise SystemExit(f"The server did not start.\n{log.read_text()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=2048)
    parser.add_argument("--step-ms", type=float, default=12)
    parser.add_argument("--api", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.api:
        run_api(*args.api)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        write_model(Path(folder))
        command = [sys.executable, __file__, "--api", folder, str(port), str(args.step_ms / 1000)]
        server = subprocess.Popen(command, stderr=log)
        try:
            wait_until_ready(server, port, Path(log.name))
            process = psutil.Process(server.pid)
            for protocol in ("native", "sglang"):
                cpu, wall = sum(process.cpu_times()[:2]), time.perf_counter()
                tokens, events, firsts = uvloop.run(drive(port, protocol, args.clients, args.requests))
                cpu, wall = sum(process.cpu_times()[:2]) - cpu, time.perf_counter() - wall
                print(
                    f"{protocol}: {tokens / wall:,.0f} tokens a second, {tokens / events:.2f} tokens an event, "
                    f"{tokens / cpu:,.0f} tokens a CPU second, "
                    f"first token p50 {firsts[len(firsts) // 2]:.0f} ms, p99 {firsts[len(firsts) * 99 // 100]:.0f} ms"
                )
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
