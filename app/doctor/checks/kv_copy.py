"""The kernel that gathers and scatters pages for the KV cache's host tier."""

from functools import partial

import torch

from loramux.app.doctor.checks.numerics import DEVICE, Checks, expect
from loramux.kernels.kv_copy.reference import PageCopy
from loramux.kernels.kv_copy.triton_copy import BLOCK, TritonPageCopy


def check_page_copy(widths: list[int]) -> None:
    torch.manual_seed(0)
    memory = torch.randint(256, (7, sum(widths) + 32), dtype=torch.uint8, device=DEVICE)
    sources, targets = (torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in ([5, 0, 2], [1, 6, 5]))
    results = []
    for kind in TritonPageCopy, PageCopy:
        cache = memory.clone()
        copy = kind(list(cache[:, 16:-16].split_with_sizes(widths, 1))[::-1])
        records = cache.new_zeros(len(sources), copy.record_bytes)
        copy.gather(sources, records)
        copy.scatter(targets, records)
        results.append((records, cache))
    expect(all(map(torch.equal, *results)), "The bytes differ from the reference's.")


CHECKS: Checks = {
    "KV copy: pages": partial(check_page_copy, [BLOCK + 64, 512, 512]),
    "KV copy: odd sizes": partial(check_page_copy, [6, 1002]),
}
