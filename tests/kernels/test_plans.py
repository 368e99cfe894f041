"""The host's plans for the adapter kernels, on seeded random steps."""

import random

import numpy as np
import pytest

from loramux.kernels import tiles
from loramux.kernels.fused import work
from loramux.kernels.table import ALIGNMENT, RANK_STEP
from loramux.kernels.tuning import Tiling


def random_runs(seed):
    rng, runs = random.Random(seed), []
    for n in range(rng.randint(1, 40)):
        rank, rows = rng.choice([0, 8, 8, 16, 16, 40, 64, 200]), rng.choice([1, 1, 1, 2, 9, 16, 17, 300])
        runs.append(tiles.Run(rows, n * ALIGNMENT if rank or rng.random() < 0.3 else -1, rank, 3 * rank))
    return runs, [run for run in runs for _ in range(run.rows)]


@pytest.mark.parametrize("seed", range(30))
def test_each_rank_of_each_row_has_exactly_one_slot(seed):
    (runs, by_row), (tile_rows, slots) = random_runs(seed), [(16, 32), (16, 64), (32, 64)][seed % 3]
    tiling = Tiling(len(by_row), tile_rows, {}, slots, tall_rows=seed % 2 * 64)
    tokens, out = len(by_row) + 3, np.full(1 << 18, 99, np.int32)
    length = tiles.plan_tiles(runs, tokens, tiling, out)
    assert out[tiles.HEADER : tiles.HEADER + tokens].tolist() == [r.offset // ALIGNMENT for r in by_row] + [-1] * 3
    listed = out[tiles.HEADER + 2 * tokens : length].reshape(out[tiles.TILES], -1, tiles.GROUP_FIELDS)
    assert listed.shape[1] == 1 + slots // RANK_STEP
    marks = out[tiles.HEADER + tokens : tiles.HEADER + 2 * tokens]
    late = [(n >= out[tiles.EXPANDED], *tile[0, :2]) for n, tile in enumerate(listed)]
    assert all(is_late == (rows > tile_rows and by_row[first].rank <= 64) for is_late, first, rows in late)
    assert set(marks.nonzero()[0]) == {first + n for is_late, first, rows in late if is_late for n in range(rows)}
    ranks, covered = [[] for _ in by_row], []
    for (first, rows, share, passes), *groups in listed.tolist():
        assert 0 < rows <= (tiling.tall_rows or tile_rows) and share < passes
        assert rows <= tile_rows or len({run.offset for run in by_row[first : first + rows]}) == 1
        covered += range(first, first + rows) if share == 0 else []
        for adapter, rank, low, high in groups:
            for row in range(first + low, first + high):
                assert adapter == by_row[row].offset // ALIGNMENT and high <= rows
                ranks[row].append(share * slots + rank)
    assert sorted(covered) == [row for row, run in enumerate(by_row) if run.offset >= 0]
    for run, found in zip(by_row, ranks, strict=True):
        assert sorted(rank for rank in found if rank < run.rank) == list(range(0, run.rank, RANK_STEP))


@pytest.mark.parametrize("seed", range(30))
def test_fused_items_cover_the_rows_and_stay_in_the_scratch(seed):
    runs, by_row = random_runs(seed)
    scratch, out = (2 + seed) * len(by_row) * max(run.width for run in runs) + 2, np.zeros(1 << 16, np.int32)
    items = out[: work.plan_work(runs, 64, 500, scratch, out)].reshape(-1, work.ITEM_FIELDS).tolist()
    row = used = 0
    while items:
        adapter, first, rows, _, parts, start, width, _ = items[0]
        assert [item[work.PART] for item in items[:parts]] == list(range(parts)) and parts <= work.MAX_PARTS
        assert (first, start) == (row, used)
        assert {(run.offset // ALIGNMENT, run.width) for run in by_row[row : row + rows]} == {(adapter, width)}
        row, used, items = row + rows, used + (parts + 1) * rows * width, items[parts:]
    assert row == len(by_row) and used <= scratch
