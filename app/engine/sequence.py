"""One choice's state inside the engine."""

from array import array
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from loramux.app.engine.prompt import Prompt
from loramux.app.engine.span import NO_STATE


class Sequence:
    """Planning runs a step ahead of results, so `length` and `computed` count work that has only been launched."""

    def __init__(self, request: Prompt, id: int) -> None:
        self.id = id
        self.request = request
        self.group = request.group
        self.sampling = request.sampling_of(id)
        self.vocab_size = request.vocab_size
        self.key = request.key
        self.adapter_start = request.adapter_start
        self.images = request.images
        self.stops = request.stops
        self.guided = request.grammar is not None

        self.tokens = request.tokens[:]  # those that the host has seen
        self.prompt_length = len(self.tokens)
        self.length = self.prompt_length  # with the tokens that launched steps will give
        self.limit = request.limit
        self.computed = 0  # positions that have their KV
        self.decoding = False  # the device holds its next input
        self.held = False  # it sits out until its grammar's next mask has come
        self.ended = False
        self.long = False

        self.request_slot = -1
        self.dp_rank = 0
        self.pages = array("i")
        self.window_pages = array("i")
        self.passed = 0  # window pages that it has given up
        self.state = NO_STATE
        self.marks: list[int] = []  # where others may want to resume: the end of its known prefix, and of its prompt
        self.published = 0  # pages offered to the prefix cache
        self.cached_tokens = 0

        # The embedding is the mean of the positions from `pooled_from` on. Those below `pooled` are in it.
        self.pooling = request.pooling is not None
        self.pooled = self.pooled_from = request.pooling_start if request.pooling == "mean" else self.prompt_length - 1
        self.embedding: NDArray[np.floating] | None = None  # a float64 sum until the last chunk

        self._root, self._page_keys = request.root, request.page_keys[:]

    @property
    def reusable(self) -> int:
        """How many positions may come from the prefix cache: none whose hidden state is still wanted."""
        if self.pooling:
            return min(self.pooled, self.prompt_length - 1)
        return self.request.scored if self.request.unscored else len(self.tokens) - 1

    def adapters_at(self, positions: range) -> list[str | None]:
        return [self.key if position >= self.adapter_start else None for position in positions]

    def lengthen(self) -> None:
        """Take LongRoPE's long angles, with which no page of a short sequence is of use."""
        self.long, self._root, self._page_keys = True, sha256(b"long:" + self._root).digest(), []

    def page_keys(self, count: int) -> list[bytes]:
        """The prefix cache's keys for its first `count` pages."""
        self.request.extend_keys(self._page_keys, self._root, self.tokens, count)
        return self._page_keys[:count]
