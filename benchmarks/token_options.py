"""What a decoding step costs with sampling masks, allowed, banned or named tokens, and routed experts.

python -m benchmarks.token_options MODEL [--device cuda] [--quantize fp8] [--routed-experts]

MODEL is a folder. The engine runs in this process, so HTTP and JSON are not counted. For a mixture of experts, run it
with --routed-experts and without, and compare the lines of "plain".
"""

import argparse
import json
import math
import random
import statistics
import time

import msgspec

from loramux.app.common.messages import EngineSettings
from loramux.app.common.sampling_params import TokenRules
from tests.support.engine.harness import Harness

PROMPT = 64


def cases(vocab_size, routed):
    rng, encode = random.Random(0), msgspec.msgpack.encode
    words = {tuple(rng.choices(range(vocab_size), k=rng.randint(1, 4))) for _ in range(256)}
    return {
        "plain": {},
        "sampling_mask": {"sampling_mask": True},
        "logprob_token_ids": {"logprob_token_ids": rng.sample(range(vocab_size), 64)},
        "allowed_token_ids": {"rules": encode(TokenRules(allowed=rng.sample(range(vocab_size), vocab_size // 2)))},
        "bad_words": {"rules": encode(TokenRules(sequence_bias=[(word, -math.inf) for word in words]))},
    } | ({"routed_experts": {"routed_from": 0}} if routed else {})


def step_ms(harness, sequences, steps, options):
    """The median of the steps in which all sequences decode."""
    sampling = {"max_new_tokens": steps, "temperature": 1.0, "top_k": 50, "logprobs": True} | options
    harness.results.clear()
    harness.submit(harness.request(range(20, 20 + PROMPT), n=sequences, **sampling))
    times = []
    while harness.engine.busy:
        started = time.perf_counter()
        outputs = harness.engine.step().outputs
        assert not any(output.failure for output in outputs)
        if len(outputs) == sequences:
            times.append(time.perf_counter() - started)
    return round(1e3 * statistics.median(times), 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--quantize", choices=["fp8", "int8"])
    parser.add_argument("--routed-experts", action="store_true")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    settings = EngineSettings(
        model_folder=args.model,
        device=args.device,
        dtype="bfloat16" if args.device == "cuda" else "float32",
        quantize=args.quantize,
        max_running=args.sequences,
        max_context=PROMPT + args.steps,
        enable_return_routed_experts=args.routed_experts,
    )
    harness = Harness(settings)
    harness.engine.executor.warm()
    for name, options in cases(harness.vocab_sizes[None], args.routed_experts).items():
        print(json.dumps({"case": name, "step_ms": step_ms(harness, args.sequences, args.steps, options)}), flush=True)


if __name__ == "__main__":
    main()
