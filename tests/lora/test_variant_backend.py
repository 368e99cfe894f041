"""The Triton backend against the torch one, through whole layers of the families that differ from Llama."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.decoder import Decoder
from loramux.base_model.state import Paged
from loramux.base_model.variants import VariantKernels
from loramux.kernels import gates, variant_rows
from loramux.kernels.tuning import tiling_for
from loramux.lora.backends import settling
from loramux.lora.backends.backend import Capacity, Rows
from loramux.lora.backends.select import select_backend
from loramux.lora.extents import aligned
from loramux.lora.packed import pack, packed_size, read_layout, unpack
from tests import gemma, hybrids
from tests.adapters import read_adapter
from tests.families import KINDS, make_family
from tests.numerics import DEVICE, DTYPE, assert_near, normal

RUNS = [("dora", 1), (None, 1), ("norms", 2), ("some norms", 1)]
TOKENS = sum(rows for _, rows in RUNS)


def place(adapters, sites):
    offsets = list(accumulate([0] + [aligned(packed_size(adapter, sites, DTYPE)) for adapter in adapters.values()]))
    host = torch.zeros(offsets[-1], dtype=torch.uint8)
    for adapter, offset in zip(adapters.values(), offsets, strict=False):
        pack(adapter, sites, DTYPE, host[offset:])
    arena, residents = host.to(DEVICE), {}
    for name, offset in zip(adapters, offsets, strict=False):
        layout = read_layout(host[offset:], sites)
        adapter = unpack(layout, arena[offset:], sites, DTYPE)
        residents[name] = SimpleNamespace(offset=offset, layout=layout, adapter=adapter)
    return arena, residents


def echo(reading, inputs, state, out, *rest):
    """Stands for any reader: attention gets its queries back, and DeltaNet its first and last projections."""
    inputs, width = inputs.flatten(1), out[0].numel()
    out.copy_((inputs[:, :width] + inputs[:, -width:]).view_as(out) / 2)


def forward(decoder, backend, runs):
    torch.manual_seed(0)
    places = torch.arange(TOKENS, dtype=torch.int32, device=DEVICE)
    states = {n: normal(*state.shape(1, 16)) for n, state in decoder.states.items() if isinstance(state, Paged)}
    batch = decoder.new_batch(places + 3, places, states, 16)
    batch.ids.copy_(places)
    batch.embedded.copy_(normal(*batch.embedded.shape))
    batch = batch._replace(recurrent=dict.fromkeys(decoder.states, (None, None)))
    decoder.forward(batch, backend.prepare(runs, TOKENS, False), echo)
    return batch.hidden, *(state.flatten(0, 2) for state in states.values())


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gemma4_text", "qwen3_5_moe"])
def test_a_layer(tmp_path, monkeypatch, family):
    if DEVICE.type == "cpu":  # the interpreter takes a while for each thread block
        tiling = tiling_for(TOKENS)
        few = replace(tiling, launches={name: replace(old, grid=2) for name, old in tiling.launches.items()})
        monkeypatch.setattr(settling, "tiling_for", lambda *_: few)
    if family == "gemma4_text":
        layer = {"num_hidden_layers": 1, "layer_types": [gemma.FULL], "global_head_dim": 64}
        config = gemma.text_config("26B-A4B", **layer, hidden_size_per_layer_input=16)
        model, kinds = gemma.write_gemma(tmp_path / "model", config), gemma.KINDS
    elif family == "qwen3_5_moe":
        layers = {"num_hidden_layers": 2, "layer_types": [hybrids.LINEAR, hybrids.FULL], "num_experts": 2}
        model, kinds = hybrids.make_hybrid(tmp_path / "model", True, **layers), hybrids.KINDS | hybrids.SPARSE_KINDS
    else:
        model = make_family(tmp_path / "model", family, head_dim=48, num_hidden_layers=1, attention_bias=True)
        kinds = KINDS
    checkpoint = Checkpoint(model)
    adapters = {name: read_adapter(kinds[name].write(model, tmp_path / name), checkpoint) for name, _ in RUNS if name}
    arena, residents = place(adapters, checkpoint.sites)
    ends = accumulate(rows for _, rows in RUNS)
    runs = [Rows(end - rows, end, residents.get(name)) for (name, rows), end in zip(RUNS, ends, strict=True)]
    decoder, capacity = Decoder(checkpoint, DTYPE, DEVICE), Capacity(16, 8, 16)
    expected = forward(decoder, select_backend("torch", decoder, arena, capacity), runs)
    kernels = VariantKernels(variant_rows.settle, variant_rows.gelu, variant_rows.turn, gates.gate)
    decoder.variant = decoder.variant._replace(kernels=kernels)
    found = forward(decoder, select_backend("triton", decoder, arena, capacity), runs)
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, roundings=4)
