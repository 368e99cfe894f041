"""On a GPU, prefixes that come back from host memory beside other sequences' steps change no bit of a reply."""

import pytest
import torch

from loramux.app.engine.runner import kv_copier
from tests.support.engine.host_tier import conversations
from tests.support.engine.wide_llama import KV_BYTES_A_TOKEN, RANKS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_with_deterministic_the_replies_are_the_same_with_and_without_the_host_tier(base, tmp_path, monkeypatch):
    monkeypatch.setattr(kv_copier, "PIECE", 64 * KV_BYTES_A_TOKEN)
    folders, found = {"a": RANKS["rank 16"].write(base.folder, tmp_path / "a")}, []
    sizes = {"max_running": 8, "kv_memory": 2048 * KV_BYTES_A_TOKEN}
    for host_tokens in 16384, 0:
        harness = base.serve(folders, deterministic=True, host_kv_memory=host_tokens * KV_BYTES_A_TOKEN, **sizes)
        turns = conversations(harness, 16, 400, turns=3, max_new_tokens=20, temperature=1.0, seed=3)
        found.append([(result.tokens, result.logprobs.tolist()) for results in turns for result in results])
        assert all(result.cached_tokens >= 384 for result in turns[-1]) == bool(host_tokens)
    assert found[0] == found[1]
