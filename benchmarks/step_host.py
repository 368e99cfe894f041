"""The host's time in a step, outside the model: commands, planning, sampling, results and their encoding.

python -m benchmarks.step_host [--clients 256] [--backlog 0]

The model is tiny and on the CPU, and its own time is taken out. Clients ask as soon as they are answered, for about
256 tokens after 512, from 64 adapters by Zipf's law. The figures are CPU time, and high for a GPU host: here the
model also empties the processor's caches in every step.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import msgspec
import torch

from loramux.app.common.messages import EngineSettings
from loramux.lora.adapter import Adapter
from tests.support.engine.harness import Harness
from tests.support.models.tiny import VOCAB, make_model

ADAPTERS, STEPS = 64, 600


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--backlog", type=int, default=0, help="further clients, for which the batch has no room")
    args = parser.parse_args()
    clients = args.clients
    torch.set_num_threads(1)
    names = [str(n) for n in range(ADAPTERS)]
    with tempfile.TemporaryDirectory() as folder:
        shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        make_model(Path(folder), intermediate_size=8, max_position_embeddings=2048, **shape)
        settings = EngineSettings(model_folder=folder, max_running=clients)
        harness = Harness(settings, dict.fromkeys(names, Adapter({})), overlap=True, timed=True)
    engine, in_model = harness.engine, 0.0

    def untimed(method):
        def call(*args):
            nonlocal in_model
            start = time.thread_time()
            result = method(*args)
            in_model += time.thread_time() - start
            return result

        return call

    engine.runner.run, engine.runner.logits = untimed(engine.runner.run), untimed(engine.runner.logits)
    rng, odds = random.Random(0), [1 / n for n in range(1, ADAPTERS + 1)]
    times, free = [], clients + args.backlog
    gc.freeze()
    for _ in range(STEPS):
        requests = [
            harness.request(
                rng.choices(range(VOCAB), k=rng.randint(256, 768)), name, max_new_tokens=rng.randint(128, 384)
            )
            for name in rng.choices(names, odds, k=free)
        ]
        start, in_model = time.thread_time(), 0.0
        for request in requests:
            engine.handle(request)
        report = engine.step()
        msgspec.msgpack.encode(report)
        times.append(1e3 * (time.thread_time() - start - in_model))
        free = sum(output.finish is not None for output in report.outputs)
    steady = sorted(times[STEPS // 3 :])
    figures = {"ms_p50": statistics.median(steady), "ms_p99": steady[len(steady) * 99 // 100]}
    print(json.dumps(vars(args) | {name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
