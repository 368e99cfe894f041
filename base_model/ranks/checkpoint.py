"""A checkpoint as one rank sees it."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.config import ModelRejected
from loramux.base_model.formats.declared import SMALLEST_GROUP
from loramux.base_model.ranks.columns import take_columns
from loramux.base_model.ranks.split import Cut, Split
from loramux.base_model.sites import Site, of_expert
from loramux.base_model.weights import Weight, WeightOnly

EXPERT = re.compile(r"\.mlp\.experts\.(\d+)\.")


class RankCheckpoint(Checkpoint):
    """Its config, sites, projections and biases are the shard's. All else is whole."""

    def __init__(self, folder: Path, quantize: str | None, split: Split, rank: int) -> None:
        super().__init__(folder, quantize)
        self.shard = shard = split.shard(self.config, rank)
        self.config, self.sites = shard.config, shard.sites
        self._parts: dict[str, tuple[Site, Cut, slice]] = {}
        for site, cut in zip(shard.whole_sites, shard.cuts, strict=True):
            for (module, _), rows in zip(site.slices, cut.rows, strict=True):
                names = [of_expert(module, n) for n in range(site.experts)] or [module]
                self._parts |= dict.fromkeys(names, (site, cut, rows))
            if site.experts and split.whole_experts:
                self.held_experts = range(site.experts)[cut.experts]

    def tensor(self, name: str) -> Tensor:
        whole, module = super().tensor(name), name.removesuffix(".bias")
        if module not in self._parts:
            return whole
        _, cut, rows = self._parts[module]
        return torch.zeros_like(whole) if cut.summed and self.shard.rank else whole[rows]

    def blocks(self, module: str, device: torch.device, values: int | None = None) -> Iterator[Weight]:
        if module not in self._parts:
            yield from super().blocks(module, device, values)
            return
        site, cut, rows = self._parts[module]
        for whole in self._blocks(module, rows, device, values):
            block = take_columns(whole, cut.columns) if cut.summed else whole
            if site.experts and cut.summed and isinstance(block, WeightOnly) and block.packed.order is not None:
                raise ModelRejected(
                    f"{module} in {self.folder} cannot be cut along its inputs: they are reordered (desc_act), or a "
                    f"rank's part is no multiple of {SMALLEST_GROUP}. Add --expert-parallel."
                )
            yield block

    def check_all_read(self) -> None:
        """Other ranks answer for their experts."""
        if (held := self.held_experts) and (experts := self.config.experts):
            others = {str(n) for n in range(experts.number) if n not in held}
            unread = self._shards.unread()
            self._shards.read.update(name for name in unread if (found := EXPERT.search(name)) and found[1] in others)
        super().check_all_read()
