"""A checkpoint as one tensor-parallel rank loads it."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from loramux.base_model.config import ModelRejected
from loramux.base_model.distributed.columns import take_columns
from loramux.base_model.distributed.parallel_config import ParallelConfig
from loramux.base_model.distributed.shard import Cut, Runs
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.quantization.config import SMALLEST_GROUP
from loramux.base_model.quantization.weights import Weight, WeightOnly
from loramux.base_model.specs.linear import LinearSpec, of_expert

EXPERT = re.compile(r"\.experts\.(?:\w+\.)?(\d+)\.")  # Unsloth's gpt-oss names the projection first


def take_runs(tensor: Tensor, runs: Runs, dim: int = 0) -> Tensor:
    """A view, if there is only one."""
    parts = [tensor[(slice(None),) * (dim % tensor.ndim) + (run,)] for run in runs]
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


class ShardedCheckpoint(Checkpoint):
    """A checkpoint whose config, linear layers and tensors for each head are one rank's shard. All else is whole."""

    def __init__(self, folder: Path, quantize: str | None, parallel: ParallelConfig, rank: int) -> None:
        super().__init__(folder, quantize)
        self.shard = shard = parallel.shard(self.config, rank)
        self.config, self.linear_specs = shard.config, shard.linear_specs
        self._parts: dict[str, tuple[LinearSpec, Cut, Runs]] = {}
        for spec, cut in zip(shard.whole_specs, shard.cuts, strict=True):
            for (module, _), rows in zip(spec.slices, cut.rows, strict=True):
                names = [of_expert(module, n) for n in range(spec.experts)] or [module]
                self._parts |= dict.fromkeys(names, (spec, cut, rows))
            if spec.experts and parallel.whole_experts:
                self.held_experts = range(spec.experts)[cut.experts]

    def tensor(self, name: str) -> Tensor:
        whole, module = super().tensor(name), name.removesuffix(".bias")
        if name in self.shard.tensors:
            return take_runs(whole, self.shard.tensors[name])
        if module not in self._parts:
            return whole
        _, cut, rows = self._parts[module]
        return torch.zeros_like(whole) if cut.summed and self.shard.rank else take_runs(whole, rows)

    def table(self, module: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        if module not in self._parts:
            return super().table(module, dtype, device)
        return torch.cat([block.dequantized().to(dtype) for block in self.blocks(module, device)])

    def blocks(self, module: str, device: torch.device, values: int | None = None) -> Iterator[Weight]:
        if module not in self._parts:
            yield from super().blocks(module, device, values)
            return
        spec, cut, rows = self._parts[module]
        for whole in (each for run in rows for each in self._blocks(module, run, device, values)):
            block = take_columns(whole, cut.columns) if cut.summed else whole
            if spec.experts and cut.summed and isinstance(block, WeightOnly) and block.packed.order is not None:
                raise ModelRejected(
                    f"{module} in {self.folder} cannot be cut along its inputs: they are reordered (desc_act), or a "
                    f"rank's part is no multiple of {SMALLEST_GROUP}. Add --expert-parallel."
                )
            yield block

    def rounds_in_blocks(self, module: str, size: int) -> bool:
        _, _, rows = self._parts[module]
        return not any(run.start % size or run.stop % size for run in rows) and super().rounds_in_blocks(module, size)

    def check_all_read(self) -> None:
        """Other ranks answer for their experts."""
        if (held := self.held_experts) and (experts := self.config.experts):
            others = {str(n) for n in range(experts.number) if n not in held}
            unread = self._files.unread()
            self._files.read.update(name for name in unread if (found := EXPERT.search(name)) and found[1] in others)
        super().check_all_read()
