"""Random adapters, and an arena that holds some without a pool."""

import random
from collections.abc import Mapping, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from loramux.app.doctor.checks.numerics import normal
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.lora.table import ALIGNMENT
from loramux.lora.adapter import Adapter, LinearUpdate, Pair
from loramux.lora.backends.backend import Segment
from loramux.lora.memory.extents import aligned
from loramux.lora.memory.packed import pack, packed_size, read_layout, unpack

Mix = Sequence[tuple[int, Any]]  # a step's runs, as (rows, an adapter's name). Any other name stands for the base
Residents = dict[Any, Any]  # by name, what the backends read of a `Resident`


def random_adapter(specs: list[LinearSpec], rank: int, rng: random.Random, general: bool) -> Adapter:
    """A plain one has every pair. A general one lacks some, and has ranks that differ, gains, biases and norms."""

    def maybe(value: Tensor) -> Tensor | None:
        return value if general and rng.random() < 0.6 else None

    def pair(spec: LinearSpec, width: int) -> Pair | None:
        if not (r := rng.choice([0, rank, rank, rank // 2 + 1]) if general else rank):
            return None
        return Pair(normal(r, spec.inputs) * spec.inputs**-0.5, normal(width, r) * r**-0.5, rng.uniform(0.5, 2))

    return Adapter(
        {
            spec.index: LinearUpdate(
                tuple(pair(spec, width) for width in spec.widths),
                gain=maybe(1 + normal(spec.outputs).float() / 4),
                bias=maybe(normal(spec.outputs).float()),
                norm=maybe(normal(spec.norm_size)) if spec.norm or spec.output_norms else None,
            )
            for spec in specs
        }
    )


def place(
    adapters: Mapping[Any, Adapter], specs: list[LinearSpec], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Residents]:
    """An arena that holds the adapters between NaNs, so that a stray read shows, and each one's place."""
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


def segments_of(mix: Mix, residents: Residents) -> list[Segment]:
    ends = accumulate(rows for rows, _ in mix)
    return [Segment(end - rows, end, residents.get(name)) for (rows, name), end in zip(mix, ends, strict=True)]


def no_matmul(x: object) -> Tensor:
    """For a linear layer whose output the check makes up."""
    raise AssertionError("A GEMM was run that the check does not have.")
