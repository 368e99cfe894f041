"""An adapter's tensor-parallel shard: B's rows in a column-parallel layer, and A's columns in a row-parallel one."""

import torch
from torch import Tensor

from loramux.base_model.distributed.checkpoint import take_runs
from loramux.base_model.distributed.shard import Cut, Shard
from loramux.base_model.specs.linear import LinearSpec
from loramux.base_model.specs.vision import TOWER
from loramux.lora.adapter import Adapter, LinearUpdate, Pair
from loramux.lora.memory.packed import read_layout, unpack


def shard_specs(shard: Shard) -> list[LinearSpec]:
    """Those by which the part is packed."""
    return [*shard.linear_specs, *shard.tails.values()]


def cut_adapter(packed: Tensor, shard: Shard, dtype: torch.dtype) -> Adapter:
    """Mostly views of `packed`, the host's bytes from the whole adapter's start on. Rank 0's part is the largest."""
    layout = read_layout(packed, shard.whole_specs)
    whole, updates = unpack(layout, packed, shard.whole_specs, dtype), {}
    for index, update in whole.updates.items():
        cut, norm = shard.cuts[index], update.norm
        if norm is not None and (tail := shard.tails.get(index)):
            after = norm[shard.whole_specs[index].inputs :]
            updates[tail.index] = LinearUpdate((None,), norm=torch.cat([after.new_zeros(tail.inputs), after]))
            norm = None
        elif norm is not None:
            norm = take_runs(norm, cut.norms)
        widths = shard.whole_specs[index].widths
        bias = None if cut.summed and shard.rank else _cut_vector(update.bias, widths, cut)
        updates[index] = LinearUpdate(cut_pairs(update.pairs, cut), _cut_vector(update.gain, widths, cut), bias, norm)
    placed = {entry: whole.extras[name] for name, entry in layout.extras.items()}  # a tied table stays one tensor
    names = [name for name in layout.extras if shard.rank == 0 or name.startswith("embed.") or name.startswith(TOWER)]
    return Adapter(updates, {name: placed[layout.extras[name]] for name in names})


def cut_pairs(pairs: tuple[Pair | None, ...], cut: Cut) -> tuple[Pair | None, ...]:
    """Slices that share their A still do."""
    factors = {pair.a.data_ptr(): pair.a[cut.experts][..., cut.columns] for pair in pairs if pair}
    return tuple(
        pair and Pair(factors[pair.a.data_ptr()], take_runs(pair.b[cut.experts], rows, -2), pair.scale)
        for pair, rows in zip(pairs, cut.rows, strict=True)
    )


def _cut_vector(vector: Tensor | None, widths: tuple[int, ...], cut: Cut) -> Tensor | None:
    if vector is None:
        return None
    return torch.cat(list(map(take_runs, vector.split_with_sizes(widths), cut.rows)))
