"""Scheduling for data-parallel attention. A sequence's KV is all on one rank, its home, which its pages tell."""

from collections.abc import Iterable

from loramux.app.engine.pages import Pages
from loramux.app.engine.scheduler import Scheduler
from loramux.app.engine.sequence import Sequence
from loramux.app.messages import EngineSettings
from loramux.lora.pool import Pool


class HomePages(Pages):
    """Each rank's pages and prefix cache, numbered one rank after another. It offers and gives those of `home`."""

    def __init__(self, count: int, ranks: int) -> None:
        self.total = ranks * (count - 1)
        self.home = 0
        self._count = count
        self._ranks = [Pages(count) for _ in range(ranks)]

    @property
    def available(self) -> int:
        return self._ranks[self.home].available

    @property
    def used(self) -> int:
        return sum(each.used for each in self._ranks)

    def home_of(self, sequence: Sequence) -> int:
        return sequence.pages[0] // self._count

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """Chooses the home too: the rank with the most room, counting the pages that it need not compute."""
        keys = list(keys)
        found = [each.match(keys) for each in self._ranks]
        self.home = max(range(len(found)), key=lambda rank: self._ranks[rank].available + len(found[rank]))
        return [self.home * self._count + page for page in found[self.home]]

    def count_idle(self, pages: list[int]) -> int:
        return self._ranks[self.home].count_idle([page % self._count for page in pages])

    def share(self, pages: list[int]) -> None:
        self._ranks[self.home].share([page % self._count for page in pages])

    def take(self) -> int:
        return self.home * self._count + self._ranks[self.home].take()

    def publish(self, page: int, key: bytes) -> None:
        self._ranks[page // self._count].publish(page % self._count, key)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._ranks[page // self._count].release([page % self._count])


class HomeScheduler(Scheduler):
    pages: HomePages

    def __init__(
        self, settings: EngineSettings, pages: int, max_context: int, pool: Pool, short_context: int | None = None
    ) -> None:
        super().__init__(settings, pages, max_context, pool, short_context)
        self.pages = HomePages(pages, settings.tensor_parallel)

    def spare_page(self, sequence: Sequence) -> bool:
        self.pages.home = self.pages.home_of(sequence)
        return super().spare_page(sequence)

    def _headroom(self) -> int:
        return sum(self.pages.home_of(each) == self.pages.home for each in self.running.values())

    def _grow(self, sequence: Sequence) -> bool:
        """Only a sequence with the same home can make room."""
        pages = self.pages
        pages.home = pages.home_of(sequence)
        while not pages.available and sequence.computed != self._short_context:
            youngest = next(each for each in reversed(self.running.values()) if pages.home_of(each) == pages.home)
            self._preempt(youngest)
            if youngest is sequence:
                return False
        return super()._grow(sequence)
