"""What the sampler costs in one step on a GPU: the device's time, the host's time, and the memory that it borrows.

python -m benchmarks.sampling [--rows 1 8 64 256] [--cases greedy chat] [--vocab-size 128256]

Flat logits are those of random weights, whose nucleus has tens of thousands of tokens. Peaked ones follow Zipf's law,
as a trained model's roughly do.
"""

import argparse
import json
import statistics
import time

import msgspec
import torch

from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.sample.rows import NewSequence
from loramux.app.engine.sample.sampler import EVERY_OPTION, Sampler

CHAT = {"temperature": 0.7, "top_p": 0.9}
CASES = {
    "greedy": {},
    "chat": CHAT,
    "penalized": CHAT | {"top_k": 20, "repetition_penalty": 1.05},
    "rollout": {"temperature": 1.0, "logprobs": True},
    "top_k": {"temperature": 1.0, "top_k": 50},
    "wide_top_k": {"temperature": 1.0, "top_k": 5000},
    "narrow_top_p": {"temperature": 1.0, "top_p": 0.1},
    "processed": CHAT | {"logprobs": True, "processed_logprobs": True},
    "alternatives": CHAT | {"top_logprobs": 20},
    "every_option": msgspec.structs.asdict(EVERY_OPTION) | {"processed_logprobs": True},
}
STEPS = 8
CYCLES_AHEAD = 3_000_000  # for each step: the device idles for so long first, so that it never waits for the host


def make_logits(rows, vocab_size, peaked):
    logits = 1.3 * torch.randn(rows, vocab_size, device="cuda")
    if peaked:
        logits -= 1.5 * torch.randperm(vocab_size, device="cuda").log1p()
    return logits.bfloat16()


def measure(sampler, logits, options):
    rows, vocab_size = logits.shape
    slots, text = list(range(rows)), list(range(500))
    for slot in slots:
        settings = SamplingParams(**{"max_new_tokens": 99} | options | {"seed": slot})
        sampler.start(slot, NewSequence(settings, vocab_size, text, len(text)))
    sampler.sample(logits, slots)
    start, end, on_host = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), []
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    torch.cuda._sleep(STEPS * CYCLES_AHEAD)
    start.record()
    for _ in range(STEPS):
        text.append(0)
        began = time.perf_counter()
        sampler.sample(logits, slots)
        on_host.append(time.perf_counter() - began)
    end.record()
    end.synchronize()
    return {
        "device_us": round(1e3 * start.elapsed_time(end) / STEPS),
        "host_us": round(1e6 * statistics.median(on_host)),
        "megabytes": (torch.cuda.max_memory_allocated() - held) // 10**6,
    }


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--vocab-size", type=int, default=128_256)
    args = parser.parse_args()
    torch.manual_seed(0)
    sampler = Sampler(torch.zeros(max(args.rows), dtype=torch.int64, device="cuda"), args.vocab_size)
    sampler.warm(lambda rows: make_logits(rows, args.vocab_size, False), args.vocab_size)
    for case in args.cases:
        for rows in args.rows:
            for peaked in False, True:
                found = measure(sampler, make_logits(rows, args.vocab_size, peaked), CASES[case])
                print(json.dumps({"case": case, "rows": rows, "peaked": peaked} | found), flush=True)


if __name__ == "__main__":
    main()
