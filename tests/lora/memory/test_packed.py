import random

import pytest
import torch

from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.kernels.lora import table as t
from loramux.lora import embedding_head
from loramux.lora.adapter import Adapter, LinearUpdate, Pair
from loramux.lora.memory import packed
from loramux.lora.memory.packed import ALIGNMENT, pack, packed_size, read_layout, unpack


def random_adapter(specs, rng):
    def maybe(*shape):
        return torch.randn(shape) if rng.random() < 0.5 else None

    def pair(spec, width):
        rank = rng.choice([0, 1, 7, 8, 33])
        return (
            Pair(torch.randn(rank, spec.inputs), torch.randn(width, rank), rng.choice([0, -0.5, 3])) if rank else None
        )

    updates = {
        spec.index: LinearUpdate(
            tuple(pair(spec, width) for width in spec.widths),
            gain=maybe(spec.outputs),
            bias=torch.randn(spec.outputs),
            norm=maybe(spec.inputs),
        )
        for spec in rng.sample(specs, rng.randrange(len(specs)))
    }
    own = {
        embedding_head.VOCABULARY: torch.empty(261, 0),
        embedding_head.HEAD_IDS: torch.arange(3),
        embedding_head.HEAD_ROWS: torch.randn(3, 64),
    }
    return Adapter(updates, rng.choice([{}, own]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_what_is_packed_over_old_bytes_comes_back_with_no_trace_of_them(model_folder, dtype, monkeypatch):
    monkeypatch.setattr(packed, "TRANSPOSED_BYTES", 700)
    specs, rng = Checkpoint(model_folder).linear_specs, random.Random(0)
    for _ in range(15):
        adapter = random_adapter(specs, rng)
        size = packed_size(adapter, specs, dtype)
        arena = torch.full((size + 512,), 0xFF, dtype=torch.uint8)  # NaN in every dtype
        data = arena[256 : 256 + size]
        pack(adapter, specs, dtype, data)
        assert (arena[:256] == 0xFF).all() and (arena[-256:] == 0xFF).all()
        layout = read_layout(data, specs)
        assert not (layout.table[:, : t.SLICES] * t.UNIT % ALIGNMENT).any()
        back = unpack(layout, data, specs, dtype)
        assert back.updates.keys() == adapter.updates.keys() and layout.changes_embedding_or_head == bool(
            adapter.extras
        )
        assert layout.width == max((sum(len(p.a) for p in u.pairs if p) for u in back.updates.values()), default=0)
        for name, tensor in adapter.extras.items():
            assert back.extras[name].equal(tensor.to(dtype) if tensor.is_floating_point() else tensor)
        for index, update in adapter.updates.items():
            got = back.updates[index]
            for mine, theirs in zip(got.pairs, update.pairs, strict=True):
                assert (mine and mine.scale) == (theirs and theirs.scale)
                if theirs:
                    padding = -len(theirs.a) % t.RANK_STEP
                    assert mine.a.equal(torch.nn.functional.pad(theirs.a, (0, 0, 0, padding)).to(dtype))
                    assert mine.b.equal(torch.nn.functional.pad(theirs.b, (0, padding)).to(dtype))
            norm = None if update.norm is None else update.norm.to(dtype)
            torch.testing.assert_close((got.gain, got.bias, got.norm), (update.gain, update.bias, norm), rtol=0, atol=0)
