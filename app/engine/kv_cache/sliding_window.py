"""Pages for the layers with a sliding window. A sequence gives them up as it moves on."""

from array import array

from loramux.app.engine.kv_cache.page_pool import PagePool
from loramux.app.engine.sequence import Sequence
from loramux.app.engine.span import PAGE_SIZE, pages_for, window_reach


class SlidingWindowManager:
    """Gives sequences their window pages, which have the keys of the full pages.

    Of those that are given up, the ones before a mark are kept longest.
    """

    def __init__(self, pool: PagePool, window: int) -> None:
        self.pool = pool
        self._window = window

    def resumable(self, keys: list[bytes], count: int) -> int:
        """The most pages, up to `count`, whose last window is cached."""
        for index in reversed(range(count)):
            if index < self._first(count * PAGE_SIZE):
                break
            if keys[index] not in self.pool:
                count = index
        return count

    def fits(self, keys: list[bytes], missing: int, spare: int) -> bool:
        cached = self.pool.match(self._in_window(keys))
        needed = min(missing, window_reach(self._window) - len(cached))
        return needed + self.pool.count_idle(cached) + spare + self.pool.promised <= self.pool.available

    def admit(self, sequence: Sequence, keys: list[bytes]) -> None:
        cached = self.pool.claim(self._in_window(keys))
        sequence.passed = len(keys) - len(cached)
        sequence.window_pages = array("i", [0] * sequence.passed + cached)

    def grow(self, sequence: Sequence) -> bool:
        if not self.pool.available:
            return False
        sequence.window_pages.append(self.pool.take())
        return True

    def chunk(self, sequence: Sequence, end: int) -> int:
        """A chunk holds pages for all its tokens while it runs, so it is as long as there is room for."""
        while len(sequence.window_pages) < pages_for(end) and self.grow(sequence):
            pass
        return min(end, len(sequence.window_pages) * PAGE_SIZE)

    def trim(self, sequence: Sequence) -> None:
        """The last token that the host has seen may run again, so its window stays."""
        first = self._first(min(sequence.computed, len(sequence.tokens) - 1))
        marked = [range(self._first(mark), mark // PAGE_SIZE + 1) for mark in sequence.marks]
        for index in range(sequence.passed, first):
            self.pool.release([sequence.window_pages[index]], soon=not any(index in each for each in marked))
        sequence.passed = max(sequence.passed, first)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.window_pages[sequence.passed :]))
        sequence.window_pages = array("i")

    def _in_window(self, keys: list[bytes]) -> list[bytes]:
        return keys[self._first(len(keys) * PAGE_SIZE) :]

    def _first(self, position: int) -> int:
        """The first of a sequence's pages that the token at that position reads."""
        return max(position - self._window + 1, 0) // PAGE_SIZE
