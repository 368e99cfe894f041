"""The work lists of the kernels that apply adapters to the embedding, the final norm and the LM head.

A tile is one adapter's `TableChange`, followed by the numbers of some of its rows, which need not be neighbours.
These kernels run outside the CUDA graphs, so a list is as long as its step needs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 16  # of a tile, unless its kernel says otherwise
RANKS = 16  # that a kernel takes at a time


class TableChange(NamedTuple):
    """What an adapter changes of the embedding or of the head. `lora/embedding_head.py` has the tensors' shapes.

    Tensors are given by their offsets, as in the adapter's table, and 0 means absent.
    """

    adapter: int = 0
    vocab: int = 0  # its own size
    norm: int = 0
    replaced: int = 0  # how many ids and rows there are
    ids: int = 0
    rows: int = 0
    rank: int = 0  # not padded
    a: int = 0
    b: int = 0
    scale: int = 0
    gain: int = 0
    bias: int = 0


FIELDS = tl.constexpr(len(TableChange._fields))
Changes = Sequence[tuple[TableChange, list[int]]]  # each with the rows that it acts on


def list_tiles(changes: Changes, device: torch.device, height: int = ROWS) -> Tensor:
    """[tiles, FIELDS + height] int32, on the device. A tile with fewer rows ends in -1. The host does not wait."""
    listed: list[int] = []
    for change, rows in changes:
        padded = rows + [-1] * (-len(rows) % height)
        for at in range(0, len(rows), height):
            listed += (*change, *padded[at : at + height])
    tiles = torch.tensor(listed, dtype=torch.int32, pin_memory=device.type == "cuda")
    return tiles.to(device, non_blocking=True).view(-1, len(TableChange._fields) + height)


@triton.jit
def open_tile(tiles: tl.tensor, place: tl.tensor, HEIGHT: tl.constexpr) -> tuple[TableChange, tl.tensor]:
    """This thread block's change, and the rows at those places in its tile."""
    at = tiles + tl.program_id(0) * (FIELDS + HEIGHT)
    change = TableChange(
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5),
        tl.load(at + 6), tl.load(at + 7), tl.load(at + 8), tl.load(at + 9), tl.load(at + 10), tl.load(at + 11),
    )  # fmt: skip
    return change, tl.load(at + FIELDS + place).to(tl.int64)
