"""The sampler against transformers' logits processors. On the GPU if there is one."""

import json
import math
import random
from contextlib import contextmanager

import msgspec
import numpy as np
import pytest
import torch
from transformers.generation import logits_process as processors

from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.sample.rows import NewSequence
from loramux.app.engine.sample.sampler import Sampler
from loramux.app.tokenizer.generation_config import read_generation_config

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
WIDTHS = [300, 128_256] if CUDA else [300]  # the kernels cut a wide vocabulary into blocks


@contextmanager
def no_sync():
    if CUDA:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if CUDA:
            torch.cuda.set_sync_debug_mode("default")


class Batch:
    def __init__(self, rows, width, prompts=None, sizes=None):
        """`rows` are SamplingParams's fields. Slots are in reverse, so that they cannot be mistaken for rows."""
        self.settings = [SamplingParams(max_new_tokens=99, **row) for row in rows]
        self.slots = list(range(len(rows), 0, -1))
        self.last_tokens = torch.zeros(len(rows) + 1, dtype=torch.int64, device=DEVICE)
        self.sampler = Sampler(self.last_tokens, width + 8)
        for row, slot in enumerate(self.slots):
            prompt = prompts[row] if prompts else [0]
            with no_sync():
                self.sampler.start(
                    slot, NewSequence(self.settings[row], sizes[row] if sizes else width, prompt, len(prompt))
                )

    def sample(self, logits, masks=None):
        logits = logits.to(DEVICE, copy=True)
        with no_sync():
            draw = self.sampler.sample(logits, self.slots, masks)
        on_device = self.last_tokens.cpu()[self.slots].tolist()  # which also waits for the draw
        tokens, scores = draw.read()
        assert all(token in (kept, -1) for token, kept in zip(tokens, on_device, strict=True))
        assert all(0 <= kept < logits.shape[1] for kept in on_device)
        return tokens, scores


def processed(logits, settings, prompt, reply):
    """What transformers would sample from, with OpenAI's two penalties after its own."""
    ids, x = torch.tensor([prompt + reply]), logits[None].float().clone()
    for token, bias in settings.logit_bias.items():
        x[0, token] += bias
    x = processors.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty)(ids, x)
    for token in set(reply):
        x[0, token] -= settings.presence_penalty + settings.frequency_penalty * reply.count(token)
    chain = []
    if settings.stop_token_ids:
        chain += [
            processors.MinNewTokensLengthLogitsProcessor(len(prompt), settings.min_new_tokens, settings.stop_token_ids)
        ]
    if settings.temperature:
        chain += [processors.TemperatureLogitsWarper(settings.temperature)]
        chain += [processors.TopKLogitsWarper(settings.top_k)] if settings.top_k else []
        chain += [processors.TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []
        chain += [processors.MinPLogitsWarper(settings.min_p)] if settings.min_p else []
    return processors.LogitsProcessorList(chain)(ids, x)[0].log_softmax(0)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("seed", range(3))
def test_mixed_settings_match_transformers(seed, width):
    rng = random.Random(seed)
    choices = {
        "temperature": [0.0, 0.6, 1.3],
        "top_k": [0, 1, 7, 10**12],
        "top_p": [1.0, 0.3, 0.9],
        "min_p": [0.0, 0.0, 0.05],
        "repetition_penalty": [1.0, 0.7, 1.5],
        "presence_penalty": [0.0, -1.0, 0.8],
        "frequency_penalty": [0.0, 0.4],
        "logit_bias": [{}, {3: 2.5, 5: -100.0}],
        "min_new_tokens": [0, 2],
        "stop_token_ids": [[], [1, 2]],
        "top_logprobs": [0, 3, 20],
        "processed_logprobs": [True, True, False],
    }
    rows = [{name: rng.choice(some) for name, some in choices.items()} | {"logprobs": True} for _ in range(16)] + [{}]
    prompts = [rng.choices(range(20), k=5) for _ in rows]
    sizes = [rng.choice([width, width - 3]) for _ in rows]
    batch, replies = Batch(rows, width, prompts, sizes), [[] for _ in rows]
    torch.manual_seed(seed)
    for _ in range(5):
        logits = torch.randn(len(rows), width + 2)
        logits[:, :12] += math.log(width)  # so that tokens repeat
        logits[:, -5:] += math.log(width)
        # Some rows may draw only a few tokens, or half of them.
        masks = {row: torch.rand(sizes[row]) < rng.choice([0, 5 / width, 0.5]) for row in range(seed, len(rows), 3)}
        for mask in masks.values():
            mask[rng.randrange(3, len(mask))] = True
        bits = {row: np.packbits(mask.numpy(), bitorder="little").tobytes() for row, mask in masks.items()}
        tokens, scores = batch.sample(logits, bits)
        assert set(scores) == set(range(16))
        for row, (settings, token) in enumerate(zip(batch.settings, tokens, strict=True)):
            own = logits[row, : sizes[row]]
            left = own.masked_fill(~masks[row], -math.inf) if row in masks else own
            expected = processed(left, settings, prompts[row], replies[row])
            assert expected[token] > -math.inf if settings.temperature else token == expected.argmax()
            replies[row].append(token)
            if row in scores:
                expected = expected if settings.processed_logprobs else own.log_softmax(0)
                assert scores[row].logprob == pytest.approx(expected[token].item(), abs=1e-3)
                top = [value for value in expected.topk(settings.top_logprobs).values.tolist() if value > -math.inf]
                assert [value for _, value in scores[row].top] == pytest.approx(top, abs=1e-3)
                assert [expected[id].item() for id, _ in scores[row].top] == pytest.approx(top, abs=1e-3)


def random_rules(rng, few):
    def phrases(count):
        return [rng.choices(few, k=rng.randint(1, 4)) for _ in range(count)]

    rules = {
        "sequence_bias": [[ids, rng.uniform(-3, 3)] for ids in phrases(40)],
        "bad_words_ids": phrases(4),
        "suppress_tokens": [few[0], 299, 10**6],
        "begin_suppress_tokens": rng.sample(few, 2),
        "no_repeat_ngram_size": rng.randint(2, 4),
    }
    return {name: rules[name] for name in rng.sample(sorted(rules), rng.randint(0, 3))}


def ruled(logits, rules, prompt, reply):
    make = {
        "sequence_bias": processors.SequenceBiasLogitsProcessor,
        "bad_words_ids": processors.NoBadWordsLogitsProcessor,
        "suppress_tokens": processors.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda ids: processors.SuppressTokensAtBeginLogitsProcessor(ids, len(prompt)),
        "no_repeat_ngram_size": processors.NoRepeatNGramLogitsProcessor,
    }
    chain = processors.LogitsProcessorList(make[name](value) for name, value in rules.items())
    return chain(torch.tensor([prompt + reply]), logits[None].clone())[0]


@pytest.mark.parametrize("width", WIDTHS)
def test_a_models_rules_match_transformers_even_if_the_host_is_a_token_behind(width):
    rng, few = random.Random(0), [3, 4, 5, 6]
    torch.manual_seed(0)
    rules = [random_rules(rng, few) for _ in range(24)]
    common = {"top_logprobs": 8, "processed_logprobs": True, "repetition_penalty": 1.3}
    rows = [
        common | {"rules": read_generation_config(json.dumps(own).encode()).rules, "temperature": row % 2 * 0.9}
        for row, own in enumerate(rules)
    ]
    prompts, replies = [rng.choices(few, k=rng.randint(1, 5)) for _ in rows], [[] for _ in rows]
    known = [prompt.copy() for prompt in prompts]
    batch = Batch(rows, width, known)
    for _ in range(12):
        logits = torch.randn(len(rows), width)
        logits[:, few] += 2 * math.log(width)
        tokens, scores = batch.sample(logits)
        for row, (settings, prompt, reply) in enumerate(zip(batch.settings, prompts, replies, strict=True)):
            expected = processed(ruled(logits[row], rules[row], prompt, reply), settings, prompt, reply)
            assert expected[tokens[row]] > -math.inf if settings.temperature else tokens[row] == expected.argmax()
            assert dict(scores[row].top) == pytest.approx(
                {id: expected[id].item() for id in expected.topk(8).indices.tolist()}, abs=1e-3
            )
            reply.append(tokens[row])
            known[row][len(prompt) :] = reply[: len(reply) - rng.randint(0, 1)]


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5, "top_k": 6}, {"temperature": 2.0, "top_p": 0.7}])
def test_draws_follow_the_distribution_across_seeds_and_positions(settings):
    seeds, positions = 200, 50
    logits = torch.linspace(0, 3, 12)
    batch = Batch([{"temperature": 1.0, "seed": seed} | settings for seed in range(seeds)], 12)
    draws = torch.tensor([batch.sample(logits.expand(seeds, -1).contiguous())[0] for _ in range(positions)])
    odds = processed(logits, batch.settings[0], [0], []).exp()
    counts, expected = draws.flatten().bincount(minlength=12), odds * draws.numel()
    assert counts[odds == 0].sum() == 0
    assert ((counts - expected) ** 2 / expected)[odds > 0].sum() < 35  # chi-squared, p = 0.0002 at 11 degrees
    for a, b in [(draws[1:], draws[:-1]), (draws[:, 1:], draws[:, :-1]), (draws[1:, :-1], draws[:-1, 1:])]:
        assert abs((a == b).float().mean() - (odds**2).sum()) < 0.02  # neighbours are independent


@pytest.mark.parametrize("width", WIDTHS)
def test_a_seed_gives_the_same_tokens_in_any_batch_and_after_a_restart(width):
    torch.manual_seed(0)
    own, logits = {"temperature": 1.0, "top_p": 0.95, "seed": 2**63 - 1}, torch.randn(6, 3, width).bfloat16()
    alone, crowded = Batch([own], width), Batch([{"temperature": 0.5, "top_k": 3}, own, {}], width)
    tokens = [alone.sample(step[1:2])[0][0] for step in logits]
    assert [crowded.sample(step)[0][1] for step in logits] == tokens
    alone.sampler.start(alone.slots[0], NewSequence(alone.settings[0], width, [0, *tokens[:3]], 1))
    assert [alone.sample(step[1:2])[0][0] for step in logits[3:]] == tokens[3:]


@pytest.mark.parametrize("width", WIDTHS)
def test_extreme_values_give_the_limit_and_valid_json(width):
    torch.manual_seed(0)
    logits = torch.randn(width) * 5
    best, worst = int(logits.argmax()), int(logits.argmin())
    cases = [
        ({"temperature": 5e-324}, best),
        ({"temperature": 1e308, "top_k": 1}, best),
        ({"top_p": 5e-324}, best),
        ({"top_p": 0.0}, best),
        ({"min_p": 1.0}, best),
        ({"logit_bias": {worst: 1e308}}, worst),
        ({"logit_bias": {worst: 1e308}, "temperature": 1e-300, "repetition_penalty": 1e-308, "top_p": 0.5}, worst),
        ({"logit_bias": {worst: -1e308, 10**9: 5.0}, "top_k": 1}, best),
        ({"logit_bias": {best: 1e308}, "repetition_penalty": 1e20}, best),
        ({"frequency_penalty": -1e308, "presence_penalty": -1e308, "temperature": 0.0}, best),
        ({"min_new_tokens": 10**18, "stop_token_ids": [*range(worst), *range(worst + 1, width + 99)]}, worst),
    ]
    for mode in (False, True):
        common = {"temperature": 1.0, "logprobs": True, "top_logprobs": 5, "processed_logprobs": mode}
        batch = Batch([common | settings for settings, _ in cases], width, prompts=[[worst]] * len(cases))
        for _ in range(2):
            tokens, scores = batch.sample(logits.expand(len(cases), -1).contiguous())
            assert tokens == [token for _, token in cases]
            assert b"null" not in msgspec.json.encode(scores)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 1.0, "top_k": 9, "top_p": 0.8, "min_p": 0.01, "repetition_penalty": 1.2, "top_logprobs": 2}],
)
def test_broken_rows_are_reported_and_change_no_other(settings, width):
    torch.manual_seed(0)
    logits = torch.randn(5, width)
    expected, _ = Batch([settings] * 5, width).sample(logits)
    logits[0], logits[1, 17], logits[2], logits[3, 5] = torch.nan, torch.nan, -torch.inf, torch.inf
    tokens, scores = Batch([settings] * 5, width).sample(logits)
    assert tokens == [-1, -1, -1, 5, expected[4]]
    assert all(math.isnan(score.logprob) == (row < 4) for row, score in scores.items())


def test_warming_leaves_no_state_behind():
    batch, logits = Batch([{}] * 30, 300), torch.randn(30, 300)
    batch.sampler.warm(lambda rows: torch.ones(rows, 300, device=DEVICE), 300)
    for slot in batch.slots:
        batch.sampler.start(slot, NewSequence(SamplingParams(max_new_tokens=1, repetition_penalty=2.0), 300, [299], 1))
    logits[:, 299] = 0
    assert batch.sample(logits) == (logits.argmax(1).tolist(), {})


@pytest.mark.parametrize("width", WIDTHS)
def test_a_row_of_drafts_gets_what_a_later_step_would(width):
    torch.manual_seed(0)
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": 0.7, "presence_penalty": 0.3}
    rows = [{"logprobs": True}, {"temperature": 0.8, "top_p": 0.9, "logprobs": True} | penalties, penalties]
    logits = torch.randn(4, len(rows), width)
    logits[..., :2] += 2 * math.log(width)  # so that tokens repeat
    stepwise, drafted = Batch(rows, width), Batch(rows, width)
    tokens, scores = zip(*(stepwise.sample(step) for step in logits), strict=True)
    replies = [list(each) for each in zip(*tokens, strict=True)]
    drafts = [reply[:length] for length in (1, 2) for reply in replies]
    output = drafted.sampler.sample(logits[:3].flatten(0, 1).to(DEVICE), drafted.slots * 3, drafts=drafts)
    assert output.drawn.tolist() == [*tokens[0], *tokens[1], *tokens[2]]
    assert output.read()[1] == {3 * step + row: each for step in range(3) for row, each in scores[step].items()}
    assert drafted.last_tokens[drafted.slots].tolist() == tokens[0]
    drafted.sampler.advance({slot: reply[1:3] for slot, reply in zip(drafted.slots, replies, strict=True)})
    assert drafted.sample(logits[3]) == (tokens[3], scores[3])


def test_a_slot_that_starts_again_leaves_its_plain_steps():
    batch, logits = Batch([{}, {}], 300), torch.arange(300.0).expand(2, -1)
    assert [batch.sample(logits)[0] for _ in range(2)] == [[299, 299]] * 2
    assert batch.sample(logits, {1: b"\x04"})[0] == [299, 2]
    batch.sampler.start(batch.slots[0], NewSequence(SamplingParams(max_new_tokens=1), 200, [0], 1))
    assert [batch.sample(logits)[0] for _ in range(2)] == [[199, 299]] * 2
