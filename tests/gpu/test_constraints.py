"""On a GPU, with graphs: grammars and embeddings in one batch, within twice the error of PEFT in bfloat16."""

import json
from types import SimpleNamespace

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.engine import core
from tests.support.adapters.kinds import KINDS, Kind
from tests.support.engine.constraints import allowed, grammar, oracle_embedding, text_of
from tests.support.engine.harness import Harness
from tests.support.models.tiny import EOS, make_model, oracle_logprobs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
WIDTH = 128_256  # the kernels cut a wide vocabulary into blocks, and masks leave nearly all of it at -inf
SHAPE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
ADAPTERS = {"plain": KINDS["plain"], "norms": KINDS["saved_norms"]}
NAMES = [None, *ADAPTERS]
PATTERNS = [r"[a-f]{20,40}", r"(yes|no|maybe)(, [0-9]{1,3}){6}\.", r'"[ -~]{30}"', None]
FILTERED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    root = tmp_path_factory.mktemp("constraints")
    with torch.device(DEVICE):
        model = make_model(root / "model", dtype=torch.bfloat16, vocab_size=WIDTH, **SHAPE)
    folders = {name: kind.write(model, root / name, seed) for seed, (name, kind) in enumerate(ADAPTERS.items())}
    sizes = {"adapter_memory": 64 << 20, "kv_memory": 64 << 20, "max_running": 16, "max_step_tokens": 128}
    harness = Harness(EngineSettings(model_folder=str(model), device=DEVICE, dtype="bfloat16", **sizes), folders)
    harness.engine.executor.warm()
    oracles = {
        (name, dtype): Kind().oracle(model, folders[name], dtype, DEVICE) if name else Kind().base(model, dtype, DEVICE)
        for name in NAMES
        for dtype in (torch.float32, torch.bfloat16)
    }

    def assert_close(what, results, found, expect):
        exact, rounded = (
            torch.cat(
                [expect(oracles[each.request.adapter and each.request.adapter.key, dtype], each) for each in results]
            )
            for dtype in (torch.float32, torch.bfloat16)
        )
        ours, theirs = ((values - exact).square().mean().sqrt().item() for values in (torch.cat(found), rounded))
        print(f"{what}: {ours:.4f} against {theirs:.4f}")
        assert ours <= 2 * theirs

    yield SimpleNamespace(model=model, harness=harness, assert_close=assert_close)
    if worker := harness.engine.structured_output.worker:
        worker.close()


def expected_logprobs(oracle, result):
    table, request = oracle_logprobs(oracle, result.ids), result.request
    if request.grammar and request.sampling.processed_logprobs:
        rows = table[len(request.input_ids) - 1 : -1]
        rows[:] = rows.masked_fill(~allowed(request.grammar.text, result.tokens, WIDTH), -torch.inf).log_softmax(1)
    return result.expected(table)


@pytest.mark.parametrize("grace", [core.MASK_GRACE, 0], ids=["masks in time", "masks late"])
def test_grammars_beside_free_rows(world, monkeypatch, grace):
    monkeypatch.setattr(core, "MASK_GRACE", grace)
    harness, kinds = world.harness, [{}, FILTERED, {"temperature": 1.0, "processed_logprobs": True}]

    def request(n, own, **settings):
        ids, name = Kind().prompt(world.model, 14 + 5 * n, n), NAMES[n // 4 % 3]
        return harness.request(ids, name, grammar=own, seed=n, max_new_tokens=48, stop_token_ids=[EOS], **settings)

    schema = {"type": "array", "items": {"enum": ["a", 7, None]}, "minItems": 3, "maxItems": 3}
    compact = grammar(world.model, json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}}), "json_schema")
    grammars = [pattern and grammar(world.model, pattern) for pattern in PATTERNS] * 3
    requests = [request(n, own, logprobs=True, **kinds[n % 3]) for n, own in enumerate(grammars)]
    *results, listed = harness.run([*requests, request(12, compact)])
    assert [item in ("a", 7, None) for item in json.loads(text_of(listed.tokens))] == [True] * 3
    for result in results:
        if own := result.request.grammar:
            assert result.finish == "stop"
            assert allowed(own.text, result.tokens, WIDTH)[range(len(result.tokens)), result.tokens].all()
    world.assert_close("logprobs", results, [result.logprobs for result in results], expected_logprobs)


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_embeddings_beside_decoding(world, pooling):
    harness = world.harness
    decoding = harness.submit(harness.request([5, 6], "plain", max_new_tokens=20))
    prompts = [Kind().prompt(world.model, length, length) for length in (14, 40, 300)]  # the last takes three steps
    results = harness.run([harness.request(ids, name, pooling=pooling) for ids in prompts for name in NAMES])
    assert len(decoding.tokens) == 20
    found = [result.embedding for result in results]
    world.assert_close(
        pooling, results, found, lambda oracle, result: oracle_embedding(oracle, result.ids, result.request.pooling)
    )
