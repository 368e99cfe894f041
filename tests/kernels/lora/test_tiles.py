"""The host's plans for the adapter kernels, on seeded random steps."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from loramux.kernels.lora import tiles
from loramux.kernels.lora.table import ALIGNMENT, RANK_STEP
from loramux.kernels.tuning.lora import LoraTiling

BASE = SimpleNamespace(offset=-1, rank=0)


def random_segments(seed):
    """Also each row's adapter, which is BASE for none."""
    rng, segments, by_row = random.Random(seed), [], []
    for n in range(rng.randint(1, 40)):
        rank, rows = rng.choice([0, 8, 8, 16, 16, 40, 64, 200]), rng.choice([1, 1, 1, 2, 9, 16, 17, 300])
        adapter = SimpleNamespace(offset=n * ALIGNMENT, rank=rank) if rank or rng.random() < 0.3 else None
        segments.append((len(by_row), len(by_row) + rows, adapter))
        by_row += [adapter or BASE] * rows
    return segments, by_row


def test_rows_have_room_for_the_sums_of_a_larger_rank_in_the_same_tile():
    segments = [(n, n + 1, SimpleNamespace(offset=n * ALIGNMENT, rank=rank)) for n, rank in enumerate((8, 16))]
    tiles.plan_tiles(segments, 4, LoraTiling(4, 16, {}, 64), out := np.zeros(256, np.int32))
    assert (out[tiles.TILES], out[tiles.STRIDE]) == (1, 16)


@pytest.mark.parametrize("seed", range(30))
def test_each_rank_of_each_row_has_exactly_one_slot(seed):
    (segments, by_row), (tile_rows, slots) = random_segments(seed), [(16, 32), (16, 64), (32, 64)][seed % 3]
    tiling = LoraTiling(len(by_row), tile_rows, {}, slots, prefill_rows=seed % 2 * 64)
    tokens, out = len(by_row) + 3, np.full(1 << 18, 99, np.int32)
    length = tiles.plan_tiles(segments, tokens, tiling, out)
    assert out[tiles.HEADER : tiles.HEADER + tokens].tolist() == [r.offset // ALIGNMENT for r in by_row] + [-1] * 3
    assert out[tiles.STRIDE] == max(adapter.rank for adapter in by_row)
    listed = out[tiles.HEADER + 2 * tokens : length].reshape(out[tiles.TILES], -1, tiles.GROUP_FIELDS)
    assert listed.shape[1] == 1 + slots // RANK_STEP
    marks = out[tiles.HEADER + tokens : tiles.HEADER + 2 * tokens]
    late = [(n >= out[tiles.EXPANDED], *tile[0, :2]) for n, tile in enumerate(listed)]
    assert all(is_late == (rows > tile_rows and by_row[first].rank <= 64) for is_late, first, rows in late)
    assert set(marks.nonzero()[0]) == {first + n for is_late, first, rows in late if is_late for n in range(rows)}
    ranks, covered = [[] for _ in by_row], []
    for (first, rows, share, passes), *groups in listed.tolist():
        assert 0 < rows <= (tiling.prefill_rows or tile_rows) and share < passes
        assert rows <= tile_rows or len({run.offset for run in by_row[first : first + rows]}) == 1
        covered += range(first, first + rows) if share == 0 else []
        for adapter, rank, low, high in groups:
            for row in range(first + low, first + high):
                assert adapter == by_row[row].offset // ALIGNMENT and high <= rows
                ranks[row].append(share * slots + rank)
    assert sorted(covered) == [row for row, run in enumerate(by_row) if run.offset >= 0]
    for run, found in zip(by_row, ranks, strict=True):
        assert sorted(rank for rank in found if rank < run.rank) == list(range(0, run.rank, RANK_STEP))
