"""A server with --draft, on a model whose text never repeats, so that only the head can guess it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models.draft_heads import add_counting_mtp, make_counting, make_counting_eagle3
from tests.support.models.hybrids import FULL, LINEAR, make_hybrid
from tests.support.models.tiny import load_oracle, make_adapter, oracle_logprobs
from tests.support.server.serving import serve

pytestmark = pytest.mark.soak
NEW = 24


@pytest.mark.parametrize(("kind", "least"), [("mtp", 15), ("eagle3", 9), ("none", 0)])
def test_a_head_saves_steps_under_a_mix_of_adapters(tmp_path, kind, least):
    model = add_counting_mtp(make_counting(tmp_path / "model", make_hybrid, layer_types=[LINEAR, LINEAR, FULL]))
    flags = {
        "mtp": ["--draft", "mtp"],
        "eagle3": ["--draft", make_counting_eagle3(model, tmp_path / "head")],
        "none": ["--speculate", "auto", "--max-running", 6],
    }[kind]
    adapters = {name: make_adapter(model, tmp_path / name, seed) for seed, name in enumerate("ab")}
    asked = [{"adapter_id": name, "input_ids": [7, 5, 10 + 60 * n]} for n, name in enumerate([None, *adapters])]
    with serve(model, *flags) as server, ThreadPoolExecutor() as threads:
        for name, folder in adapters.items():
            server.add(name, folder)
        options = {"max_new_tokens": NEW, "temperature": 0}
        replies = list(threads.map(lambda own: server.generate(**own, **options), asked))
        assert "speculation" in server.http.get("/status").json()
    for own, reply in zip(asked, replies, strict=True):
        oracle = load_oracle(model, adapters.get(own["adapter_id"]))
        expected = oracle_logprobs(oracle, own["input_ids"] + reply["output_ids"])[2:-1]
        assert reply["output_ids"] == expected.argmax(1).tolist()
        accepted = reply["usage"]["accepted_tokens"]
        assert accepted >= least if least else not accepted
