"""Our attention beside FlashInfer's, on a Hopper GPU, in microseconds: python -m benchmarks.attention."""

from functools import partial

import numpy as np
import torch

from benchmarks.batch_invariant import compile_together, timed
from benchmarks.rig import DTYPE, Timer
from loramux.kernels.attention.flashinfer_backend import FlashInferAttention
from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView
from loramux.kernels.attention.triton_backend import TritonAttention
from loramux.kernels.tuning.attention import LAUNCHES, AttentionLaunch

LAYERS, PAGES, TOKENS = 3, 11_000, 8192
SHAPES = {  # heads, KV heads, width, the cache's type
    "Llama-3.1-8B": (32, 8, 128, DTYPE),
    "with an FP8 cache": (32, 8, 128, torch.float8_e4m3fn),
    "Qwen3-30B-A3B": (32, 4, 128, DTYPE),
    "gpt-oss-20b": (64, 8, 64, DTYPE),
    "Qwen3.5-9B": (16, 4, 256, DTYPE),
}
CANDIDATES = [  # rows, keys, stages, registers
    *[(64, 32, 5, 168), (64, 32, 7, 255), (64, 64, 3, 255), (64, 64, 5, 255), (64, 32, 3, 128)],
    *[(16, 32, 5, 128), (16, 64, 3, 128), (16, 64, 5, 168), (16, 128, 3, 168)],
]


def candidates(width, cached):
    """The first two are served: without prompts, and with. Wide heads need all the registers, and fewer keys."""
    launches = [AttentionLaunch(rows, keys, width, *rest) for rows, keys, *rest in CANDIDATES]
    if width > 128:
        launches = [each._replace(keys=max(each.keys // 2, 32), registers=255) for each in launches]
    return list(dict.fromkeys([*LAUNCHES["sm_90", width, cached.itemsize], *launches]))


def decoding(rows, mean=640):
    return [(1, int(length)) for length in np.random.default_rng(0).uniform(0.45 * mean, 1.55 * mean, rows)]


STEPS = {  # (new tokens, length) for each sequence
    **{f"{rows} decoding": decoding(rows) for rows in (1, 16, 32, 64, 256)},
    "64, and a prompt of 512": [*decoding(64), (512, 512)],
    "64, and a prompt of 1,536": [*decoding(64), (1536, 1536)],
    "64 long ones, and a prompt of 2,048": [*decoding(64, 2100), (2048, 2048)],
    "2 prompts of 4,096": [(4096, 4096)] * 2,
}


def compare(timer, heads, kv_heads, width, cached):
    shape, device = AttentionShape(heads, kv_heads, width, None, width**-0.5, DTYPE, cached), torch.device("cuda", 0)
    caches = torch.randn(LAYERS, 2, PAGES, 16, kv_heads, width, dtype=DTYPE, device=device).to(cached)
    queries, out = torch.randn(2, TOKENS, heads, width, dtype=DTYPE, device=device)
    pages, workspace = torch.randperm(PAGES, device=device).int(), queries.new_zeros(256 << 20, dtype=torch.uint8)
    backends = [FlashInferAttention(shape, 16, pages, workspace)]
    backends += [TritonAttention(shape, 16, TOKENS, device, launch) for launch in candidates(width, cached)]

    def attend(backend, n=0):
        backend.run(queries, caches[n], out, CacheView())

    for name, step in STEPS.items():
        new, lengths = np.array(step, np.int32).T.copy()
        starts = np.cumsum([0, *-(-lengths // 16)], dtype=np.int32)
        for backend in backends:
            backend.plan(
                AttentionMetadata(int((new == 1).sum()), new, lengths, starts, pages[: starts[-1]]), fixed=False
            )
        compile_together(*(partial(attend, backend) for backend in backends))
        print(f"| {name} |", *(f"{timed(timer, partial(attend, backend), LAYERS):.1f} |" for backend in backends))


def main():
    timer = Timer()
    for name, shape in SHAPES.items():
        print(f"\n| {name} | FlashInfer |", *(f"{tuple(each)} |" for each in candidates(*shape[2:])))
        compare(timer, *shape)


if __name__ == "__main__":
    main()
