"""Split-K: a GEMM's inputs are split between thread blocks, so that every SM reads a share of the weight."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.platform import Platform

SMALL_SHARED_MEMORY = 96 << 10  # of a card with less than a Hopper's, where a pipeline holds one stage fewer
MOST_TILES = 512  # of a split-K GEMM
MOST_SPLITS = 8
SHORTEST_SHARE = 4  # steps of a thread block's loop: fewer would not fill its pipeline


class GemmTiles(NamedTuple):
    """The tile sizes and launch settings of a Triton GEMM."""

    tokens: int  # BLOCK_M
    outputs: int  # BLOCK_N
    warps: int
    stages: int
    splits: int = 1  # of the inputs, for split-K
    row_bytes: int = 128  # of a weight that is not packed, read at a time

    def grid(self, tokens: int, outputs: int) -> tuple[int, int, int]:
        """Tokens vary fastest, so that the thread blocks that read the same weights run together."""
        return triton.cdiv(tokens, self.tokens), triton.cdiv(outputs, self.outputs), self.splits

    def partials(self, y: Tensor) -> Tensor | None:
        return y.new_empty(self.splits, *y.shape, dtype=torch.float32) if self.splits > 1 else None

    def fitted(self, stage_bytes: int, device: torch.device) -> "GemmTiles":
        """With no more stages than the card has shared memory for."""
        if Platform.of(device).has_large_shared_memory:
            return self
        return self._replace(stages=min(self.stages, SMALL_SHARED_MEMORY // stage_bytes + 1))

    def options(self) -> dict[str, int]:
        sizes = {"BLOCK_TOKENS": self.tokens, "BLOCK_OUTPUTS": self.outputs, "SPLITS": self.splits}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


def split_tiles(tiles: GemmTiles, tokens: int, outputs: int, steps: int, blocks: int) -> GemmTiles:
    """Split until there are so many thread blocks as fill the card."""
    assert blocks <= MOST_TILES
    across, down, splits = tiles.grid(tokens, outputs)
    while across * down * splits < blocks and splits < MOST_SPLITS and steps >= 2 * splits * SHORTEST_SHARE:
        splits *= 2
    return tiles._replace(splits=splits)


def new_semaphores(device: torch.device) -> Tensor:
    """A counter for each tile of a split-K GEMM. Every GEMM leaves them zero."""
    return torch.zeros(MOST_TILES, dtype=torch.int32, device=device)


@triton.jit
def store_sum(
    total: tl.tensor, bias: tl.tensor, y: tl.tensor, partials: tl.tensor, semaphores: tl.tensor,
    token: tl.tensor, output: tl.tensor, tokens: tl.tensor, outputs: tl.tensor, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """The last of a tile's splits to finish adds them up, always in the same order."""
    at, live = token.to(tl.int64) * outputs + output, (token < tokens) & (output < outputs)
    if bias is not None:
        total += tl.load(bias + output, (output < outputs) & (tl.program_id(2) == 0), 0.0).to(tl.float32)
    if SPLITS == 1:
        tl.store(y + at, total.to(y.dtype.element_ty), live)
    else:
        counter = semaphores + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        tl.store(partials + tl.program_id(2) * tokens * outputs + at, total, live)
        tl.debug_barrier()  # the whole block has stored before one thread says so
        if tl.atomic_add(counter, 1) == SPLITS - 1:
            tl.store(counter, 0)
            whole = tl.load(partials + at, live, 0.0, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                whole += tl.load(partials + other * tokens * outputs + at, live, 0.0, cache_modifier=".cg")
            tl.store(y + at, whole.to(y.dtype.element_ty), live)
