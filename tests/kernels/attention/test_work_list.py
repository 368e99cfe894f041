"""Whatever the step, its work list has each row read each of its keys once, in the right page, and fits the grid."""

import random

import numpy as np
import pytest
import torch

from loramux.app.doctor.checks.random_steps import PAGE, paged_step
from loramux.kernels.attention import prefixes
from loramux.kernels.attention.handover import first_rows, rows_to_keep
from loramux.kernels.attention.metadata import MOST_BEHIND, AttentionShape
from loramux.kernels.attention.work_list import WHOLE, Tiling, most_items, plan_work
from loramux.kernels.tuning.attention import Balance
from tests.support.kernels.attention_steps import random_sequences

CPU = torch.device("cpu")
TILING, BALANCE = Tiling(16, 32, PAGE, None), Balance(49, 48, 96, 128, 12, 20_000)
LLAMA = AttentionShape(32, 8, 128, None, 1.0, torch.bfloat16, torch.bfloat16)


def keys_read(sequences):
    items = plan_work(paged_step(sequences, CPU), TILING, BALANCE).items
    return items[3] - items[2]


@pytest.mark.parametrize("seed", range(60))
def test_each_row_reads_each_of_its_keys_once(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(prefixes, "FIRST_WIDTH", rng.choice([1, 4, 128]))
    step = paged_step(random_sequences(rng, rng.choice([1, 5, 40]), 900), CPU)
    if seed % 3 == 0:  # the prefix cache can give two sequences the same page after different ones
        step.host_pages[rng.randrange(len(step.host_pages))] = 1 << 20
    slack = rng.choice([0, MOST_BEHIND])
    step = step._replace(behind=torch.zeros(40) if slack else None)
    tiling = Tiling(rng.choice([1, 4, 9, 16]), rng.choice([32, 64]), PAGE, rng.choice([None, None, 50, 400]))
    pieces = rng.choice([1, 8, 50])
    room = 4 * pieces * tiling.tokens + rng.choice([0, 10_000])
    balance = Balance(pieces, rng.choice([1, 100]), *rng.choices([0, 100], k=2), 4, room) if seed % 7 else None
    items, entries, merges = plan_work(step, tiling, balance)

    rows = int(step.new_tokens.sum())
    seen, slots = np.zeros((rows, step.lengths.max()), int), [[] for _ in range(rows)]
    for first, tokens, low, high, first_page, piece in items.T:
        assert 0 < tokens <= tiling.tokens and low <= high
        keys = np.arange(low // tiling.keys * tiling.keys, high)  # as the kernel takes them
        assert tiling.window or low % tiling.keys == 0
        for row, position, sequence, slot in entries.T[first : first + tokens]:
            last = step.new_tokens[: sequence + 1].sum() - 1
            assert step.lengths[sequence] - 1 - position == last - row < step.new_tokens[sequence]
            read = np.arange(low, high)
            own = step.page_starts[sequence] + read // PAGE
            assert (step.host_pages[first_page + read // PAGE] == step.host_pages[own]).all()
            assert high % tiling.keys == 0 or high > position, "the kernel would weigh keys that it has not read"
            seen[row, keys if balance and low < high else read] += 1
            slots[row].append(WHOLE if piece == WHOLE else slot + piece)
    for row, position in entries[:2, :rows].T:
        assert (seen[row, max(position - slack + 1 - (tiling.window or 1000), 0) : position + 1] == 1).all()
    merged = {row: [*range(first, first + count)] for row, first, count in merges.T}
    assert [sorted(each) for each in slots] == [merged.get(row, [WHOLE]) for row in range(rows)]
    taken = [slot for each in merged.values() for slot in each]
    assert len(set(taken)) == len(taken) and max(taken, default=0) < room
    assert len(items.T) <= most_items(rows, balance) and len(entries.T) <= rows + room
    assert balance or not merged


def test_deep_nesting_fits_the_grid():
    ends = [512 * n for n in range(1, 40)]
    sequences = [(1, ends[n] + 5, *ends[: n + 1]) for n in range(39)]
    read = keys_read(sequences)
    assert len(read) <= most_items(39, BALANCE)
    assert read.sum() < sum(each[1] for each in sequences) / 4


def test_each_group_reads_its_prefix_once():
    assert keys_read([(1, 4200, 4096 + n % 8) for n in range(64)]).sum() == 8 * 4096 + 64 * 104


def test_a_prefix_that_all_groups_share_is_read_once_for_each_full_tile():
    sequences = [(1, 3080, 2048, 3072 + n % 16) for n in range(64)]
    assert keys_read(sequences).sum() == 4 * 2048 + 16 * 1024 + 64 * 8


def test_a_prefix_that_saves_less_than_it_costs_is_not_shared():
    assert keys_read([(1, 70, 64 + n // 2) for n in range(16)]).sum() == 70 * 16


def test_long_sequences_are_split_and_short_ones_are_not():
    read = keys_read([(1, 24_000), *[(1, 601)] * 31])
    assert (read == 601).sum() == 31 and read.max() < 1.5 * read.sum() / BALANCE.pieces


@pytest.mark.parametrize(
    ("prompts", "given"),
    [
        ([(4096, 8192)] * 2, 8192),
        ([(200, 200)], 0),  # hides behind the decoding rows
        ([(128, 4224)], 0),  # would keep a quarter of the SMs busy
        ([(1024, 20_000)], 1024),
        ([(600, 20_000)], 512),  # one wave
    ],
)
def test_flash_attention_gets_the_rows_that_fill_the_card(prompts, given):
    step = paged_step([(1, 600)] * 32 + prompts, CPU)
    assert step.new_tokens.sum() - rows_to_keep(step, LLAMA, 132) == given


def test_a_steps_first_rows_keep_their_positions():
    step = paged_step([(1, 9), (40, 100), (7, 7)], CPU)
    kept = [first_rows(step, rows) for rows in (1, 11, 41)]
    assert [(each.new_tokens.tolist(), each.lengths.tolist()) for each in kept] == [
        ([1], [9]),
        ([1, 10], [9, 70]),
        ([1, 40], [9, 100]),
    ]
