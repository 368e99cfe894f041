"""Send a running server the valid requests that take the most of its GPU, and print a JSON line for each wave.

    python -m benchmarks.memory.heaviest --adapters DIR

DIR must be under the server's --adapter-root. Adapters for the race's 8B shape are written there unless they exist.
The exit status is 1 if any request failed.
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.race import synth
from benchmarks.race.shapes import SHAPES
from benchmarks.race.shapes.shape import Shape

ADAPTERS = {"r256-0": (256, ""), "r16-head0": (16, "head"), "r16-dora0": (16, "dora")}
WIDEST, HEAD, DORA = ADAPTERS
CROWD, SCORED_TOKENS = 300, 9000
EVERY_OPTION = {
    "max_new_tokens": 16, "min_new_tokens": 2, "temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01,
    "repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1, "logit_bias": {"7": 1.0},
    "bad_words": ["bad"], "logprobs": True, "top_logprobs": 20, "logprob_token_ids": [3, 4], "ignore_eos": True,
}  # fmt: skip
VARIANTS = [{}, {"logprobs_mode": "processed", "sampling_mask": True}, {"regex": "[a-z0-9 ]{400}", "min_new_tokens": 0}]


def write_adapters(shape: Shape, folder: Path) -> None:
    for name, (rank, kind) in ADAPTERS.items():
        if not (folder / name).exists():
            synth.write_adapter(shape, rank, kind, folder / name)


def waves(folder: Path, context: int, vocab_size: int) -> dict[str, list[tuple[str, str, dict]]]:
    """Each one's requests, as a method, a path and a body. They are sent at once."""
    rng = random.Random(0)

    def prompt(tokens: int) -> list[int]:
        return rng.choices(range(2, vocab_size), k=min(tokens, context - EVERY_OPTION["max_new_tokens"]))

    def push(name: str) -> tuple[str, str, dict]:
        return "PUT", f"/admin/adapters/{name}", {"source": str(folder / name)}

    def generate(tokens: int, adapter: str | None, **options) -> tuple[str, str, dict]:
        return "POST", "/generate", {"input_ids": prompt(tokens), "adapter_id": adapter} | EVERY_OPTION | options

    def crowd() -> list[tuple[str, str, dict]]:
        return [generate(32, HEAD if n % 2 else None, seed=n, **VARIANTS[n % 3]) for n in range(CROWD)]

    scored = generate(SCORED_TOKENS, HEAD, prompt_logprobs=True)
    embedded = "POST", "/v1/embeddings", {"model": WIDEST, "input": [prompt(SCORED_TOKENS)], "pooling": "mean"}
    return {
        "pushes": [push(WIDEST), push(HEAD)],
        "crowd": crowd(),
        "longest context": [generate(context, WIDEST)],
        "together": [scored, embedded, generate(SCORED_TOKENS, WIDEST), push(DORA), *crowd()],
    }


def send(url: str, key: str, folder: Path) -> bool:
    """Whether all were served."""
    limits, served = httpx.Limits(max_connections=None, max_keepalive_connections=0), True
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=None, limits=limits) as http:

        def failure(request: tuple[str, str, dict]) -> str | None:
            try:
                reply = http.request(*request[:2], json=request[2])
            except httpx.TransportError as error:
                return repr(error)
            return None if reply.is_success else reply.text

        status = http.get("/status").raise_for_status().json()
        print(json.dumps({name: status[name] for name in ("pages", "max_context", "device_adapter_budget")}))
        for name, requests in waves(folder, status["max_context"], status["vocab_size"]).items():
            started = time.perf_counter()
            with ThreadPoolExecutor(len(requests)) as threads:
                failures = list(filter(None, threads.map(failure, requests)))
            line = {"wave": name, "requests": len(requests), "failed": len(failures), "causes": sorted({*failures})[:3]}
            print(json.dumps(line | {"seconds": round(time.perf_counter() - started, 1)}), flush=True)
            served &= not failures
    return served


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--key", default="race")
    parser.add_argument("--adapters", type=lambda text: Path(text).resolve(), required=True)
    args = parser.parse_args()
    write_adapters(SHAPES["llama-8b"], args.adapters)
    return 0 if send(args.url, args.key, args.adapters) else 1


if __name__ == "__main__":
    raise SystemExit(main())
