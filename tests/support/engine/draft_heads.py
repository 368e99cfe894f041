"""Watches what an engine's draft head guesses, to hold it to an oracle of `models.draft_heads`."""

from typing import NamedTuple

import torch


class Guessed(NamedTuple):
    id: int
    known: int  # tokens of its sequence before the guesses
    tokens: list[int]
    odds: torch.Tensor
    logits: torch.Tensor | None  # which a CUDA graph does not show


def watch_head(harness):
    """Returns a function that lists all guesses so far. It makes no step wait for the device."""
    verifier, head, calls, logits = harness.engine.executor._verifier, harness.engine.runner._draft_head, [], []
    guess, find_logits = verifier._head, head.logits

    def watched(step, last, gained, depth):
        given, lengths = guess(step, last, gained, depth), [(each.id, len(each.tokens)) for each in step.sampled]
        calls.append((lengths, gained.clone(), *(x.clone() for x in given), torch.stack(logits, 1) if logits else None))
        logits.clear()
        return given

    def listed():
        for lengths, gained, tokens, odds, found in calls:
            for n, (id, length) in enumerate(lengths):
                count, known = int(odds[n].count_nonzero()), length + 1 + int(gained[n])
                if known < len(harness.results[id].ids):  # or it had ended
                    own = None if found is None else found[n, :count]
                    yield Guessed(id, known, tokens[n, :count].tolist(), odds[n, :count].cpu(), own)

    verifier._head = watched
    if head.embedding.is_cpu:
        head.logits = lambda features: logits.append(find_logits(features)) or logits[-1]
    return lambda: list(listed())


def expected_logprobs(harness, guessed, oracle, models):
    """`models` has the base under each adapter, by its name."""
    result = harness.results[guessed.id]
    model = models[result.request.adapter and result.request.adapter.key]
    return oracle(model, result.ids[: guessed.known], guessed.tokens)


def assert_logits_are(harness, guesses, oracle, models):
    assert max(len(each.tokens) for each in guesses) == 4
    for each in guesses:
        expected = expected_logprobs(harness, each, oracle, models)
        assert each.tokens == expected.argmax(1).tolist()
        possible = expected[:, expected[0].isfinite()]
        torch.testing.assert_close(each.logits.log_softmax(1), possible, atol=3e-3, rtol=0)
        torch.testing.assert_close(each.odds, possible.amax(1).exp(), atol=1e-3, rtol=0)
