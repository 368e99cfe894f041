"""A pool of small packed adapters, with no model."""

import torch

from loramux.app.common.messages import HostAdapter
from loramux.base_model.specs.linear import LinearSpec, Slice
from loramux.lora.adapter import Adapter, LinearUpdate, Pair
from loramux.lora.memory.extents import aligned
from loramux.lora.memory.packed import pack, packed_size
from loramux.lora.memory.pool import AdapterPool, Arena


class Shelf:
    """Random adapters of the given ranks in host memory, named "0", "1" and so on."""

    def __init__(self, ranks, width=32, device="cpu"):
        self.device = torch.device(device)
        self.linear_specs = [LinearSpec(0, "out", width, (Slice("proj", width),), False)]
        torch.manual_seed(0)
        self.pairs = [Pair(torch.randn(rank, width), torch.randn(width, rank), 1.0) for rank in ranks]
        contents = [Adapter({0: LinearUpdate((pair,))}) for pair in self.pairs]
        self.adapters, offset = [], 0
        for content in contents:
            size = packed_size(content, self.linear_specs, torch.float32)
            self.adapters.append(HostAdapter(str(len(self.adapters)), offset, size))
            offset += aligned(size)
        self.host = torch.zeros(offset, dtype=torch.uint8)
        for content, adapter in zip(contents, self.adapters, strict=True):
            pack(content, self.linear_specs, torch.float32, self.bytes(adapter))

    def bytes(self, adapter):
        return self.host[adapter.offset : adapter.offset + adapter.size]

    def room(self, *indices):
        return sum(aligned(self.adapters[index].size) for index in indices)

    def pool(self, size, arena=None):
        arena = arena or Arena(torch.empty(size, dtype=torch.uint8, device=self.device), resize=None)
        return AdapterPool(arena, self.host, self.linear_specs, torch.float32)
