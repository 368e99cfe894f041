#!/usr/bin/env python3
"""Estimate the fastest that an H100 could run race.py's workloads on the llama-8b shape.

An ideal engine mixes prompts into decode steps and has no overhead. A step costs the longer of
reading the weights and multiplying by them, plus attention, plus reading each adapter in it once.
Every adapter is taken to be plain and on the device, and no prefix to be shared, so other workloads are left out.
"""

import json

from race import WORKLOADS

from loramux.app.cli.loadgen.workload import Request, Workload

BYTES_PER_S, BF16_PER_S = 3.0e12, 798e12  # measured: a device copy, a large product
FP8_PER_S = 1364e12  # measured: the best library product for each projection, at 4,096 tokens
FP8_WEIGHTS, HEAD_BYTES = 6.98e9, 1.05e9
KV_BYTES_PER_TOKEN = 32 * 2 * 8 * 128 * 2
ADAPTER_BYTES_PER_RANK = 32 * 81920 * 2
ATTENTION_PER_PAIR = 32 * 4 * 4096  # operations for one query and one key, over all layers


def seconds(workload: Workload, requests: list[Request]) -> float:
    waiting = [(len(request.ids), request.output, request.adapter) for request in requests]
    running: list[tuple[int, int, str | None]] = []  # context, tokens left, adapter
    total = 0.0
    while waiting or running:
        free = workload.clients - len(running)
        joining, waiting = waiting[:free], waiting[free:]
        tokens = len(running) + sum(prompt for prompt, _, _ in joining)
        total += max(FP8_WEIGHTS / BYTES_PER_S, 2 * FP8_WEIGHTS * tokens / FP8_PER_S) + HEAD_BYTES / BYTES_PER_S
        total += sum(context for context, _, _ in running) * KV_BYTES_PER_TOKEN / BYTES_PER_S
        total += sum(prompt**2 / 2 for prompt, _, _ in joining) * ATTENTION_PER_PAIR / BF16_PER_S
        ranks = sum(int(name[1:].split("-")[0]) for name in {name for _, _, name in running + joining if name})
        total += ranks * ADAPTER_BYTES_PER_RANK / BYTES_PER_S
        running = [(context + 1, left - 1, name) for context, left, name in running + joining if left > 1]
    return total


if __name__ == "__main__":
    for name, workload in WORKLOADS.items():
        if name in ("churn", "heads", "dora") or workload.system or workload.group > 1 or workload.turns > 1:
            continue
        requests = [request for (request,) in workload.draw(name)]
        wall = seconds(workload, requests)
        output = sum(request.output for request in requests)
        prompts = sum(len(request.ids) for request in requests)
        print(
            json.dumps({"workload": name, "output_tok_s": round(output / wall), "input_tok_s": round(prompts / wall)})
        )
