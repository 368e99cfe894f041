"""A workload as data, and the requests that a seed draws from it."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate


@dataclass(frozen=True)
class Request:
    ids: list[int]
    adapter: str | None
    output: int  # the reply has exactly so many tokens. With 0, the prompt is scored, or embedded if there is no head
    sampling: Mapping[str, object] = field(default_factory=dict)
    logprobs: bool = False


Conversation = list[Request]  # one client sends these, each after the reply to the last


@dataclass(frozen=True)
class Workload:
    """Prompts are random token ids, so they share a prefix only where a field says so."""

    adapters: Sequence[str | None] = (None,)  # taken in turn
    zipf: bool = False  # or else the nth is 1/n as popular as the first
    base: bool = False  # the same traffic, but no request names its adapter
    clients: int = 64
    requests: int = 256
    prompt: int = 512  # mean tokens; lengths are uniform within half of the mean
    output: int = 256  # 0 for classifiers, which write none
    vocabulary: range = range(300, 100_000)
    sampling: Mapping[str, object] = field(default_factory=dict)  # greedy, unless this has a temperature
    logprobs: bool = False  # of the output. Such a reply is not streamed
    system: int = 0  # further tokens at the start, which all prompts of one adapter share
    group: int = 1  # so many requests in a row have one prompt and one adapter
    long_every: int = 0  # once every client has started, one request in so many has a long prompt
    long_prompt: int = 24_000
    turns: int = 1  # a client sends each prompt so many times, longer each time
    turn_tokens: int = 300

    def draw(self, seed: str | None) -> list[Conversation]:
        """The seed chooses the prompts' tokens. Lengths and adapters are the same for every seed."""
        tokens, shape = random.Random(seed), random.Random(self.requests)
        odds = list(accumulate(1 / n for n in range(1, len(self.adapters) + 1)))
        systems = {name: tokens.choices(self.vocabulary, k=self.system) for name in self.adapters}
        conversations = []
        for n in range(self.requests):
            prompt, output = (_around(mean, shape) for mean in (self.prompt, self.output))
            popular = shape.choices(self.adapters, cum_weights=odds)[0]
            if self.long_every and n >= self.clients and n % self.long_every == 0:
                prompt = self.long_prompt
            if n % self.group == 0:
                adapter = popular if self.zipf else self.adapters[n // self.group % len(self.adapters)]
                ids = systems[adapter] + tokens.choices(self.vocabulary, k=prompt)
            first = Request(ids, None if self.base else adapter, output, self.sampling, self.logprobs)
            conversations.append([self._turn(first, turn) for turn in range(self.turns)])
        return conversations

    def _turn(self, first: Request, turn: int) -> Request:
        more = random.Random(first.ids[0]).choices(self.vocabulary, k=turn * self.turn_tokens)
        return replace(first, ids=first.ids + more)


def _around(mean: int, rng: random.Random) -> int:
    return max(min(mean, 1), round(mean * rng.uniform(0.5, 1.5)))
