"""A sequence: one choice's state inside the engine. Only the scheduler and its KV cache manager write to it."""

from array import array
from hashlib import sha256

from loramux.app.engine.pooling import PoolingState
from loramux.app.engine.prompt import SharedPrompt
from loramux.app.engine.span import NO_STATE, Span


class Sequence:
    """One choice of a prompt, from when it is next to start until it ends.

    Scheduling runs a step ahead of results, so `length` and `computed` count work that has only been launched.
    """

    def __init__(self, prompt: SharedPrompt, id: int) -> None:
        self.id = id
        self.prompt = prompt
        self.group = prompt.group
        self.priority = prompt.priority
        self.sampling = prompt.sampling_of(id)
        self.key = prompt.key  # of its adapter
        self.adapter_start = prompt.adapter_start
        self.images = prompt.images
        self.stops = prompt.stops
        self.limit = prompt.limit

        self.tokens = prompt.tokens[:]  # those that the host has seen
        self.prompt_length = len(self.tokens)
        self.length = self.prompt_length  # with the tokens that launched steps will give
        self.computed = 0  # positions that have their KV
        self.slack = 0  # draft rows in flight, by which those two may turn out larger
        self.accepted: dict[int, int] = {}  # by the position after them: how many of its last drafts were right
        self.decoding = False  # the device holds its next input
        self.ended = False
        self.long = False
        self.pooling = PoolingState(prompt.pooling) if prompt.pooling else None

        self.request_slot = -1  # none, unless it is running
        self.dp_rank = 0
        self.pages = array("i")
        self.window_pages = array("i")
        self.passed = 0  # window pages that it has given up
        self.state = NO_STATE
        self.marks: list[int] = []  # where others may want to resume: the end of its known prefix, and of its prompt
        self.published = 0  # pages offered to the prefix cache
        self.awaited_copy = 0  # the ticket of the last copy to or from the host that its pages are in
        self.cached_tokens = 0
        self.routed_from = prompt.routed_from  # the first position whose routed experts are still to be sent

        self._root, self._page_keys = prompt.root, prompt.page_keys[:]

    @property
    def reusable(self) -> int:
        """How many positions may come from the prefix cache: none whose hidden state is still wanted."""
        if self.pooling:
            return min(self.pooling.scheduled, self.prompt_length - 1)
        return self.prompt.scored if self.prompt.unscored else len(self.tokens) - 1

    def unbroken(self, position: int) -> range:
        """The positions that must run in one step with that one: those of a two-way image, or else only itself."""
        own = (range(each.start, each.end) for each in self.images if each.two_way)
        return next((each for each in own if position in each), range(position, position + 1))

    def chunk_end(self, wanted: int, most: int) -> int:
        """Where its next chunk can end: before an image that `wanted` would cut, or after it if the chunk starts there.

        If that is past `most`, the chunk is empty.
        """
        run = self.unbroken(wanted)
        if run.start > self.computed or run.start == wanted:
            return run.start
        return run.stop if run.stop <= most else self.computed

    def span(
        self, tokens: "array[int] | list[int] | None", start: int, length: int, wanted: int, slack: int = 0
    ) -> Span:
        fields = (
            tokens, start, length, wanted, self.pages, self.window_pages, self.state, self.request_slot,
            self.key, self.adapter_start, self.long, self.dp_rank, self.images, slack,
            slack or self.accepted.get(start, 0), 0,
        )  # fmt: skip
        return tuple.__new__(Span, fields)  # twice as fast as its constructor, for each row of each step

    def move_past(self, drafts: int) -> None:
        """So many draft tokens were right, and are among its `tokens` now."""
        self.computed += drafts
        self.accepted = {len(self.tokens) - 1: drafts}
        if drafts % 2 and self.state.even != self.state.odd:  # it changes slots with each step, not with each token
            self.state = self.state._replace(even=self.state.odd, odd=self.state.even)

    def lengthen(self) -> None:
        """Take LongRoPE's long frequencies, with which no page of a short sequence is of use."""
        self.long, self._root, self._page_keys = True, sha256(b"long:" + self._root).digest(), []

    def has_page(self, index: int, key: bytes) -> bool:
        """Whether that page of its prompt has this key."""
        return self._page_keys[index : index + 1] == [key]

    def page_keys(self, count: int) -> list[bytes]:
        """The prefix cache's keys for its first `count` pages."""
        self.prompt.extend_keys(self._page_keys, self._root, self.tokens, count)
        return self._page_keys[:count]
