"""Each GPU backend against the torch one, joint by joint, on random adapters in skewed mixes."""

import random
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.base_model.projection import Projection
from loramux.base_model.sites import Site, Slice
from loramux.base_model.weights import Fp8
from loramux.kernels.operands import Norm, Placement
from loramux.kernels.select import select_kernels
from loramux.kernels.tuning import adapter_tables
from loramux.lora.adapter import Adapter, Pair, SiteUpdate
from loramux.lora.backends.backend import Capacity, Rows
from loramux.lora.backends.looped import LoopedBackend
from loramux.lora.backends.tiled import TiledBackend
from loramux.lora.packed import pack, packed_size, read_layout, unpack
from tests.numerics import DEVICE, DTYPE, assert_near, normal

HEADS, KV_HEADS, HEAD_DIM, HIDDEN, WIDE = 2, 1, 64, 80, 144
SITES = [
    Site(n, ("qkv", "out", "gate_up", "down")[n], inputs, tuple(Slice("", width) for width in widths), has_bias=False)
    for n, (inputs, widths) in enumerate(
        [(HIDDEN, (128, 64, 64)), (128, (HIDDEN,)), (HIDDEN, (WIDE, WIDE)), (WIDE, (HIDDEN,))]
    )
]
TORCH = select_kernels(torch.device("cpu"))
CAPACITY = Capacity(tokens=128, runs=8, rank=200)
MIXES = {  # (rows, rank), with rank 0 for the base
    "alone": [(1, 16)],
    "distinct": [(1, 1), (1, 7), (1, 0), (1, 33), (1, 16)],
    "prompt beside decode": [(1, 8), (3, 64), (2, 0), (66, 16)],
    "large": [(17, 130), (1, 70)],
    "prompts": [(18, 30), (1, 8), (20, 3), (17, 0), (33, 50)],
}


def random_adapter(rank, rng, general):
    """A plain one has every pair. A general one lacks some, and has ranks that differ, gains, biases and norms."""

    def maybe(value):
        return value if general and rng.random() < 0.6 else None

    def pair(site, width):
        r = rng.choice([0, rank, rank, rank // 2 + 1]) if general else rank
        return (
            Pair(normal(r, site.inputs) * site.inputs**-0.5, normal(width, r) * r**-0.5, rng.uniform(0.5, 2))
            if r
            else None
        )

    return Adapter(
        {
            site.index: SiteUpdate(
                tuple(pair(site, width) for width in site.widths),
                gain=maybe(1 + normal(site.outputs).float() / 4),
                bias=maybe(normal(site.outputs).float()),
                norm=maybe(normal(site.inputs)) if site.inputs == HIDDEN else None,
            )
            for site in SITES
        }
    )


def place(adapters):
    """An arena that holds them between NaNs, so that a read past any tensor shows."""
    sizes = [-(-packed_size(adapter, SITES, DTYPE) // 256) * 256 + 256 for adapter in adapters]
    host = torch.full((sum(sizes) + 256,), 255, dtype=torch.uint8)
    offsets = list(accumulate([256, *sizes[:-1]]))
    for adapter, offset in zip(adapters, offsets, strict=True):
        pack(adapter, SITES, DTYPE, host[offset:])
    arena, layouts = host.to(DEVICE), [read_layout(host[offset:], SITES) for offset in offsets]
    return arena, [
        SimpleNamespace(offset=offset, layout=layout, adapter=unpack(layout, arena[offset:], SITES, DTYPE))
        for offset, layout in zip(offsets, layouts, strict=True)
    ]


def run_layer(joints, tokens, fp8):
    """Every joint once. The products are stood in for by the same random numbers each time."""
    torch.manual_seed(1)
    weight = Fp8(None, None) if fp8 else None
    qkv, out, gate_up, down = (
        Projection(site, weight, None, Norm(normal(HIDDEN), 1e-5) if site.inputs == HIDDEN else None, DTYPE)
        for site in SITES
    )
    hidden, order = normal(tokens, HIDDEN), torch.randperm(96, device=DEVICE)[:tokens].int()
    to = Placement(
        normal(96, HEAD_DIM).float(),
        order.flip(0),
        order,
        hidden.new_zeros(tokens, HEADS, HEAD_DIM),
        hidden.new_zeros(2, 6, 16, KV_HEADS, HEAD_DIM),
    )
    results = [joints.add_norm(None, normal(tokens, HIDDEN), hidden, qkv)]
    joints.rotate(qkv, normal(tokens, SITES[0].outputs), to)
    results.append(joints.feed(normal(tokens, HEADS * HEAD_DIM), out))
    results.append(joints.add_norm(out, normal(tokens, HIDDEN), hidden, gate_up))
    results.append(joints.activate(gate_up, normal(tokens, 2 * WIDE), down))
    joints.add(down, normal(tokens, HIDDEN), hidden)
    return [*results, hidden, to.queries, to.cache.view(-1, KV_HEADS * HEAD_DIM)]


def compare(prepare, mix, general, fp8):
    torch.manual_seed(0)
    rng = random.Random(mix)
    arena, residents = place([random_adapter(rank or 1, rng, general) for _, rank in MIXES[mix]])
    ends = list(accumulate(count for count, _ in MIXES[mix]))
    runs = [
        Rows(end - count, end, resident if rank else None)
        for (count, rank), end, resident in zip(MIXES[mix], ends, residents, strict=True)
    ]
    found = run_layer(prepare(arena, runs, ends[-1]), ends[-1], fp8)
    expected = run_layer(LoopedBackend(TORCH).prepare(runs, ends[-1], captured=False), ends[-1], fp8=False)
    assert (found[0].scales is not None) == fp8
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, roundings=2)


def few(tiling):
    """The interpreter takes a while for each thread block."""
    if DEVICE.type == "cuda":
        return tiling
    return replace(tiling, items=7, launches={name: replace(old, grid=4) for name, old in tiling.launches.items()})


@pytest.mark.parametrize(
    ("mix", "size", "general"),
    [
        ("alone", 0, False),
        ("distinct", 2, False),
        ("distinct", 2, True),
        ("large", 2, True),
        ("prompt beside decode", -2, True),
        ("large", -2, True),
        ("prompts", -2, False),
        ("prompts", -2, True),
        ("prompts", -3, True),
    ],
)
def test_overlapped(mix, size, general):
    def prepare(arena, runs, tokens):
        return TiledBackend(arena, CAPACITY).overlapped(runs, tokens, few(adapter_tables()[size]))

    compare(prepare, mix, general, fp8=not general)


@pytest.mark.parametrize(("mix", "general"), [("prompt beside decode", False), ("large", True)])
def test_fused(mix, general):
    def prepare(arena, runs, tokens):
        return TiledBackend(arena, CAPACITY).fused(runs, few(adapter_tables()[-1]))

    compare(prepare, mix, general, fp8=not general)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("mix", MIXES)
def test_flashinfer(mix, general):
    from loramux.lora.backends.grouped import GroupedBackend

    decoder = SimpleNamespace(kernels=TORCH, embedding=normal(1), sites=SITES)
    compare(lambda arena, *step: GroupedBackend(decoder, arena).prepare(*step, captured=False), mix, general, fp8=False)
