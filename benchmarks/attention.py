"""One layer's attention on a GPU, in microseconds: ours beside FlashInfer's alone, and the host's time to plan ours.

python -m benchmarks.attention [--shape NAME] [--tune]

FlashInfer builds a decode and a prefill module for each shape, which takes a minute or two. `--tune` leaves it out, and
times candidates for `LAUNCHES` in kernels/tuning/attention.py.
"""

import argparse
import timeit
from functools import partial

import numpy as np
import torch

from benchmarks.batch_invariant import compile_together
from benchmarks.rig import DTYPE, Timer
from loramux.app.doctor.checks.random_steps import PAGE, paged_step
from loramux.kernels.attention.auto_backend import AutoAttention
from loramux.kernels.attention.metadata import AttentionShape, CacheView
from loramux.kernels.attention.triton_backend import TritonAttention
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.attention import balanced_launch

PAGES, TOKENS, MOST_LAYERS = 40_000, 8192, 16


def shape_of(heads, kv_heads, width, cached=DTYPE):
    return AttentionShape(heads, kv_heads, width, None, width**-0.5, DTYPE, cached)


SHAPES = {
    "llama-8b": shape_of(32, 8, 128),  # Qwen3-8B's heads too
    "llama-8b-fp8-cache": shape_of(32, 8, 128, torch.float8_e4m3fn),
    "qwen3-30b": shape_of(32, 4, 128),
    "gpt-oss-20b": shape_of(64, 8, 64),
    "qwen3.5-9b": shape_of(16, 4, 256),
}


def decoding(rows, own=640, groups=0, prefix=0, system=0, new=1):
    """Each row has about `own` tokens after its group's prefix, which follows a system prompt that all have."""
    lengths = np.random.default_rng(0).uniform(0.45 * own, 1.55 * own, rows).astype(int).tolist()
    ends = [[system, system + prefix + PAGE * (n % groups)] if groups else [0] for n in range(rows)]
    return [(new, length + each[-1], *each) for length, each in zip(lengths, ends, strict=True)]


STEPS = {  # as `paged_step` takes them
    **{f"{rows} decoding": decoding(rows) for rows in (1, 8, 32, 64, 256)},
    "1 at 120,000": [(1, 120_000)],
    "32 at about 6,800": decoding(32, 6800),
    "30, and 2 at 24,000": [*decoding(30), (1, 24_000), (1, 24_100)],
    "64 with 3 draft tokens": decoding(64, new=4),
    "64 on 8 prefixes of 4,096": decoding(64, 192, 8, 4096),
    "64 on 8 prefixes of 512": decoding(64, 192, 8, 512),
    "64 on 32 prefixes of 2,048": decoding(64, 192, 32, 2048),
    "128 on 1 prefix of 8,192": decoding(128, 192, 1, 8192),
    "256 on 16 prefixes of 1,024": decoding(256, 256, 16, 1024),
    "256 on 32 of 512, after 1 of 2,048": decoding(256, 256, 32, 512, 2048),
    "64, and a prompt of 512": [*decoding(64), (512, 512)],
    "64, and a prompt of 1,536": [*decoding(64), (1536, 1536)],
    "64 on 8 prefixes, and 128 after one": [*decoding(64, 192, 8, 4096), (128, 4224, 0, 4096)],
    "32 at about 6,800, and 364 at 6,800": [*decoding(32, 6800), (364, 6800)],
    "32, and 640 at 12,000": [*decoding(32), (640, 12_000)],
    "32, and 256 at 120,000": [*decoding(32), (256, 120_000)],
    "a prompt of 512": [(512, 512)],
    "2 prompts of 4,096": [(4096, 4096)] * 2,
}


class FlashInferAlone:
    """Its decode kernel as a CUDA graph has it, and its prefill kernel for the other rows."""

    def __init__(self, shape, workspace):
        import flashinfer

        self._flashinfer, self._shape, self._workspace = flashinfer, shape, workspace

    def plan(self, step, fixed):
        shape, count, self._calls = self._shape, step.decoding, []
        starts, last = torch.tensor(step.page_starts), torch.tensor((step.lengths - 1) % PAGE + 1)
        sizes = shape.heads, shape.kv_heads, shape.width, PAGE
        types = {"q_data_type": shape.dtype, "kv_data_type": shape.cache_dtype}
        if count:
            wrapper = self._flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                self._workspace, use_cuda_graph=True, use_tensor_cores=True, backend="fa2",
                paged_kv_indptr_buffer=starts[: count + 1].cuda(), paged_kv_indices_buffer=step.pages.clone(),
                paged_kv_last_page_len_buffer=last[:count].cuda(),
            )  # fmt: skip
            wrapper.plan(starts[: count + 1], step.pages, last[:count], *sizes, **types)
            self._calls.append((wrapper, slice(count)))
        if count < len(last):
            rows = torch.tensor([0, *step.new_tokens[count:].cumsum()], dtype=torch.int32)
            fa3 = Platform.of(step.pages.device).is_hopper and shape.cache_dtype == shape.dtype
            wrapper = self._flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                self._workspace, backend="fa3" if fa3 else "fa2"
            )
            wrapper.plan(rows, starts[count:], step.pages, last[count:], *sizes, causal=True, **types)
            self._calls.append((wrapper, slice(count, count + int(rows[-1]))))

    def run(self, queries, cache, out, view):
        for wrapper, rows in self._calls:
            wrapper.run(queries[rows], cache.unbind(), out=out[rows])


class Layers:
    """A step's layers each read other pages, so that none finds its keys in the L2 cache."""

    def __init__(self, shape, timer, device):
        self._timer, sizes = timer, (2, PAGES, PAGE, shape.kv_heads, shape.width)
        self.cache = torch.randn(sizes, dtype=DTYPE, device=device).to(shape.cache_dtype)
        self.queries, self.out = torch.randn(2, TOKENS, shape.heads, shape.width, dtype=DTYPE, device=device)

    def attend(self, backend, pages=0, layer=0):
        backend.run(self.queries, self.cache[:, layer * pages :], self.out, CacheView())

    def microseconds(self, backend, step):
        pages = int(step.host_pages.max()) + 1
        backend.plan(step, fixed=step.decoding == len(step.lengths))
        self.attend(backend)
        return self._timer.microseconds(partial(self.attend, backend, pages), min(PAGES // pages, MOST_LAYERS), 3)


def candidates(shape, platform):
    """The served one comes first."""
    served = balanced_launch(platform, shape.width, shape.cache_dtype.itemsize)
    tiles = [(32, 3, 168, 3), (32, 4, 255, 2), (64, 2, 255, 2), (64, 3, 255, 2)]
    others = [served._replace(keys=k, few_keys=k, stages=s, registers=r, resident=n) for k, s, r, n in tiles]
    return list(dict.fromkeys([served, *others]))


def main():
    from loramux.kernels.compiling.flashinfer_modules import wait_for_builds  # needs the `cuda` extra

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--tune", action="store_true")
    args, device = parser.parse_args(), torch.device("cuda", 0)
    shape, workspace = SHAPES[args.shape], torch.zeros(384 << 20, dtype=torch.uint8, device=device)
    layers = Layers(shape, Timer(), device)
    if args.tune:
        launches = candidates(shape, Platform.of(device))
        others = {tuple(each): TritonAttention(shape, PAGE, TOKENS, device, each, workspace) for each in launches}
        compile_together(*(partial(layers.attend, backend) for backend in others.values()))
    else:
        others = {"FlashInfer": FlashInferAlone(shape, workspace)}
        others["FlashInfer"].plan(paged_step([(1, 1)], device), True)  # or ours would load a module that cannot decode
    ours = AutoAttention(shape, PAGE, TOKENS, workspace)
    wait_for_builds()
    print(f"| {args.shape} |", *(f"{name} |" for name in others), "Ours | Its plan |")
    for name, sequences in STEPS.items():
        step = paged_step(sequences, device)
        times = [layers.microseconds(backend, step) for backend in (*others.values(), ours)]
        times.append(1e6 * min(timeit.repeat(partial(ours.plan, step, False), number=1)))
        print(f"| {name} |", *(f"{each:.1f} |" for each in times), flush=True)


if __name__ == "__main__":
    main()
