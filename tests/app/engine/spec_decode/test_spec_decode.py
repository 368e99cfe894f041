"""Speculation against the same engine without it, and against PEFT."""

import random
import re
from array import array
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from loramux.app.common.messages import Cancel, ForgetMemory, OpenMemory
from loramux.app.engine import core
from loramux.app.engine.scheduler.step_costs import StepCosts, Work
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.spec_decode.depths import RowPrices, choose_depths
from loramux.app.engine.spec_decode.memories import Memories
from loramux.app.engine.spec_decode.ngram_source import NgramSource
from loramux.app.engine.structured_output import client
from loramux.base_model.config import ModelRejected
from loramux.kernels.attention.reference import TorchAttention
from tests.support.engine.constraints import grammar, text_of
from tests.support.engine.speculation import FEW, LETTERS, assert_distributed_as, guess_at_any_cost, spell
from tests.support.models.families import GEMMA, KINDS, longrope, make_family
from tests.support.models.tiny import EOS, load_oracle, make_adapter, oracle_logprobs

PAGE_BYTES = 8192
A, B, C = LETTERS
KINDS_OF_REQUEST = [
    {},
    {"logit_bias": {}, "top_logprobs": 3},
    {"temperature": 0.5, "top_p": 0.9, "prompt_logprobs": True},
    {"frequency_penalty": 0.3, "presence_penalty": 0.4, "repetition_penalty": 1.2},
    {"temperature": 0.7, "frequency_penalty": 0.2, "processed_logprobs": True},
    {"logit_bias": FEW | {EOS: 60.0}, "stop_token_ids": [EOS], "min_new_tokens": 21},
    {"logit_bias": FEW | {EOS: 28.0}, "stop_token_ids": [EOS], "temperature": 0.8},
]
PATTERNS = [r"(abc){9}[ab]{9}", r"(ab{2,5}c)+", r"[ab]{5}(aab)+"]


@pytest.fixture
def start(start_guided):
    sizes = {"kv_memory": 400 * PAGE_BYTES, "max_running": 32}
    return lambda overlap=False, *models, **own: start_guided(overlap, *models, **sizes | own)


def mixed(harness, count=14, grammar_of=lambda n: None):
    def request(n):
        own = {"logit_bias": FEW, "logprobs": True, "seed": n, "max_new_tokens": 25 + n} | KINDS_OF_REQUEST[n % 7]
        plain = harness.request(spell(4 + n, n), "a" if n % 2 else None, grammar=grammar_of(n), **own)
        return replace(plain, memory=0 if n % 3 else None, prediction=spell(20, n) if n % 5 == 1 else [])

    harness.engine.handle(OpenMemory(0))
    return [request(n) for n in range(count)]


def assert_same(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert (result.tokens, result.finish) == (other.tokens, other.finish)
        torch.testing.assert_close(result.logprobs, other.logprobs, atol=1e-3, rtol=0)
        assert [dict(each.top).keys() for each in result.scores] == [dict(each.top).keys() for each in other.scores]


def assert_right_and_wrong(harness, results):
    accepted = sum(result.accepted_tokens for result in results)
    assert 40 < accepted < harness.load.draft_tokens - 40


@pytest.mark.parametrize(
    ("family", "overrides"), [("llama", {}), ("phi3", longrope(8)), ("gemma3_text", GEMMA | {"head_dim": 16})]
)
def test_drafts_change_no_result(start, tmp_path, monkeypatch, family, overrides):
    guess_at_any_cost(monkeypatch)
    model = make_family(tmp_path / "model", family, **overrides)
    served = {"model": model, "adapter": KINDS["dora"].write(model, tmp_path / "a")}
    plain = start(**served)
    expected = plain.run(mixed(plain))
    assert {"stop", "length"} == {result.finish for result in expected} and plain.load.draft_tokens == 0

    def go_on(harness):
        """From the pages that the replies left in the prefix cache."""
        asked = [(each.ids, each.request.adapter and "a") for each in expected[::-1]]
        return harness.run([harness.request(*each, max_new_tokens=1, logprobs=True) for each in asked])

    for overlap in False, True:
        roomy = start(overlap, **served, speculate=16, max_running=64)
        results = roomy.run(mixed(roomy))
        assert_same(results, expected)
        assert_right_and_wrong(roomy, results)
        further = go_on(roomy)
        assert_same(further, go_on(plain))
        assert any(
            each.cached_tokens > len(old.request.input_ids) for each, old in zip(further, results[::-1], strict=True)
        )

    tight = start(True, **served, speculate=3, kv_memory=11 * PAGE_BYTES, max_step_tokens=20)
    results = tight.run(mixed(tight))
    assert_same(results, expected)
    assert_right_and_wrong(tight, results)
    assert tight.load.preemptions > 0


@pytest.mark.parametrize("verifies", [True, False])
def test_a_step_with_drafts_overlaps_the_next_if_attention_can_be_corrected(start, monkeypatch, verifies):
    """Otherwise attention gets a sequence for each row, as FlashInfer's does."""
    guess_at_any_cost(monkeypatch)
    monkeypatch.setattr(TorchAttention, "verifies", verifies)
    plain, harness, spans = start(), start(True, speculate=4, max_running=64), []
    fill = harness.engine.runner._buffers.fill
    monkeypatch.setattr(harness.engine.runner._buffers, "fill", lambda *args: spans.extend(args[0]) or fill(*args))
    results = harness.run(mixed(harness, 7))
    assert_same(results, plain.run(mixed(plain, 7)))
    assert sum(result.accepted_tokens for result in results) > 20
    decoding = [span for span in spans if span.tokens is None]
    assert any(span.slack and span.length > 1 for span in decoding) == verifies
    assert verifies or {(span.slack, span.length) for span in decoding} == {(0, 1)}


def test_a_right_draft_token_whose_logits_are_not_numbers_ends_its_sequence_alone(start, monkeypatch):
    guess_at_any_cost(monkeypatch)
    harness = start(True, speculate=3)
    logits = harness.engine.runner.logits

    def broken(hidden):
        found = logits(hidden)
        if len(found) == 8:  # the first sequence's second draft row
            found[3] = torch.nan
        return found

    monkeypatch.setattr(harness.engine.runner, "logits", broken)
    requests = [harness.request([A] * 8, logit_bias={A: 30.0}, logprobs=True, max_new_tokens=30) for _ in range(2)]
    failed, whole = harness.run(requests)
    assert (failed.failure.code, whole.tokens) == ("no_valid_token", [A] * 30)
    assert set(failed.tokens) == {A} and len(failed.scores) == len(failed.tokens)


def test_depths_follow_the_measured_cost_of_a_row():
    def depths(rates, row_seconds, stall=0.0):
        prices = RowPrices(costs := StepCosts(), reads_once=True)
        prices.stall = stall
        for rows in 1, 8, 32, 128, 256:
            costs.record(Work(rows), 0.003 + rows * row_seconds)
        return choose_depths(np.power.outer(rates, np.arange(1, 9)), prices.of(len(rates), 0, 8 * len(rates)))

    assert depths([0.7], 1e-5) == [8] and depths([0.7], 1e-3) == [2] and depths([0.02], 1e-6) == [0]
    assert depths([0.7] * 64, 1e-5)[0] > depths([0.7] * 64, 4e-5)[0] > depths([0.7] * 64, 4e-4)[0] == 0
    assert depths([0.95, 0.5, 0.0], 1e-4) == [8, 2, 0]
    assert depths([0.3], 1e-5) > depths([0.3], 1e-5, stall=0.002) == [0]


def test_a_memory_learns_a_little_at_a_time_what_it_would_at_once():
    def learned(most):
        memories, rng = Memories(), random.Random(0)
        memories.handle(OpenMemory(0))
        prompt = SimpleNamespace(memory=0)
        for _ in range(5):
            sequence = Sequence.__new__(Sequence)
            sequence.prompt, sequence.prompt_length, sequence.tokens = prompt, 3, array("i", rng.choices(LETTERS, k=40))
            memories.note([sequence, sequence])
        calls = sum(1 for _ in iter(lambda: memories.behind and not memories.learn(most), False))
        return calls, memories.tables[0]._table.tobytes()

    (few, at_once), (many, slowly) = learned(1000), learned(8)
    assert (few, at_once) == (1, slowly) and many > 5 * 37 / 8


def test_drafts_take_no_window_page_from_a_prompt_of_their_step(start, tmp_path, monkeypatch):
    """Once the prefix cache has filled the free pages, the next to be given out are those that a prompt has passed."""
    guess_at_any_cost(monkeypatch)
    model = make_family(tmp_path / "model", "mistral", sliding_window=40)
    harness = start(model=model, adapter=make_adapter(model, tmp_path / "a"), speculate=16, kv_memory=17 * PAGE_BYTES)
    results, oracle = [], load_oracle(model)
    for token in LETTERS:
        copying = harness.request([token] * 14, logit_bias={token: 100.0}, logprobs=True, max_new_tokens=9)
        results.append(harness.submit(copying))
        harness.step()
        results += harness.run([harness.request(spell(130, token), prompt_logprobs=True, max_new_tokens=0)])
        assert results[-2].accepted_tokens > 4
    for result in results:
        expected = result.expected(oracle_logprobs(oracle, result.ids))
        torch.testing.assert_close(result.logprobs, expected, atol=1e-3, rtol=0)


def test_grammars_with_masks_in_time_and_late_and_with_cancels(start, model_folder, monkeypatch):
    guess_at_any_cost(monkeypatch)
    monkeypatch.setattr(core, "MASK_GRACE", 60)

    def requests(harness):
        return mixed(harness, 10, lambda n: grammar(model_folder, PATTERNS[n % 4]) if n % 4 < 3 else None)

    plain, guessing = start(), start(True, speculate=5)
    expected, results = plain.run(requests(plain)), guessing.run(requests(guessing))
    assert_same(results, expected)
    assert_right_and_wrong(guessing, [result for result in results if result.request.grammar])

    monkeypatch.setattr(core, "MASK_GRACE", 0)
    rng, receive = random.Random(0), client.GrammarProcess.receive
    monkeypatch.setattr(client.GrammarProcess, "receive", lambda *args: receive(*args) if rng.random() < 0.5 else [])
    results, doomed = [guessing.submit(each) for each in requests(guessing)], requests(guessing)[:5]
    for request in doomed:
        guessing.submit(request)
    while guessing.engine.busy:
        if doomed and rng.random() < 0.2:
            guessing.engine.handle(Cancel(doomed.pop().id))
        guessing.step()
    assert_same(results, expected)


@pytest.mark.soak
def test_sampled_texts_follow_the_distribution_of_peft(start, model_folder, adapter, monkeypatch):
    guess_at_any_cost(monkeypatch)
    harness, ids, temperature, length = start(speculate=2, max_running=512), [A, B, C, A, A, C, B, B, A], 1.5, 4
    own = {"logit_bias": FEW, "temperature": temperature, "max_new_tokens": length}
    results = []
    for first in range(0, 3000, 150):
        results += harness.run([harness.request(ids, "a", seed=seed, **own) for seed in range(first, first + 150)])
    assert 500 < sum(result.accepted_tokens for result in results) < harness.load.draft_tokens - 500

    drawn = [result.tokens for result in results]
    assert_distributed_as(load_oracle(model_folder, adapter), ids, temperature, drawn, tells_one_in=20)


@pytest.mark.parametrize("overlap", [False, True])
def test_what_a_grammar_forces_is_drafted_and_always_right(start, model_folder, monkeypatch, overlap):
    monkeypatch.setattr(core, "MASK_GRACE", 60)
    harness, guide = start(overlap, speculate=8), grammar(model_folder, "[01]defghijklmnopq[23]DEFGHIJKLMNOPQ")
    [result] = harness.run([harness.request([A], grammar=guide, max_new_tokens=40)])
    assert re.fullmatch(guide.text, text_of(result.tokens))
    assert result.accepted_tokens == harness.load.draft_tokens >= 20
    assert harness.engine.structured_output.forced == {}
    harness.run([harness.request([A], grammar=replace(guide, forces_tokens=False), max_new_tokens=40)])
    assert harness.load.draft_tokens == result.accepted_tokens


@pytest.mark.parametrize("overlap", [False, True])
def test_choices_learn_from_each_other_until_their_memory_is_forgotten(start, overlap):
    harness = start(overlap, speculate=8, max_running=9)
    request = partial(harness.request, [A, B], "a", max_new_tokens=30, frequency_penalty=2.0, presence_penalty=2.0)
    harness.engine.handle(OpenMemory(7))
    first = harness.submit(replace(request(n=10), memory=7))
    harness.run()
    last = harness.results[first.request.id + 9]  # it waited for a request slot
    assert last.tokens == first.tokens and (first.accepted_tokens, last.accepted_tokens > 15) == (0, True)

    orphan = harness.submit(replace(request(), memory=7))
    harness.step()
    harness.engine.handle(ForgetMemory(7))
    harness.run()
    assert orphan.tokens == first.tokens and orphan.accepted_tokens < 9


def test_it_backs_off_for_a_request_and_for_a_load(start, model_folder, adapter):
    harness = start(True, speculate=4, max_running=64)

    def run(count, **own):
        steps, drafted = (harness.load.steps, harness.load.draft_tokens) if harness.load else (0, 0)
        requests = [harness.request(spell(20, n), "a", seed=n, max_new_tokens=60, **own) for n in range(count)]
        return harness.run(requests), harness.load.steps - steps, harness.load.draft_tokens - drafted

    [result], steps, _ = run(1, logit_bias={A: 30.0}, logprobs=True)
    assert steps < 22 and 60 - result.accepted_tokens in (steps, steps - 1)  # one may be launched in vain
    expected = result.expected(oracle_logprobs(load_oracle(model_folder, adapter), result.ids))
    torch.testing.assert_close(result.logprobs, expected, atol=1e-3, rtol=0)
    assert run(1, logit_bias=FEW, temperature=100.0)[2] < 60  # a third of the guesses are right, by chance
    assert run(8, temperature=100.0)[2] == 0
    assert run(40, logit_bias=FEW, temperature=100.0)[1:] == (60, 0)  # now the rows are the step's cost


def test_a_draft_continues_the_longest_earlier_match():
    rng = random.Random(0)
    for _ in range(200):
        tokens = array("i", rng.choices([3, 70, 259, 70_000], k=rng.randint(1, 30)))
        source = NgramSource(tokens)
        for _ in range(10):
            guesses, size = [], len(tokens)
            while len(guesses) < 3 and (guess := source.guess(guesses)):
                guesses.append(guess.token)
            matches = [(n, end) for n in range(1, 5) for end in range(n, size) if tokens[end - n : end] == tokens[-n:]]
            longest = [end for n, end in matches if n == max(matches)[0]]
            assert guesses in [list((tokens[end:] * 3)[:3]) for end in longest] if matches else not guesses
            tokens.extend(rng.choices([3, 70, 259, 70_000], k=rng.randint(1, 3)))


def test_too_few_rows_are_refused(start):
    with pytest.raises(ModelRejected, match="--max-running"):
        start(speculate=4, max_running=4)
