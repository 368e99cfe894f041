"""Divides the memory that the weights leave between the steps' work, the adapters and the KV cache."""

import math
from collections.abc import Callable, Sequence

from loramux.app.common.free_memory import free_memory, total_memory
from loramux.app.common.messages import EngineSettings
from loramux.app.engine.kv_cache.budget import Budget, Costs, add_host_tier, divide, join, pages_a_block
from loramux.app.engine.runner.device_memory import GRANULE, MIB
from loramux.app.engine.runner.kv_memory import pooled_states
from loramux.app.engine.span import PAGE_SIZE, window_reach
from loramux.base_model.config import ModelRejected
from loramux.base_model.decoder import Decoder
from loramux.base_model.layers.kv_cache import PagedState, RecurrentState
from loramux.kernels.attention.reference import working_bytes

ADAPTER_SHARE = 0.3  # of a GPU's pool
CPU_SHARE = 0.15  # of the available memory, for each of the two: the machine is not ours alone
MOST_SLOTS = 2**31  # a step names them in int32, and in a shared pool each layer's run through all of it

Least = Callable[[Sequence[int]], list[int]]  # gives the smallest of each number over all ranks, which all call it


class MemoryPlan:
    """A plan in two stages, as graphs need the tensors' addresses before it is known what the graphs leave.

    `most` has the largest counts that `budget` can come to, and `settings` are those that the engine runs with.
    """

    most: Budget
    few_graphs = False  # as each takes memory

    def __init__(self, settings: EngineSettings, decoder: Decoder, least: Least) -> None:
        self.settings, self._decoder, self._least = settings, decoder, least
        self._context = settings.max_context or decoder.config.max_positions
        self._costs = layer_costs(decoder, self._context)

    @property
    def _useful(self) -> int:
        return self._costs.useful(self.settings.max_running, self._context)

    def budget(self) -> Budget:
        """Once all kinds of steps have run."""
        return self.most

    def with_host_tier(self, budget: Budget, memory: int) -> Budget:
        return Budget(*self._least(add_host_tier(budget, self._costs, memory)))

    def _divide(self, adapters: int, kv: int, block_pages: int | None = None) -> Budget:
        """Without `block_pages`, it is decided here whether the two share a pool."""
        budget = divide(self.settings, self._costs, self._context, adapters, kv)
        if block_pages is None:
            block_pages = self._block_pages(budget, adapters + kv)
        return Budget(*self._least(join(budget, self._costs, block_pages) if block_pages else budget))

    def _block_pages(self, budget: Budget, pool: int) -> int:
        """0 if a flag fixes the split, if the pages of some layers or ranks differ in size, or if they are tiny."""
        first, *others = (each._replace(window=None) for each in pooled_states(self._decoder.states, budget).values())
        page = self._costs.page or self._costs.window_page
        # A layer's keys in a block fill a granule, so that attention touches no more of those than it must.
        wanted = pages_a_block(page, pool, GRANULE * first.halves // first.page_bytes(PAGE_SIZE))
        possible = all(each == first for each in others) and pool * first.halves // first.page_bytes(1) < MOST_SLOTS
        wanted, smallest, less_largest = self._least([wanted * possible, page, -page])
        fixed = self.settings.adapter_memory or self.settings.kv_memory
        return 0 if fixed or smallest != -less_largest else wanted


class CpuPlan(MemoryPlan):
    """Takes a share of what the machine has available."""

    def __init__(self, settings: EngineSettings, decoder: Decoder, least: Least) -> None:
        super().__init__(settings, decoder, least)
        ranks, costs = settings.tensor_parallel, self._costs
        [share] = least([int(free_memory() * CPU_SHARE / ranks / settings.sharers) // MIB * MIB])
        adapters, kv = settings.adapter_memory or share, settings.kv_memory or min(share, self._useful)
        longest = min(self._context, kv // (costs.page or costs.window_page) * PAGE_SIZE)
        widest = max(math.prod(each.token) for each in decoder.states.values() if isinstance(each, PagedState))
        attention = working_bytes(longest, widest)
        if ranks * (adapters + kv + attention) > (total := total_memory()):
            raise ModelRejected(
                f"The server may use {total // MIB} MiB of memory, of which attention needs "
                f"{ranks * attention // MIB} to work in. Lower --adapter-memory or --kv-memory."
            )
        self.most = self._divide(adapters, kv)


def layer_costs(decoder: Decoder, context: int) -> Costs:
    """Windows get pages of their own only where a sequence can outgrow them."""
    paged = [each for each in decoder.states.values() if isinstance(each, PagedState)]
    window = max((each.window or 0 for each in paged), default=0)
    if window_reach(window) * PAGE_SIZE >= context:
        window = 0
    in_window = sum(each.page_bytes(PAGE_SIZE) for each in paged if window and each.window)
    state = sum(each.slot_bytes for each in decoder.states.values() if isinstance(each, RecurrentState))
    return Costs(sum(each.page_bytes(PAGE_SIZE) for each in paged) - in_window, window, in_window, state)
