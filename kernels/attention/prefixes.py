"""Finds the prefixes that a step's sequences share, from their page tables, and which of them are worth reading once.

Sorted by their page tables, the sequences that share a prefix lie side by side, and a longer prefix of some of them
lies within that range. So the common lengths of neighbours describe the whole tree of prefixes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.signedinteger]
FIRST_WIDTH = 128  # pages compared at first. Only the sequences that agree on all of them are compared further
WIDENING = 8


class SharedPrefix(NamedTuple):
    """The keys from `low` to `high`, which the sorted sequences from `first` to `end` all have in the same pages."""

    first: int
    end: int
    low: int
    high: int


def sort_by_pages(pages: Integers, starts: Integers, counts: Integers) -> tuple[Integers, Integers]:
    """An order of the tables `pages[start : start + count]`, and how many pages each has in common with the next."""
    order, common = np.arange(len(starts)), np.zeros(len(starts), np.int64)
    places, longest = order.copy(), int(counts.max())
    padded, width = np.concatenate([pages, np.zeros(longest, pages.dtype)]), min(FIRST_WIDTH, longest)
    while len(places):
        windows = np.ndarray((len(pages), width), pages.dtype, padded, strides=2 * padded.strides)
        tables = windows[starts[order[places]]]
        ranks = tables.view(f"V{tables.strides[0]}")[:, 0].argsort(kind="stable")
        order[places], tables = order[places[ranks]], tables[ranks]
        differ, own = tables[1:] != tables[:-1], counts[order[places]]
        agreed = np.minimum(np.where(differ.any(1), differ.argmax(1), width), np.minimum(own[1:], own[:-1]))
        common[places[:-1]] = agreed * (places[1:] == places[:-1] + 1)
        if width == longest:
            break
        undecided = common == width
        undecided[1:] |= undecided[:-1].copy()
        places, width = undecided.nonzero()[0], min(width * WIDENING, longest)
    return order, common


def choose_prefixes(common: Integers, ends: list[int], tile_tokens: int, tile_cost: int) -> list[SharedPrefix]:
    """The shared prefixes that save more keys than their tiles cost. One that does not is left to those within it.

    Sorted sequence n has `common[n]` keys in common with the next, and its rows lie from `ends[n]` to `ends[n + 1]`.
    Without sharing it is one tile of up to `tile_tokens` rows. A tile costs as much as reading `tile_cost` keys.
    """
    changes = np.flatnonzero(np.diff(common, prepend=0))
    chosen, spared = [], 0  # how many fewer tiles than sequences read the keys that come before the chosen prefixes
    enclosing = [(0, 0, 0)]  # each one's length, its first sequence, and `spared` before that
    for at, length in zip(changes.tolist(), common[changes].tolist(), strict=True):
        first, before = at, spared
        while length < enclosing[-1][0]:
            high, first, before = enclosing.pop()
            tiles = -(-(ends[at + 1] - ends[first]) // tile_tokens)
            fewer = at + 1 - first - (spared - before) - tiles
            if fewer * (high - max(length, enclosing[-1][0])) > tiles * tile_cost:
                chosen.append((first, at + 1, high))
                spared += fewer
        if length > enclosing[-1][0]:
            enclosing.append((length, first, before))
    prefixes: list[SharedPrefix] = []
    around: list[SharedPrefix] = []
    for first, end, high in reversed(chosen):  # each before those within it
        while around and first < around[-1].first:
            around.pop()
        around.append(SharedPrefix(first, end, around[-1].high if around else 0, high))
        prefixes.append(around[-1])
    return prefixes
