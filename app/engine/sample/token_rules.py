"""A model's and a request's biases and bans on the next token, which may depend on the tokens before it.

While steps overlap, the host has not seen a sequence's last token. So it matches all the others, and lists what
would follow for each token that the last one may be. The device picks among those.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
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
        # A trie of the phrases less their last two tokens, which is walked backwards. Its root is node 0.
        self._earlier: dict[tuple[int, int], int] = {}  # by node and token
        self._phrases: dict[int, bytearray] = defaultdict(bytearray)  # the Changes of those that a node completes
        self._only_bans = True
        for ids, given in rules.sequence_bias:
            bias = min(given, HUGE) if given > -HUGE else -np.inf
            if len(ids) == 1:
                single.append((ANY, ids[0], bias))
                continue
            node = 0
            for token in reversed(ids[:-2]):
                node = self._earlier.setdefault((node, token), len(self._earlier) + 1)
            self._phrases[node] += np.array((ids[-2], ids[-1], bias), CHANGE).tobytes()
            self._only_bans &= bias == -np.inf
        self._single = np.array(single, CHANGE)
        self.depends_on_text = bool(len(self._first) or self._phrases or self._ngram or self._budget)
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
        found = [self._of_phrases(known, end)]
        if self._ngram and length >= self._ngram:
            found.append(_repeats(np.array(known[:end]), self._ngram))
        if self._budget and length - prompt_length >= self._budget.tokens:
            found.append(_closing(self._budget, known[prompt_length:end]))
        changes = joined(found)
        if len(known) >= length:
            changes = changes[(changes["after"] == known[end]) | (changes["after"] == ANY)]
            changes["after"] = ANY
        return joined([changes, self._first]) if length == prompt_length else changes

    def _of_phrases(self, known: Sequence[int], end: int) -> Changes:
        """Those of the phrases whose other tokens come just before `end`."""
        nodes = [0]
        while end and (node := self._earlier.get((nodes[-1], known[end - 1]))):
            nodes.append(node)
            end -= 1
        matched = [self._phrases[node] for node in nodes if node in self._phrases]
        changes = np.frombuffer(b"".join(matched), CHANGE)
        return _summed(changes) if matched[1:] and not self._only_bans else changes


def joined(parts: Iterable[Changes]) -> Changes:
    """In place of `np.concatenate`, which spends microseconds on each array of records."""
    return np.frombuffer(b"".join([part.tobytes() for part in parts]), CHANGE)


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
