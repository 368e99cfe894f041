"""Plans a step for the Triton attention kernel, as a list of items. This runs on the host, in numpy.

A *tile* is a few rows that read one range of keys: consecutive tokens of one sequence, or the tokens of several that
share a prefix. An *item* is a tile with a piece of its range, and is one thread block's work for each KV head. A row
that is in several items leaves a partial result for each, and a *merge* joins those.
"""

from typing import NamedTuple

import numpy as np

from loramux.kernels.attention.metadata import MOST_BEHIND, AttentionMetadata
from loramux.kernels.attention.prefixes import Integers, choose_prefixes, sort_by_pages
from loramux.kernels.tuning.attention import Balance

WHOLE = -1  # for an item's piece: it is its rows' only item, and writes their results itself


class Tiling(NamedTuple):
    """The kernel's sizes, which a plan must suit."""

    tokens: int  # of a tile
    keys: int  # an item starts at a multiple of this, which is one of the page size
    page_size: int
    window: int | None


class WorkList(NamedTuple):
    """Three tables, each with a row for each field and a column for each element."""

    items: Integers  # first entry, tokens, low key, high key, first page, piece. The longest first
    entries: Integers  # the tiles' tokens: row, position, sequence, and the slot of the first piece's partial result
    merges: Integers  # row, first slot, slots


def most_items(rows: int, balance: Balance | None) -> int:
    """For a step of so many rows, whatever its sequences are."""
    return rows + (_most_shared_tiles(rows) + balance.pieces if balance else 0)


def _most_shared_tiles(rows: int) -> int:
    return rows // 2 + rows // 16


def plan_work(metadata: AttentionMetadata, tiling: Tiling, balance: Balance | None) -> WorkList:
    """Without `balance`, each row is in one item, whose keys start at a multiple of `tiling.keys` in its sequence."""
    new, first_pages, highs = metadata.new_tokens, metadata.page_starts[:-1], metadata.lengths
    sizes, lows, ends = new, np.zeros(len(new), np.int32), new.cumsum()
    if not balance:  # count keys from the sequence's true start, as if all its pages were listed
        lows += metadata.skipped
        highs, first_pages = highs + lows, first_pages - lows // tiling.page_size
    rows, owners = np.arange(ends[-1]), np.arange(len(new)).repeat(new)
    positions = rows + (highs - ends)[owners]

    # A run is the entries that read one range of keys: first each sequence's own, and then each shared prefix's.
    if balance and (shared := _share(metadata, tiling, balance)):
        rows = np.concatenate([rows, shared.rows])
        sizes, lows = np.concatenate([new, shared.sizes]), np.concatenate([shared.covered, shared.lows])
        highs, positions, owners = np.concatenate([highs, shared.highs]), positions[rows], owners[rows]

    run, nth = spread(-(-sizes // tiling.tokens))
    tokens = np.minimum(sizes[run] - nth * tiling.tokens, tiling.tokens)
    entry = tokens.cumsum() - tokens
    low, high = lows[run], np.minimum(highs[run], np.maximum.reduceat(positions, entry) + 1)
    if tiling.window:
        lowest = np.minimum.reduceat(positions, entry) - (0 if metadata.behind is None else MOST_BEHIND)
        low = np.minimum(np.maximum(low, (lowest + 1 - tiling.window) // tiling.keys * tiling.keys), high)
    items = np.array([entry, tokens, low, high, first_pages[owners[entry]], np.full_like(entry, WHOLE)])
    entries, merges = np.array([rows, positions, owners, rows]), np.zeros((3, 0), np.int32)
    if balance:
        items, merges = _split(items, entries, tiling, balance)
    return WorkList(items[:, (items[2] - items[3]).argsort()], entries, merges)


def spread(counts: Integers) -> tuple[Integers, Integers]:
    """For each of the `counts.sum()` parts: whose it is, and which of that one's."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class _SharedRuns(NamedTuple):
    rows: Integers  # of all runs, one after another
    sizes: Integers
    lows: Integers
    highs: Integers
    covered: Integers  # for each sequence, the keys that the runs read for it


def _share(metadata: AttentionMetadata, tiling: Tiling, balance: Balance) -> _SharedRuns | None:
    """A run for each prefix that is worth sharing. A sequence that fills a tile by itself gains nothing."""
    new, pages = metadata.new_tokens, metadata.host_pages
    if pages is None:
        return None
    counts = (metadata.lengths - new) // tiling.page_size
    able = ((new < tiling.tokens) & (counts * tiling.page_size >= tiling.keys)).nonzero()[0]
    starts = metadata.page_starts[able]
    if len(set(pages[starts].tolist())) == len(able):
        return None
    order, common = sort_by_pages(pages, starts, counts[able])
    common, able = common * tiling.page_size // tiling.keys * tiling.keys, able[order]
    member, nth = spread(new[able])
    rows, ends = (new.cumsum() - new)[able][member] + nth, [0, *new[able].cumsum().tolist()]
    cost, most_tiles = balance.tile_cost, _most_shared_tiles(int(new.sum()))
    while prefixes := choose_prefixes(common, ends, tiling.tokens, cost):
        runs = [rows[ends[first] : ends[end]] for first, end, _, _ in prefixes]
        sizes = np.array([len(run) for run in runs])
        fits = 2 * (sizes.sum() + balance.pieces * tiling.tokens) <= balance.partials
        if fits and (-(-sizes // tiling.tokens)).sum() <= most_tiles:
            covered = np.zeros_like(new)
            for first, end, _, high in prefixes:
                covered[able[first:end]] = high
            _, _, lows, highs = np.array(prefixes).T
            return _SharedRuns(np.concatenate(runs), sizes, lows, highs, covered)
        cost = 2 * cost + 1  # deep nesting: the prefixes that save the least give way
    return None


def _split(tiles: Integers, entries: Integers, tiling: Tiling, balance: Balance) -> tuple[Integers, Integers]:
    """Cut the tiles that have more than their share of the keys. Returns items and merges, and fills in the slots."""
    entry, tokens, low, high = tiles[:4]
    lengths, rows = high - low, entries[0]
    share = -(-(int(lengths.sum()) + balance.item_cost * len(lengths)) // balance.pieces)
    longest = -(-np.maximum(balance.shortest + balance.token_cost * tokens, share) // tiling.keys) * tiling.keys
    pieces = np.maximum(-(-lengths // longest), 1)
    if pieces.max() == 1 and rows.max() == len(rows) - 1:
        return tiles, np.zeros((3, 0), np.int32)
    own = pieces.repeat(tokens)
    parts = np.bincount(rows, own).astype(np.int64)
    own *= parts[rows] > 1
    by_row = rows.argsort(kind="stable")
    entries[3, by_row] = own[by_row].cumsum() - own[by_row]
    merged = (parts > 1).nonzero()[0]
    merges = np.array([merged, parts[merged].cumsum() - parts[merged], parts[merged]])

    tile, nth = spread(pieces)
    items, step = tiles[:, tile], longest[tile]  # a tile's last piece is short, and fills a gap at the launch's end
    items[2] += nth * step
    items[3] = np.minimum(items[2] + step, items[3])
    items[5] = np.where(own[entry][tile], nth, WHOLE)
    return items, merges
