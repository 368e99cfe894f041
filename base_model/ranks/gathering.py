"""Joints for data-parallel attention: a rank attends to its own rows, and runs its part of the MLP on everyone's."""

import torch
from torch import Tensor, distributed

from loramux.base_model.joints import Joints
from loramux.base_model.projection import Projection
from loramux.base_model.ranks.decoder import RankDecoder, SummingJoints
from loramux.kernels.operands import Input, Placement


class GatheringJoints(SummingJoints):
    """The hidden state has the rank's own rows, which are `rows` of the `total` that `everyones` is planned for.

    Ranks have different numbers of rows, so gathering is a sum too, to which each gives zeros for the others' rows.
    """

    def __init__(self, decoder: RankDecoder, own: Joints, everyones: Joints, rows: slice, total: int) -> None:
        super().__init__(decoder, everyones)
        self._own = own
        self._rows = rows
        self._total = total

    def _sum(self, y: Tensor) -> Tensor:
        return super()._sum(y)[self._rows]

    def add_norm(self, done: Projection | None, y: Tensor, hidden: Tensor, following: Projection) -> Input:
        if following.site.kind == "qkv":
            return self._own.add_norm(None, self._complete(done, y) if done else y, hidden, following)
        assert done
        self._own.add(done, y, hidden)
        gathered = hidden.new_zeros(self._total, hidden.shape[1])
        gathered[self._rows] = hidden
        distributed.all_reduce(gathered)
        return self._inner.add_norm(None, gathered, torch.zeros_like(gathered), following)

    def rotate(self, done: Projection, y: Tensor, to: Placement) -> None:
        self._own.rotate(done, y, to)

    def feed(self, x: Tensor, following: Projection) -> Input:
        return (self._own if following.site.kind == "out" else self._inner).feed(x, following)
