"""Adapters' own heads and tokens' logits in the engine, against transformers with PEFT."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from loramux.app.common.messages import EngineSettings, Pooling
from loramux.app.engine.runner import pooler
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.kernels.lora.table import ALIGNMENT
from loramux.lora.score_head import head_rows
from tests.support.adapters.heads import logits_of, make_classifier
from tests.support.adapters.kinds import KINDS, misscaled
from tests.support.adapters.reading import read_adapter
from tests.support.engine.harness import Harness
from tests.support.models.tiny import VOCAB, oracle_logprobs

PAGE_BYTES = 8192
CLASSIFIERS = {
    "three": {},
    "one": {"labels": 1, "use_dora": True, "modules_to_save": ["norm"]},
    "grown": {"labels": 70, "added_tokens": 2, "modules_to_save": ["embed_tokens", "lm_head"]},
    "tokens": {"task": "TOKEN_CLS", "labels": 2},
}


@pytest.fixture(scope="module")
def heads(model_folder, tmp_path_factory):
    root, checkpoint = tmp_path_factory.mktemp("heads"), Checkpoint(model_folder)
    oracles = {
        name: make_classifier(model_folder, root / name, seed=seed, **options)
        for seed, (name, options) in enumerate(CLASSIFIERS.items())
    }
    oracles["writer"] = KINDS["head"].oracle(model_folder, KINDS["head"].write(model_folder, root / "writer"))
    misscaled(root / "three", root / "off")
    adapters = {name: read_adapter(root / name, checkpoint) for name in (*oracles, "off")}

    def start(overlap=True, **settings):
        settings = {"adapter_memory": 8 << 20, "kv_memory": 200 * PAGE_BYTES} | settings
        return Harness(EngineSettings(model_folder=str(model_folder), **settings), adapters, overlap)

    def check(results):
        for result in results:
            oracle, asked = oracles[result.request.adapter.key], result.request.pooling
            if asked is None:
                found, expected = result.logprobs, result.expected(oracle_logprobs(oracle, result.ids))
            else:
                found, expected = result.embedding, logits_of(oracle, result.ids[: asked.end])
                expected = expected[-1, list(asked.logits_of)] if asked.logits_of else expected.flatten()
            torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)

    return SimpleNamespace(start=start, check=check, oracles=oracles)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(2, VOCAB), k=length)


def scoring(harness, name, ids, unread=0):
    """`unread` tokens follow the pooled one, as pad tokens do."""
    end = len(ids) - unread
    asked = Pooling(0 if name == "tokens" else end - 1, end, score_head=True)
    return harness.request(ids, name, pooling=Pooling(end - 1, end, logits_of=(7, 9)) if name == "writer" else asked)


def mixed(harness):
    requests = [harness.request(prompt(20), "writer", logprobs=True, prompt_logprobs=True)]
    for n, name in enumerate([*CLASSIFIERS, "writer"] * 3):
        ids = prompt(1 + 7 * n, n) + [VOCAB + 1] * (name == "grown")
        requests.append(scoring(harness, name, ids, unread=30 * (n >= 10)))
    return requests


@pytest.mark.parametrize(
    ("overlap", "step_tokens", "most_labels"), [(False, 2048, 4096), (True, 23, 4096), (True, 2048, 72)]
)
def test_every_head_beside_generation(heads, monkeypatch, overlap, step_tokens, most_labels):
    monkeypatch.setattr(pooler, "MAX_LABELS", most_labels)
    harness = heads.start(overlap, max_step_tokens=step_tokens)
    heads.check(harness.run(mixed(harness)))
    assert harness.load.used_pages == 0


def test_a_wrong_scale_shows(heads):
    harness = heads.start()
    [off] = harness.run([scoring(harness, "off", prompt(30))])
    assert (off.embedding - logits_of(heads.oracles["three"], prompt(30))).abs().max() > 5e-3


def test_heads_are_found_while_adapters_come_and_go(heads):
    harness = heads.start(adapter_memory=400_000, max_step_tokens=40)
    heads.check(harness.run(mixed(harness)))
    assert harness.evicted


def test_documents_share_their_querys_pages_but_each_tokens_scores_need_all(heads):
    harness, query = heads.start(), prompt(80)
    results = harness.run(
        [scoring(harness, name, query + prompt(9, n)) for name in ("one", "tokens") for n in (1, 2, 3)]
    )
    assert [result.cached_tokens for result in results] == [0, 80, 80, 0, 0, 0]
    [early] = harness.run([scoring(harness, "one", query, unread=40)])
    assert early.cached_tokens == 32
    heads.check([*results, early])


def test_a_preempted_prompt_scores_each_token_once(heads):
    harness = heads.start(kv_memory=11 * PAGE_BYTES, max_step_tokens=3)
    growing = harness.request([5] * 15, "writer", max_new_tokens=60, logprobs=True)
    results = harness.run([growing, scoring(harness, "tokens", prompt(128))])
    assert harness.load.preemptions > 0
    heads.check(results)


def test_deterministic_scores_do_not_depend_on_the_batch(heads):
    def run(names, **settings):
        harness = heads.start(deterministic=True, **settings)
        return harness.run([scoring(harness, name, prompt(9)) for name in names])

    together = run(["three", "tokens", "writer"])
    heads.check(together)
    for ours, theirs in zip(together, run(["writer", "tokens", "three"], max_step_tokens=4)[::-1], strict=True):
        assert ours.embedding.equal(theirs.embedding)


def test_scores_that_are_not_numbers_fail_their_request_alone(heads):
    harness = heads.start()
    broken = harness.adapters["three"]
    harness.host[broken.offset + 1024 : broken.offset + 4096] = 0xFF
    bad, good = harness.run([scoring(harness, name, [5, 6, 7]) for name in ("three", "one")])
    assert (bad.failure.code, bad.embedding) == ("no_valid_score", None)
    heads.check([good])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(str(operation))
        return operation(*args, **(kwargs or {}))


def test_any_heads_take_the_same_few_operations_and_never_the_lm_head(heads):
    harness, seen = heads.start(), []
    pool = harness.engine.executor._pooler.pool

    def counted(*arguments):
        with Operations() as operations:
            pooled = pool(*arguments)
        seen.append(operations.names)
        return pooled

    harness.engine.executor._pooler.pool, harness.engine.runner.logits = counted, None
    for names in ["three"], ["three", "off", "tokens", "three"]:
        harness.run([scoring(harness, name, prompt(8, n)) for n, name in enumerate(names)])
    assert len(seen) >= 2 and all(names == seen[0] for names in seen)


@pytest.mark.parametrize("seed", range(8))
def test_each_row_gets_its_own_heads_scores(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    hidden = rng.choice([16, 63, 64, 80])
    layers = [torch.randn(rng.randint(1, 9), hidden + 1, generator=generator) for _ in range(rng.randint(1, 6))]
    arena, offsets = torch.zeros(0, dtype=torch.uint8), []
    for layer in layers:
        arena = torch.cat([arena, torch.full((ALIGNMENT * rng.randrange(3),), 0xFF, dtype=torch.uint8)])
        offsets.append(len(arena))
        arena = torch.cat([arena, head_rows(layer[:, :-1], layer[:, -1]).view(torch.uint8).flatten()])
    prompts = [
        (rng.randrange(len(layers)), torch.randn(rng.randint(1, 5), hidden, generator=generator)) for _ in range(9)
    ]
    places = np.array([(offsets[n], len(layers[n]), len(rows)) for n, rows in prompts]).T
    found = pooler.score_rows(torch.cat([arena, arena[:7]]), torch.cat([rows for _, rows in prompts]), *places)
    expected = [(rows @ layers[n][:, :-1].T + layers[n][:, -1]).flatten() for n, rows in prompts]
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)
