"""An adapter as one run of bytes, the same on the host and on the device.

First comes the kernels' table (kernels/lora/table.py), then a directory of the tensors in `Adapter.extras`
(its length as an int32, then msgpack), then every tensor, each aligned to ALIGNMENT.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loramux.base_model.specs.linear import LinearSpec
from loramux.base_model.specs.vision import TOWER
from loramux.kernels.lora import table as t
from loramux.kernels.lora.table import ALIGNMENT
from loramux.lora.adapter import Adapter, LinearUpdate, Pair, distinct, is_common
from loramux.lora.embedding_head import FIXED_DTYPES
from loramux.lora.score_head import SCORE
from loramux.lora.threads import Map, in_turn

TRANSPOSED_BYTES = 512 << 10  # at a time. Each row that is written reads all of them, so they must stay in the cache


class ExtraEntry(msgspec.Struct, array_like=True, frozen=True):
    """Where one tensor of `Adapter.extras` lies."""

    dtype: str
    shape: tuple[int, ...]
    offset: int  # in bytes from the end of the directory


_DIRECTORY = msgspec.msgpack.Decoder(dict[str, ExtraEntry])


@dataclass(frozen=True)
class PackedLayout:
    """Where a packed adapter's tensors lie, as its header says."""

    table: NDArray[np.int32]  # [linears, FIELDS]
    width: int  # the most rows that any linear layer's A has
    extras: dict[str, ExtraEntry]
    extras_start: int

    @cached_property
    def rank(self) -> int:
        """The largest of any slice."""
        return int(self.table[:, t.SLICES + t.RANK :: t.SLICE_FIELDS].max())

    @cached_property
    def changes_embedding_or_head(self) -> bool:
        """Whether it changes the embedding, the final norm or the LM head."""
        return not all(name.startswith(TOWER) or name == SCORE for name in self.extras)

    @cached_property
    def score_head(self) -> tuple[int, int]:
        """Its offset in bytes, and how many labels it has."""
        return self.extras_start + self.extras[SCORE].offset, self.extras[SCORE].shape[0]

    @cached_property
    def has_tower(self) -> bool:
        return any(name.startswith(TOWER) for name in self.extras)


class _PackingPlan(NamedTuple):
    layout: PackedLayout
    directory: bytes
    size: int


def padded(rank: int) -> int:
    return -(-rank // t.RANK_STEP) * t.RANK_STEP


def packed_size(adapter: Adapter, specs: list[LinearSpec], dtype: torch.dtype) -> int:
    return _plan(adapter, specs, dtype).size


def pack(adapter: Adapter, specs: list[LinearSpec], dtype: torch.dtype, out: Tensor, each: Map = in_turn) -> None:
    """Write the adapter to the start of `out`, uint8 on the host. Gaps between tensors are left as they were."""
    layout, directory, size = _plan(adapter, specs, dtype)
    if size > out.numel():
        raise ValueError(f"The adapter takes {size} bytes, and was given {out.numel()}.")
    header = layout.table.tobytes() + np.int32(len(directory)).tobytes() + directory
    out.numpy()[: len(header)] = np.frombuffer(header, np.uint8)
    target = unpack(layout, out, specs, dtype)
    each(lambda index: _copy_update(target.updates[index], adapter.updates[index]), target.updates)
    names = {entry: name for name, entry in layout.extras.items()}  # one for each tensor
    each(lambda name: target.extras[name].copy_(adapter.extras[name]), names.values())


def read_layout(host_bytes: Tensor, specs: list[LinearSpec]) -> PackedLayout:
    """The layout of a packed adapter. It holds no view of `host_bytes`."""
    data = host_bytes.numpy()
    end = len(specs) * t.FIELDS * 4
    table = data[:end].view(np.int32).reshape(len(specs), t.FIELDS).copy()
    length = int(data[end : end + 4].view(np.int32)[0])
    extras = _DIRECTORY.decode(data[end + 4 : end + 4 + length].tobytes())
    return PackedLayout(table, _width(table), extras, _aligned(end + 4 + length))


def unpack(layout: PackedLayout, data: Tensor, specs: list[LinearSpec], dtype: torch.dtype) -> Adapter:
    """Views into `data`, the packed bytes on any device. Ranks keep their padding of zeros."""
    data = data[: data.numel() // 4 * 4]
    typed = {kind: data.view(kind) for kind in (dtype, torch.float32)}

    def view(units: int, kind: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], skip: int = 0) -> Tensor:
        flat = typed[kind]
        return flat.as_strided(shape, strides, int(flat.storage_offset()) + units * t.UNIT // kind.itemsize + skip)

    def vector(units: int, kind: torch.dtype, length: int) -> Tensor | None:
        return view(units, kind, (length,), (1,)) if units else None

    updates = {}
    for spec, row, floats in zip(specs, layout.table.tolist(), layout.table.view(np.float32).tolist(), strict=True):
        if not any(row):
            continue
        pairs: list[Pair | None] = []
        for n, width in enumerate(spec.widths):
            at = t.SLICES + n * t.SLICE_FIELDS
            if rank := row[at + t.RANK]:
                a = view(row[t.A], dtype, (rank, spec.inputs), (spec.inputs, 1), row[at + t.FIRST] * spec.inputs)
                b = view(row[at + t.B], dtype, (width, rank), (1, width))
                if spec.experts:
                    a_step = 0 if row[t.COMMON] & 1 else row[t.EXPERT_ROWS] * spec.inputs
                    b_step = 0 if row[t.COMMON] & 2 << n else rank * width
                    a = a.as_strided((spec.experts, *a.shape), (a_step, *a.stride()))
                    b = b.as_strided((spec.experts, *b.shape), (b_step, *b.stride()))
                pairs.append(Pair(a, b, floats[at + t.SCALE]))
            else:
                pairs.append(None)
        updates[spec.index] = LinearUpdate(
            tuple(pairs),
            gain=vector(row[t.GAIN], torch.float32, spec.outputs),
            bias=vector(row[t.BIAS], torch.float32, spec.outputs),
            norm=vector(row[t.NORM], dtype, spec.norm_size),
        )
    return Adapter(updates, unpack_extras(layout, data))


def unpack_extras(layout: PackedLayout, data: Tensor) -> dict[str, Tensor]:
    extras = {}
    for name, entry in layout.extras.items():
        dtype: torch.dtype = getattr(torch, entry.dtype)
        start = layout.extras_start + entry.offset
        extras[name] = data[start : start + math.prod(entry.shape) * dtype.itemsize].view(dtype).view(entry.shape)
    return extras


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _width(table: NDArray[np.int32]) -> int:
    last = t.FIELDS - t.SLICE_FIELDS
    return int((table[:, last + t.FIRST] + table[:, last + t.RANK]).max())


def _plan(adapter: Adapter, specs: list[LinearSpec], dtype: torch.dtype) -> _PackingPlan:
    extras, extras_size = _plan_extras(adapter.extras, dtype)
    directory = msgspec.msgpack.encode(extras)
    table = np.zeros((len(specs), t.FIELDS), np.int32)
    extras_start = _aligned(table.nbytes + 4 + len(directory))
    size = extras_start + extras_size

    def take(count: int, kind: torch.dtype) -> int:
        nonlocal size
        start, size = size, size + _aligned(count * kind.itemsize)
        return start // t.UNIT

    for index, update in sorted(adapter.updates.items()):
        spec, row = specs[index], table[index]
        ranks, copies = [padded(pair.rank) if pair else 0 for pair in update.pairs], spec.experts or 1
        first, last = update.pairs[0], update.pairs[-1]
        shared = spec.experts and len(ranks) == 2 and first and last and first.a is last.a
        rows = [0, ranks[0]] if shared else ranks
        if any(ranks):
            common = all(is_common(pair.a) for pair in update.pairs if pair)
            row[t.A] = take((1 if common else copies) * sum(rows) * spec.inputs, dtype)
            row[t.COMMON] = common
        for n in range(t.MAX_SLICES):
            at = t.SLICES + n * t.SLICE_FIELDS
            row[at + t.FIRST] = sum(rows[:n])
            if n < len(ranks) and (pair := update.pairs[n]):
                common = is_common(pair.b)
                row[at + t.B] = take((1 if common else copies) * ranks[n] * spec.slices[n].width, dtype)
                row[t.COMMON] |= common << 1 + n
                row[at + t.RANK] = ranks[n]
                row.view(np.float32)[at + t.SCALE] = pair.scale
        if update.norm is not None:
            row[t.NORM] = take(spec.norm_size, dtype)
        if update.gain is not None:
            row[t.GAIN] = take(spec.outputs, torch.float32)
        if update.bias is not None:
            row[t.BIAS] = take(spec.outputs, torch.float32)
    return _PackingPlan(PackedLayout(table, _width(table), extras, extras_start), directory, size)


def _plan_extras(extras: dict[str, Tensor], dtype: torch.dtype) -> tuple[dict[str, ExtraEntry], int]:
    """A tensor under two names, as a tied embedding and head have, is stored once."""
    size = 0
    placed: dict[int, ExtraEntry] = {}
    for name, tensor in sorted(extras.items()):
        if id(tensor) not in placed:
            kind = FIXED_DTYPES.get(name.rpartition(":")[2], dtype)
            placed[id(tensor)] = ExtraEntry(str(kind).removeprefix("torch."), tuple(tensor.shape), size)
            size += _aligned(tensor.numel() * kind.itemsize)
    return {name: placed[id(tensor)] for name, tensor in sorted(extras.items())}, size


def _copy_update(target: LinearUpdate, source: LinearUpdate) -> None:
    for into, pair in zip(target.pairs, source.pairs, strict=True):
        if into and pair:
            _copy_rows(distinct(into.a), distinct(pair.a))
            b = distinct(pair.b).to(into.b.dtype)  # converting while transposing is slower
            _copy_rows(distinct(into.b).mT, b.mT)
    for vector, values in ((target.gain, source.gain), (target.bias, source.bias), (target.norm, source.norm)):
        if vector is not None and values is not None:
            vector.copy_(values)


def _copy_rows(into: Tensor, rows: Tensor) -> None:
    count, columns = rows.shape[-2:]
    step = columns if rows.stride(-1) == 1 else max(TRANSPOSED_BYTES // (count * rows.itemsize), 1)
    for start in range(0, columns, step):  # with two dimensions, torch picks a transposing loop of half the speed
        into[None, ..., :count, start : start + step].copy_(rows[..., start : start + step])
    if count < into.shape[-2]:
        into[..., count:, :].zero_()
