"""Divides the KV memory between full pages, window pages and recurrent states, and joins it with the adapters'."""

import math
from bisect import bisect_right
from typing import NamedTuple

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.span import PAGE_SIZE, pages_for, window_reach
from loramux.base_model.config import ModelRejected
from loramux.kernels.lora.table import ALIGNMENT

# The two kinds of pages run out together when sequences have this many windows of tokens, or at least this many tokens.
TYPICAL_WINDOWS, TYPICAL_TOKENS = 4, 1024
STATE_SHARE = 0.5  # of the memory, unless the pages have no use for the rest
STATES_A_SEQUENCE = 3  # at most: its own, and snapshots of its prompt and of its reply
FEWEST_BLOCKS = 128  # in a pool, so that rounding to them wastes little of it
KEYED_WINDOWS = 16  # where all layers have windows: the mean length of the prefixes that the host has keys for
LEAST_STATES = 3  # a sequence with a grammar holds two, and reads a snapshot


class Budget(NamedTuple):
    """How the memory is divided. Both counts of pages include page 0, and a kind that no layer keeps has none."""

    adapter_bytes: int
    pages: int
    max_context: int
    window: int = 0  # tokens. Layers whose windows are no longer keep window pages, and all others full pages
    window_pages: int = 0
    states: int = 0
    # Where these two are set, adapters share one pool with the first kind of pages that has memory, and take it in
    # blocks. That kind's count is then the whole pool's, and `adapter_bytes` is what adapters can always get of it.
    block_pages: int = 0
    block_bytes: int = 0
    host_pages: int = 0  # this and the next two are the slots of the prefix cache's host tier, for each kind
    host_window_pages: int = 0
    host_states: int = 0

    def within(self, most: "Budget") -> "Budget":
        """Another division of less memory may still give one kind more."""
        return Budget(*map(min, self, most))

    @property
    def host_slots(self) -> tuple[int, int, int]:
        return self.host_pages, self.host_window_pages, self.host_states

    @property
    def pool_pages(self) -> int:
        return self.pages or self.window_pages

    @property
    def adapter_capacity(self) -> int:
        """What adapters may hold while a sequence of the longest context runs."""
        if not self.block_pages:
            return self.adapter_bytes
        longest = pages_for(self.max_context)
        kept = 1 + (longest if self.pages else min(longest, window_reach(self.window)))
        return (self.pool_pages - kept) // self.block_pages * self.block_bytes


class Costs(NamedTuple):
    """The bytes that a page or a state of each kind takes, over all layers."""

    page: int
    window: int = 0  # tokens, as in Budget
    window_page: int = 0
    state: int = 0

    def window_pages(self, tokens: int) -> int:
        """The most that a sequence of that length must hold at once."""
        return min(pages_for(tokens), window_reach(self.window)) if self.window else 0

    def least(self, tokens: int) -> int:
        """What it takes to run one sequence of that length."""
        pages = (pages_for(tokens) + 1) * self.page + (self.window_pages(tokens) + 1) * self.window_page
        return pages + LEAST_STATES * self.state

    def useful(self, sequences: int, context: int) -> int:
        """With so much, no sequence waits for memory."""
        return (sequences * pages_for(context) + 1) * (
            self.page + self.window_page
        ) + STATES_A_SEQUENCE * sequences * self.state


def divide(settings: EngineSettings, costs: Costs, context: int, adapter_bytes: int, memory: int) -> Budget:
    """One sequence of --max-context always fits. Without that setting, the context is what fits."""
    fits, needed = bisect_right(range(1, context + 1), memory, key=costs.least), settings.max_context or 1
    if fits < needed:
        states = f" beside {LEAST_STATES} recurrent states of {costs.state} bytes" if costs.state else ""
        raise ModelRejected(
            f"The KV cache holds {fits} tokens{states}, and a request may have {needed}. "
            f"Raise --kv-memory to {costs.least(needed)} bytes, or lower --max-context."
        )
    needed = max(needed, min(fits, costs.window_pages(context) * PAGE_SIZE))
    states_kept = _count_states(costs, settings.max_running, context, needed, memory) if costs.state else 0
    memory -= states_kept * costs.state
    window_pages = _count_window_pages(costs, context, needed, memory) if costs.window else 0
    pages = (memory - window_pages * costs.window_page) // costs.page if costs.page else 0
    if pages:
        context = min(context, (pages - 1) * PAGE_SIZE)
    if window_pages and window_pages <= costs.window_pages(context):
        context = (window_pages - 1) * PAGE_SIZE
    return Budget(adapter_bytes, pages, context, costs.window, window_pages, states_kept)


def pages_a_block(page_bytes: int, pool_bytes: int, wanted: int) -> int:
    """So many pages change hands together: those that are `wanted`, or fewer in a small pool."""
    step = ALIGNMENT // math.gcd(page_bytes, ALIGNMENT)
    return max(min(wanted, pool_bytes // page_bytes // FEWEST_BLOCKS) // step, 1) * step


def join(budget: Budget, costs: Costs, block_pages: int) -> Budget:
    """Make one pool of the adapters' memory and the first kind of pages. Those keep at least what they have."""
    block_bytes = block_pages * (costs.page or costs.window_page)
    own = -(-budget.pool_pages // block_pages)
    blocks = (budget.pool_pages * block_bytes // block_pages + budget.adapter_bytes) // block_bytes
    if blocks <= own:
        raise ModelRejected(
            f"The KV cache leaves {budget.adapter_bytes} bytes for adapters, too little. Lower --max-context."
        )
    budget = budget._replace(
        adapter_bytes=(blocks - own) * block_bytes, block_pages=block_pages, block_bytes=block_bytes
    )
    pages = blocks * block_pages
    return budget._replace(pages=pages) if budget.pages else budget._replace(window_pages=pages)


def add_host_tier(budget: Budget, costs: Costs, memory: int) -> Budget:
    """The kinds have the same shares of the host's memory as of the device's, and at least one slot each."""
    counts, sizes = (budget.pages, budget.window_pages, budget.states), (costs.page, costs.window_page, costs.state)
    if (spare := memory - sum(sizes)) < 0:
        raise ModelRejected(
            f"--host-kv-memory gives each rank {memory} bytes, and the shortest prefix takes {sum(sizes)}. "
            "Raise it, or set it to 0."
        )
    on_device = sum(count * size for count, size in zip(counts, sizes, strict=True))
    pages, window_pages, states = (count and 1 + count * spare // on_device for count in counts)
    if not pages:  # full pages stand for no memory then, but a prefix needs their keys
        pages = window_pages * min(-(-budget.max_context // budget.window), KEYED_WINDOWS)
    return budget._replace(host_pages=pages, host_window_pages=window_pages, host_states=states)


def _count_states(costs: Costs, sequences: int, context: int, needed: int, memory: int) -> int:
    paged = costs._replace(state=0)
    share = max(int(memory * STATE_SHARE), memory - paged.useful(sequences, context))
    room = min(share, memory - paged.least(needed))
    return max(min(room // costs.state, STATES_A_SEQUENCE * sequences), LEAST_STATES)


def _count_window_pages(costs: Costs, context: int, needed: int, memory: int) -> int:
    typical = min(context, max(TYPICAL_WINDOWS * costs.window, TYPICAL_TOKENS))
    each = costs.window_pages(typical)
    share = memory * each // (pages_for(typical) * costs.page + each * costs.window_page)
    room = (memory - (pages_for(needed) + 1) * costs.page) // costs.window_page
    return max(min(share, room), costs.window_pages(needed) + 1)
