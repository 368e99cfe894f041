"""One request's state inside the engine."""

from array import array
from hashlib import sha256

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from loramux.app.engine.step import NO_STATE, PAGE_SIZE
from loramux.app.messages import Score, Submit


class Sequence:
    """Planning runs a step ahead of results, so `length` and `computed` count work that has only been launched."""

    def __init__(self, request: Submit, max_context: int, deadline: float) -> None:
        self.id = request.id
        self.sampling = request.sampling
        self.vocab_size = request.vocab_size
        self.adapter = request.adapter
        self.key = request.adapter.key if request.adapter else None
        self.adapter_start = request.adapter_start
        self.images = request.images
        self.deadline = deadline  # for leaving the queue
        self.stops = frozenset(self.sampling.stop_token_ids)
        self.guided = request.grammar is not None
        if request.grammar:  # its masks see to `min_new_tokens`, since only they know whether the text can go on
            self.sampling = replace(self.sampling, min_new_tokens=0)
            self.stops = self.stops.union(request.grammar.eos_ids)

        self.tokens = array("i", request.input_ids)  # those that the host has seen
        self.prompt_length = len(self.tokens)
        self.length = self.prompt_length  # with the tokens that launched steps will give
        self.limit = min(self.prompt_length + self.sampling.max_new_tokens, max_context)
        self.computed = 0  # positions that have their KV
        self.decoding = False  # the device holds its next input
        self.held = False  # it sits out until its grammar's next mask has come
        self.ended = False
        self.long = False

        self.seat = -1
        self.home = 0
        self.pages = array("i")
        self.window_pages = array("i")
        self.passed = 0  # window pages that it has given up
        self.state = NO_STATE
        self.marks: list[int] = []  # where others may want to resume: the end of its known prefix, and of its prompt
        self.published = 0  # pages offered to the prefix cache
        self.cached_tokens = 0

        self.scored = 0  # prompt positions whose next token has been scored
        self.prompt_scores: list[Score] | None = [] if self.sampling.prompt_logprobs else None

        # The embedding is the mean of the positions from `pooled_from` on. Those below `pooled` are in it.
        self.pooling = request.pooling is not None
        self.pooled = self.pooled_from = 0 if request.pooling == "mean" else self.prompt_length - 1
        self.embedding: NDArray[np.floating] | None = None  # a float64 sum until the last chunk

        self._root = sha256(b"salt:" + request.cache_salt.encode()).digest()
        self._adapter_tag = sha256(f"{self.adapter_start}:{self.key}".encode()).digest() if self.adapter else b""
        self._image_tags: dict[int, bytes] = {}  # by the start of the page that an image starts in
        for image in request.images:
            page = image.start // PAGE_SIZE * PAGE_SIZE
            self._image_tags[page] = self._image_tags.get(page, b"") + b"image at %d:" % image.start + image.digest
        self._page_keys: list[bytes] = []

    @property
    def unscored(self) -> bool:
        return self.sampling.prompt_logprobs and self.scored < self.prompt_length - 1

    @property
    def reusable(self) -> int:
        """How many positions may come from the prefix cache: none whose hidden state is still wanted."""
        if self.pooling:
            return min(self.pooled, self.prompt_length - 1)
        return self.scored if self.unscored else len(self.tokens) - 1

    def adapters_at(self, positions: range) -> list[str | None]:
        return [self.key if position >= self.adapter_start else None for position in positions]

    def lengthen(self) -> None:
        """Take LongRoPE's long angles, with which no page of a short sequence is of use."""
        self.long, self._root, self._page_keys = True, sha256(b"long:" + self._root).digest(), []

    def page_keys(self, count: int) -> list[bytes]:
        """Keys of the first `count` pages. Each covers all that its KV depends on, so equal keys mean equal KV.

        Pages that end before the adapter starts have the base model's keys.
        """
        keys = self._page_keys
        key = keys[-1] if keys else self._root
        for start in range(len(keys) * PAGE_SIZE, count * PAGE_SIZE, PAGE_SIZE):
            end = start + PAGE_SIZE
            tag = self._adapter_tag if end > self.adapter_start else b""
            key = sha256(key + self.tokens[start:end].tobytes() + tag + self._image_tags.get(start, b"")).digest()
            keys.append(key)
        return keys[:count]
