"""Random adapters, and whole layers run with a LoRA backend, to compare one backend with another."""

import pytest
import torch
from msgspec.structs import replace

from loramux.base_model.layers.kv_cache import PagedState
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.lora import tiling_for
from loramux.lora.adapter import Adapter, LinearUpdate, Pair
from tests.support.kernels.numerics import DEVICE, normal

TOKENS = 5


def random_adapter(specs, rank, rng, general):
    """A plain one has every pair. A general one lacks some, and has ranks that differ, gains, biases and norms."""

    def maybe(value):
        return value if general and rng.random() < 0.6 else None

    def pair(spec, width):
        r = rng.choice([0, rank, rank, rank // 2 + 1]) if general else rank
        if r:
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


def few(tiling, grid=4):
    """The interpreter takes a while for each thread block."""
    if DEVICE.type == "cuda":
        return tiling
    return replace(tiling, launches={name: replace(old, grid=grid) for name, old in tiling.launches.items()})


@pytest.fixture
def few_thread_blocks(monkeypatch):
    if DEVICE.type == "cpu":
        from loramux.kernels.moe import fused, lora

        tiling = few(tiling_for(Platform(), 1), 2)
        monkeypatch.setattr("loramux.lora.backends.triton_backend.tiling_for", lambda *_: tiling)
        monkeypatch.setattr(fused, "expert_lora", lambda *args: lora.expert_lora(*args[:-1], replace(args[-1], grid=8)))


def echo(backend_spec, inputs, state, out, *rest):
    """Stands for any reader: attention gets its queries back, and DeltaNet its first and last projections."""
    inputs, width = inputs.flatten(1), out[0].numel()
    out.copy_((inputs[:, :width] + inputs[:, -width:]).view_as(out) / 2)


def forward(decoder, ops, everyone=None):
    """The hidden states of TOKENS random rows, and then each layer's cache."""
    torch.manual_seed(0)
    places = torch.arange(TOKENS, dtype=torch.int32, device=DEVICE)
    states = {n: normal(*state.shape(1, 16)) for n, state in decoder.states.items() if isinstance(state, PagedState)}
    batch = decoder.new_batch(places + 3, places, states, 16)
    batch.ids.copy_(places)
    batch.embedded.copy_(normal(*batch.embedded.shape))
    batch = batch._replace(recurrent=dict.fromkeys(decoder.states, (None, None)))
    if everyone:
        decoder.forward_data_parallel(batch, ops, everyone, echo)
    else:
        decoder.forward(batch, ops, echo)
    return batch.hidden, *(state.flatten(0, 2) for state in states.values())
