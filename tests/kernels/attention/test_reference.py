"""The torch attention gives the same result however it cuts a step, and its memory does not grow with the step."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from loramux.kernels.attention import reference
from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView
from tests.support.models.tiny import make_model
from tests.support.server.serving import serve


@pytest.mark.parametrize("seed", range(20))
def test_any_pieces_give_the_plain_softmax(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(reference, "COPIED_VALUES", rng.choice([1, 2000, 1 << 20]))
    monkeypatch.setattr(reference, "MASK_ENTRIES", rng.choice([1, 300, 1 << 20]))
    torch.manual_seed(seed)
    window, decoding = rng.choice([None, 5, 40]), rng.randint(0, 6)
    new = np.array([1] * decoding + [rng.randint(2, 30) for _ in range(rng.randint(1, 3))], np.int32)
    lengths = new + np.array([rng.randint(0, 60) for _ in new], np.int32)
    starts = np.cumsum([0, *-(-lengths // 16)], dtype=np.int32)
    pages, queries = torch.randperm(int(starts[-1])).int(), torch.randn(new.sum(), 4, 8)
    cache, found = torch.randn(2, len(pages), 16, 2, 8), torch.full_like(queries, torch.nan)
    cap, sinks = rng.choice([None, 1.5]), rng.choice([None, torch.randn(4)])
    attention = reference.TorchAttention(AttentionShape(4, 2, 8, window, 0.3, torch.float32, torch.float32, cap), 16)
    attention.plan(AttentionMetadata(decoding, new, lengths, starts, pages), fixed=False)
    attention.run(queries, cache, found, CacheView(sinks=sinks))
    ends = [(n, end) for n, length in enumerate(lengths) for end in range(length - new[n] + 1, length + 1)]
    for query, ours, (n, end) in zip(queries, found, ends, strict=True):
        own = cache[:, pages[starts[n] : starts[n + 1]]].flatten(1, 2)[:, :end][:, -(window or end) :]
        keys, values = own.repeat_interleave(2, 2)
        scores = 0.3 * torch.einsum("hw,khw->hk", query, keys)
        scores = cap * (scores / cap).tanh() if cap else scores
        weights = scores.softmax(1) if sinks is None else torch.cat([scores, sinks[:, None]], 1).softmax(1)[:, :-1]
        torch.testing.assert_close(ours, torch.einsum("hk,khw->hw", weights, values))


@pytest.mark.soak
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak memory from /proc")
def test_choices_that_share_a_long_prompt_stay_within_the_working_memory(tmp_path):
    """A copy of the prompt's keys and values for each choice would take 1.5 GiB."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    model = make_model(tmp_path / "model", num_hidden_layers=1, max_position_embeddings=2048, **heads)

    def peak():
        status = Path(f"/proc/{server.engine_pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    with serve(model, "--kv-memory", "64MiB", "--max-running", 128, "--served-model-name", "base") as server:
        body = {"model": "base", "prompt": [*range(2, 252)] * 6, "max_tokens": 3, "ignore_eos": True, "temperature": 0}
        [alone] = server.http.post("/v1/completions", json=body).json()["choices"]
        before = peak()
        choices = server.http.post("/v1/completions", json=body | {"n": 128}).json()["choices"]
        assert [choice["text"] for choice in choices] == [alone["text"]] * 128
        assert peak() - before < reference.working_bytes(1503, 8 * 128)
