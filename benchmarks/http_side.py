"""How many tokens a second the API process alone can stream.

    python benchmarks/http_side.py [--clients 256] [--step-ms 12]

A real API process is fed by token_source.py in place of the engine, with a vocabulary of Llama 3's size. Each request
has about 512 tokens in and 256 out, and a connection of its own. The source offers clients / step tokens a second.
"tokens an event" above 1 means that the server fell behind and joined tokens. "a CPU second" divides by the API
process's own CPU time, so it is the rate at which one core would be full, at that many tokens an event.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from loramux.app.cli.loadgen import protocols
from loramux.app.cli.loadgen.client import Client
from loramux.app.cli.loadgen.driver import drive, percentiles
from loramux.app.cli.loadgen.workload import Workload

VOCAB = 128_256


def write_model(folder: Path) -> None:
    """A model of one small layer, which never runs."""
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
    linears = [f"self_attn.{name}" for name in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    shapes = {"lm_head": (VOCAB, 64), "model.embed_tokens": (VOCAB, 64), "model.norm": (64,)}
    shapes |= {f"model.layers.0.{name}_proj": (64, 64) for name in linears}
    shapes |= {f"model.layers.0.{name}_layernorm": (64,) for name in ("input", "post_attention")}
    tensors = {f"{name}.weight": np.ones(size, np.float16) for name, size in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


def run_api(folder: str, port: str, step_seconds: str) -> None:
    from loramux.app.cli.main import app

    source = (sys.executable, str(Path(__file__).with_name("token_source.py")), step_seconds)
    flags = ["--port", port, "--device", "cpu", "--store", f"{folder}/store", "--host-adapter-memory", "1MiB"]
    app(["serve", folder, *flags], obj={"engine_command": source})


def measure(client: Client, pid: int, clients: int, requests: int, logprobs: bool = False) -> str:
    """The figures of a run, with the CPU time of the process `pid`."""
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    run = drive(client, Workload(clients=clients, requests=requests, logprobs=logprobs))
    cpu = sum(process.cpu_times()[:2]) - before
    tokens, events, first = run.output_tokens, sum(reply.events for reply in run.replies), percentiles(run.first_tokens)
    rates = f"{tokens / run.seconds:,.0f} tokens a second, {tokens / cpu:,.0f} tokens a CPU second"
    if not first:  # not streamed
        return rates
    return f"{rates}, {tokens / events:.2f} tokens an event, first token p50 {first.p50:.0f} ms, p99 {first.p99:.0f} ms"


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
            for protocol in protocols.native, protocols.sglang:
                client = Client(f"http://127.0.0.1:{port}", protocol=protocol)
                print(f"{protocol.__name__}: {measure(client, server.pid, args.clients, args.requests)}")
            print(f"whole, with logprobs: {measure(client, server.pid, args.clients, args.requests, logprobs=True)}")
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
