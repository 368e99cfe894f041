"""Keeps low-priority requests from filling host memory with their adapters.

A request holds its adapters there while it waits in the engine's queue, and one of low priority may wait for long.
Without a bound, others would find no room for theirs, and every loader busy.
"""

import asyncio
from collections import Counter
from contextlib import ExitStack

from loramux.app.api.serving.choice import Prompt
from loramux.app.api.serving.request import GenerationRequest

LOADS = 8  # at once: a third of the host tier's

NamedAdapters = tuple[tuple[str, float], ...]  # one, or a mix


class LowPriorityAdapters:
    """The adapters that low-priority requests hold. Further ones wait, in their order of arrival, for room."""

    def __init__(self, budget: int) -> None:
        self._budget = budget  # bytes
        self._users: Counter[NamedAdapters] = Counter()
        self._sizes: dict[NamedAdapters, int] = {}  # of those that have been loaded
        self._line, self._changed = asyncio.Lock(), asyncio.Event()

    async def reserve(self, requests: list[GenerationRequest], held: ExitStack) -> None:
        """Wait for room for all the adapters of one HTTP request at once. They count until `held` closes."""
        if not (wanted := {tuple(request.adapters) for request in requests if request.adapters}):
            return
        async with self._line:
            while not self._has_room(wanted):
                self._changed.clear()
                await self._changed.wait()
        self._users.update(wanted)
        held.callback(self._release, wanted)

    def loaded(self, requests: list[GenerationRequest], prompts: list[Prompt]) -> None:
        """Learn the sizes of what was reserved."""
        for request, prompt in zip(requests, prompts, strict=True):
            if prompt.adapter:
                self._sizes[tuple(request.adapters)] = prompt.adapter.size
        self._changed.set()

    def _has_room(self, wanted: set[NamedAdapters]) -> bool:
        """One that is not loaded yet is taken to be as large as the largest. A request alone always has room."""
        new = sum(each not in self._users for each in wanted)
        if not (new and self._users):
            return True
        loading, sizes = len(self._users) - len(self._sizes), self._sizes.values()
        return bool(sizes) and loading < LOADS and sum(sizes) + (loading + new) * max(sizes) <= self._budget

    def _release(self, wanted: set[NamedAdapters]) -> None:
        for each in wanted:
            self._users[each] -= 1
            if not self._users[each]:
                del self._users[each]
                self._sizes.pop(each, None)
        self._changed.set()
