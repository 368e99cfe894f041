"""Whole layers run with a LoRA backend, to compare one backend with another."""

import pytest
import torch
from msgspec.structs import replace

from loramux.app.doctor.checks.numerics import DEVICE, normal
from loramux.base_model.layers.kv_cache import PagedState
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.lora import tiling_for

TOKENS = 5


@pytest.fixture
def few_thread_blocks(monkeypatch):
    """The interpreter takes a while for each."""
    if DEVICE.type == "cpu":
        from loramux.kernels.moe import fused, lora

        usual = tiling_for(Platform(), 1)
        tiling = replace(usual, launches={name: replace(old, grid=2) for name, old in usual.launches.items()})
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
