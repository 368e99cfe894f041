"""Adapters in an arena of their own, without a pool."""

from itertools import accumulate
from types import SimpleNamespace

import torch

from loramux.kernels.lora.table import ALIGNMENT
from loramux.lora.backends.backend import Segment
from loramux.lora.memory.extents import aligned
from loramux.lora.memory.packed import pack, packed_size, read_layout, unpack


def place(adapters, specs, dtype, device):
    """An arena that holds a dict of adapters between NaNs, so that a stray read shows, and each one's place."""
    sizes = [aligned(packed_size(adapter, specs, dtype)) + ALIGNMENT for adapter in adapters.values()]
    *offsets, size = accumulate([ALIGNMENT, *sizes])
    host, residents = torch.full((size,), 255, dtype=torch.uint8), {}
    for adapter, offset in zip(adapters.values(), offsets, strict=True):
        pack(adapter, specs, dtype, host[offset:])
    arena = host.to(device)
    for name, offset in zip(adapters, offsets, strict=True):
        layout = read_layout(host[offset:], specs)
        views = unpack(layout, arena[offset:], specs, dtype)
        residents[name] = SimpleNamespace(offset=offset, layout=layout, rank=layout.rank, adapter=views)
    return arena, residents


def segments_of(mix, residents):
    """A mix is a list of (rows, name). A name that is not among the residents stands for the base."""
    ends = accumulate(rows for rows, _ in mix)
    return [Segment(end - rows, end, residents.get(name)) for (rows, name), end in zip(mix, ends, strict=True)]
