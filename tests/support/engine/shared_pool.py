"""The scheduler's simulation on a shared pool, with the real buffer: each token's KV is eight bytes of it."""

import torch

from loramux.app.engine.kv_cache.budget import Costs, join
from loramux.app.engine.runner.device_memory import DeviceMemory
from loramux.app.engine.runner.kv_memory import KVMemory
from loramux.app.engine.scheduler.scheduler import Scheduler
from loramux.app.engine.span import PAGE_SIZE
from loramux.base_model.layers.kv_cache import PagedState
from loramux.lora.memory.pool import Arena
from tests.support.engine.scheduling import Simulation

LAYERS = 2
PAGE_BYTES = LAYERS * 2 * PAGE_SIZE * 8


class PooledKV:
    """Stands in for the simulation's dictionary of slots. Each half of each layer holds a variant of the value."""

    def __init__(self, ranks, window):
        self._ranks, self._window = ranks, window
        self._halves = [[half.numpy() for cache in kv.paged.values() for half in cache] for kv in ranks]

    def __getitem__(self, slot):
        [value] = {int(half[at]) ^ n for n, half, at in self._cells(slot)}
        return value

    def __ior__(self, written):
        for slot, value in written.items():
            for n, half, at in self._cells(slot):
                half[at] = value ^ n
        return self

    def _cells(self, slot):
        rank, page, offset = slot
        [place] = self._ranks[rank].places([page], self._window)
        return [(n, half, (place, offset, 0)) for n, half in enumerate(self._halves[rank])]


class SharedSimulation(Simulation):
    """`room` is the adapters' share, and `pages` or else `window_pages` what that leaves."""

    def __init__(self, shelf, room, block_pages=1, max_context=None, **options):
        super().__init__(shelf, room, **options)
        own, rounded = self.budget, -(-room // (block_pages * PAGE_BYTES)) * block_pages * PAGE_BYTES
        own = own._replace(
            max_context=max_context or own.max_context, adapter_bytes=rounded + (block_pages - 1) * PAGE_BYTES
        )
        self.budget = budget = join(own, Costs(PAGE_BYTES), block_pages)
        self.scheduler = Scheduler(self.settings, budget)
        self.batch, self.resizes, windowed = self.scheduler.batch, [], not budget.pages
        states = dict.fromkeys(range(LAYERS), PagedState(2, (1,), torch.int64, budget.window if windowed else None))
        self.memory = DeviceMemory()
        self.ranks = [KVMemory(states, budget, self.memory, n) for n in range(len(self.batch.kv_caches))]
        for each in self.ranks:
            each.commit(budget)
        self.pool = shelf.pool(None, Arena(self.ranks[0].arena.data, self.resize))
        setattr(self, "window_kv" if windowed else "kv", PooledKV(self.ranks, windowed))

    def resize(self, op):
        self.resizes.append(op.size)
        assert all(each.offset + each.size <= op.size for each in self.pool._residents.values())
        for each in self.ranks:
            each.resize(op)

    def sleep(self):
        """As the engine does: the step in flight ends first, and the memory's contents are lost."""
        if self.flight:
            self.scheduler.update(self.flight)
            self.flight = None
        self.scheduler.sleep(self.now)
        self.step()
        self.memory.release(["kv_cache"])
        self.states.clear()
