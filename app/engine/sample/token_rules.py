"""A model's and a request's biases and bans on the next token, which may depend on the tokens before it.

While steps overlap, the host has not seen a sequence's last token. So it matches all the others, and lists what
would follow for each token that the last one may be. The device picks among those.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import cachetools
import msgspec
import numpy as np
from numpy.typing import NDArray

from loramux.app.common.sampling_params import ThinkingBudget, TokenRules
from loramux.app.engine.sample.thinking_budget import still_thinking

ANY = -1
CHANGE = np.dtype([("after", np.int32), ("token", np.int32), ("bias", np.float32)])  # `after` is a token, or ANY
HUGE = 1e30  # settings are clipped to this and its inverse, so that float32 holds them and no 0 meets an inf
Changes = NDArray[np.void]


class RuleIndex:
    """TokenRules, indexed for the sampler."""

    def __init__(self, rules: TokenRules) -> None:
        self._allowed = np.array(rules.allowed, np.int32)
        self._suppressed = np.flatnonzero(np.unpackbits(np.frombuffer(rules.suppressed, np.uint8)))
        self._first = np.array([(ANY, token, -np.inf) for token in rules.suppressed_first], CHANGE)
        self._ngram, self._budget = rules.no_repeat_ngram_size, rules.thinking_budget
        single: list[tuple[int, int, float]] = []
        phrases: dict[tuple[int, ...], list[tuple[int, int, float]]] = defaultdict(list)
        for ids, given in rules.sequence_bias:
            bias = min(given, HUGE) if given > -HUGE else -np.inf
            if len(ids) == 1:
                single.append((ANY, ids[0], bias))
            else:
                phrases[ids[:-2]].append((ids[-2], ids[-1], bias))
        self._single = np.array(single, CHANGE)
        self._phrases = {start: np.array(ends, CHANGE) for start, ends in phrases.items()}  # by all but their last two
        self._lengths = sorted({len(start) for start in phrases})
        self.depends_on_text = bool(len(self._first) or phrases or self._ngram or self._budget)
        self.has_constant_bias = bool(len(self._suppressed) or single or rules.allowed)

    def add_constant_bias(self, bias: NDArray[np.float32]) -> None:
        single = self._single[self._single["token"] < len(bias)]
        bias[single["token"]] += single["bias"]
        bias[self._suppressed[self._suppressed < len(bias)]] = -np.inf
        if len(self._allowed):
            kept = bias[self._allowed]
            bias.fill(-np.inf)
            bias[self._allowed] = kept

    def changes(self, known: Sequence[int], length: int, prompt_length: int) -> Changes:
        """For the token that follows a text of `length`. `known` is that text, but may lack its last token."""
        end = length - 1
        found = [
            self._phrases[start]
            for count in self._lengths
            if count <= end and (start := tuple(known[end - count : end])) in self._phrases
        ]
        if len(found) > 1:
            found = [_summed(np.concatenate(found))]
        if self._ngram and length >= self._ngram:
            found.append(_repeats(np.array(known[:end]), self._ngram))
        if self._budget and length - prompt_length >= self._budget.tokens:
            found.append(_closing(self._budget, known[prompt_length:end]))
        changes = np.concatenate(found) if found else self._first[:0]
        if len(known) >= length:
            changes = changes[(changes["after"] == known[end]) | (changes["after"] == ANY)]
            changes["after"] = ANY
        return np.concatenate([changes, self._first]) if length == prompt_length else changes


@cachetools.cached(cachetools.LRUCache(64))
def load_rules(encoded: bytes) -> RuleIndex:
    return RuleIndex(msgspec.msgpack.decode(encoded, type=TokenRules) if encoded else TokenRules())


def _summed(changes: Changes) -> Changes:
    """One change for each pair of tokens, since a GPU would add several up in any order."""
    _, first, group = np.unique(changes[["after", "token"]], return_index=True, return_inverse=True)
    summed = changes[first]
    summed["bias"] = np.bincount(group, changes["bias"])
    return summed


def _closing(budget: ThinkingBudget, reply: Sequence[int]) -> Changes:
    """`reply` lacks its last token. The closer gets a bias, so that a grammar may first finish a character."""
    thinking, opening = still_thinking(budget, reply)
    if thinking:
        return np.array([(ANY, budget.closer, HUGE), (budget.closer, budget.closer, -np.inf)], CHANGE)
    return np.array([(token, budget.closer, HUGE) for token in opening], CHANGE)


def _repeats(text: NDArray[Any], size: int) -> Changes:
    """Bans on each n-gram that begins as `text` ends, where one more token comes between the text and the ban."""
    # The n-gram that ends in that token can only be repeated at once if all its tokens are equal.
    padded, matched = np.append(text, text[-1]), size - 2
    starts = np.arange(len(padded) - size + 1)
    for offset, token in enumerate(text[len(text) - matched :]):
        starts = starts[padded[starts + offset] == token]
    bans = np.empty(len(starts), CHANGE)
    bans["after"], bans["token"], bans["bias"] = padded[starts + matched], padded[starts + matched + 1], -np.inf
    return bans
