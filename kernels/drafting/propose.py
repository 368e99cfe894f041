"""Makes each sequence's draft on the device, right after its tokens are drawn, so the next step need not wait for it.

Its reference is `Proposer` (`app/engine/spec_decode/proposer.py`). A thread block serves one sequence.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.drafting import constants
from loramux.kernels.drafting.sources import (
    BLOCK,
    LONGEST_NGRAM,
    NONE,
    SUREST,
    TEXT,
    catch_up,
    pick,
    recall,
    search,
    token_at,
)

MOST = tl.constexpr(16)  # tokens of a draft
NEARBY = tl.constexpr(constants.NEARBY)
BENEFIT, FADING = tl.constexpr(constants.BENEFIT), tl.constexpr(constants.FADING)
FIRST_ODDS = tl.constexpr(constants.FIRST_ODDS)

# What the host says of each sequence, as int64. From SENT_AT on, `sent` has the last SENT of its KNOWN tokens. One that
# is NEW to its request slot has its prediction there next. TABLE is the address of its memory, which has TABLE_SLOTS.
SLOT, NEW, KNOWN, SENT, SENT_AT, PREDICTED, TABLE, TABLE_SLOTS = map(tl.constexpr, range(8))
FIELDS = tl.constexpr(8)
# A request slot's state: tokens taken in, how often its memory was last asked, each n-gram source's three numbers, and
# for each time, the memory's answer and the draft's token. Its record has each n-gram source's odds, the memory's odds,
# and how many of its guesses were right and expected to be.
READ, ASKED, OWN, OTHER, RECALLED, DRAFTED, STATE = map(tl.constexpr, (0, 1, 2, 5, 16, 32, 48))
OWN_ODDS, OTHER_ODDS, RECALLED_ODDS, RIGHT, EXPECTED, RECORD = map(tl.constexpr, (0, 8, 16, 32, 33, 48))


class ProposerState(NamedTuple):
    """What the kernel keeps for each request slot."""

    texts: Tensor  # [slots, 2, TEXT] int32: the sequence's own, and its prediction
    states: Tensor
    records: Tensor

    @classmethod
    def new(cls, slots: int, device: torch.device) -> "ProposerState":
        texts = torch.zeros(slots, 2, TEXT.value, dtype=torch.int32, device=device)
        return cls(texts, texts.new_zeros(slots, STATE.value), torch.zeros(slots, RECORD.value, device=device))


def propose(
    state: ProposerState, asked: Tensor, sent: Tensor, drawn: Tensor, gained: Tensor,
    given: tuple[Tensor, Tensor] | None, depth: int, least: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Each draft's tokens and odds [sequences, depth], which are 0 past its end, and its bits of predicted tokens.

    A sequence has just gone on with the first 1 + gained [sequences] of drawn [sequences, any], both int64.
    `given` has a grammar's or a head's run for each, [sequences, depth]: int64 tokens and then -1, and their odds.
    """
    tokens, predicted = drawn.new_zeros(len(drawn), depth), torch.empty_like(gained)
    odds = torch.zeros_like(tokens, dtype=torch.float32)
    propose_kernel[(len(drawn),)](
        *state, asked, sent, drawn, gained, *(given or (tokens, odds)), tokens, odds, predicted,
        drawn.shape[1], depth, int(given is not None), least,
    )  # fmt: skip
    return tokens, odds, predicted


@triton.jit
def _store_text(text: tl.tensor, start: tl.tensor, tokens: tl.tensor, count: tl.tensor) -> None:
    for first in range(0, count, BLOCK):
        n = first + tl.arange(0, BLOCK)
        tl.store(text + ((start + n) & (TEXT - 1)), tl.load(tokens + n, n < count).to(tl.int32), n < count)


@triton.jit
def _begin(state: tl.tensor, record: tl.tensor, length: tl.tensor) -> None:
    """A reply is taken to begin as its prediction does."""
    n, odds = tl.arange(0, 16), tl.zeros([16], tl.float32)
    for matched in tl.static_range(LONGEST_NGRAM + 1):
        odds = tl.where(n % 8 == matched, FIRST_ODDS[matched], odds)
    tl.store(state + n, tl.where(n == READ, length - 1, tl.where(n == OTHER, LONGEST_NGRAM, 0)))
    tl.store(record + n, odds)
    tl.store(record + RIGHT + tl.arange(0, 2), 0.0)


@triton.jit
def _trust(text: tl.tensor, length: tl.tensor, state: tl.tensor, record: tl.tensor) -> tl.tensor:
    """As `MemorySource`: score the memory's last guesses, and return what its odds are scaled by."""
    right, expected, start = tl.load(record + RIGHT), tl.load(record + EXPECTED), tl.load(state + READ)
    going = length - start < TEXT
    for n in range(tl.minimum(tl.load(state + ASKED), length - start)):
        token, recalled = token_at(text, start + n, going), tl.load(state + RECALLED + n)
        scored = going & (recalled != NONE)
        right = tl.where(scored, FADING * right + (recalled == token).to(tl.float32), right)
        expected = tl.where(scored, FADING * expected + tl.load(record + RECALLED_ODDS + n), expected)
        going &= token == tl.load(state + DRAFTED + n)
    tl.debug_barrier()  # every warp has read the record
    tl.store(record + RIGHT, right)
    tl.store(record + EXPECTED, expected)
    return (right + BENEFIT) / (expected + BENEFIT)


@triton.jit
def _by_source(own: tl.tensor, other: tl.tensor, recalled: tl.tensor, given: tl.tensor) -> tl.tensor:
    n = tl.arange(0, 4)
    return tl.where(n < 2, tl.where(n == 0, own, other), tl.where(n == 2, recalled, given))


@triton.jit(do_not_specialize=["width", "depth", "has_given"], do_not_specialize_on_alignment=["drawn", "gained"])
def propose_kernel(
    texts: tl.tensor, states: tl.tensor, records: tl.tensor, asked: tl.tensor, sent: tl.tensor, drawn: tl.tensor,
    gained: tl.tensor, given: tl.tensor, given_odds: tl.tensor, tokens: tl.tensor, odds: tl.tensor,
    predicted: tl.tensor, width: tl.tensor, depth: tl.tensor, has_given: tl.tensor, least: float,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    asked += row * FIELDS
    slot, table = tl.load(asked + SLOT), tl.load(asked + TABLE).to(tl.pointer_type(tl.int32))
    known, count = tl.load(asked + KNOWN).to(tl.int32), tl.load(asked + SENT).to(tl.int32)
    size, table_slots = tl.load(asked + PREDICTED).to(tl.int32), tl.load(asked + TABLE_SLOTS).to(tl.int32)
    text, state, record = texts + slot * (2 * TEXT), states + slot * STATE, records + slot * RECORD
    prediction, length = text + TEXT, known + 1 + tl.load(gained + row).to(tl.int32)
    sent += tl.load(asked + SENT_AT)
    _store_text(text, known - count, sent, count)
    if tl.load(asked + NEW) != 0:
        _store_text(prediction, 0, sent + count, size)
        _begin(state, record, length)
    tl.debug_barrier()  # the ring's new tokens replace its oldest
    _store_text(text, known, drawn + row * width, length - known)
    tl.debug_barrier()

    read, low = tl.maximum(tl.load(state + READ), length - MOST - 1), tl.maximum(length + MOST - TEXT, 0)
    trust = _trust(text, length, state, record)
    own_matched, own_place, own_copied, own_odds = catch_up(
        text, read, length, text, low, length, state + OWN, record + OWN_ODDS, True
    )
    other_matched, other_place, other_copied, other_odds = catch_up(
        text, read, length, prediction, low * 0, size, state + OTHER, record + OTHER_ODDS, False
    )

    n, bits, so_far, on_run = row * 0, row * 0, tl.full([], 1.0, tl.float32), has_given != 0
    while (n < depth) & (so_far > least):
        end = length + n
        own = token_at(text, own_place, own_matched > 0)
        other = token_at(prediction, other_place, (other_matched > 0) & (other_place < size))
        recalled, recalled_odds = recall(text, end, table, table_slots)
        offered = tl.load(given + row * depth + n, on_run, NONE).to(tl.int32)
        offered_odds = tl.load(given_odds + row * depth + n, on_run, 0.0)
        guesses, trusted = _by_source(own, other, recalled, offered), tl.minimum(recalled_odds * trust, SUREST)
        each = _by_source(pick(own_odds, own_matched), pick(other_odds, other_matched), trusted, offered_odds)
        each = tl.where(guesses != NONE, each / (1 - each), 0.0)
        votes = tl.sum(tl.where(guesses[:, None] == guesses[None, :], each[None, :], 0.0), 1)
        most, winner = tl.max(votes, 0, return_indices=True)
        token = pick(guesses, winner)
        so_far *= most / (1 + tl.sum(each))
        tl.store(state + RECALLED + n, recalled)
        tl.store(state + DRAFTED + n, token)
        tl.store(record + RECALLED_ODDS + n, recalled_odds)
        if so_far > least:
            tl.store(tokens + row * depth + n, token.to(tl.int64))
            tl.store(odds + row * depth + n, so_far)
            tl.store(text + (end & (TEXT - 1)), token)
            bits |= (token == other).to(tl.int32) << n
            on_run &= token == offered
            tl.debug_barrier()
            if token == own:
                own_matched, own_place = tl.minimum(own_matched + 1, LONGEST_NGRAM), own_place + 1
            elif n + 1 < depth:
                own_matched, own_place = search(text, end + 1, text, tl.maximum(length - NEARBY, 0), length, own_copied)
            if token == other:
                other_matched, other_place = tl.minimum(other_matched + 1, LONGEST_NGRAM), other_place + 1
            elif (n + 1 < depth) & (size > 0):
                near = tl.maximum(other_copied - NEARBY // 2, 0)
                far = tl.minimum(near + NEARBY, size)
                other_matched, other_place = search(text, end + 1, prediction, near, far, other_copied)
        n += 1
    tl.store(state + READ, length)
    tl.store(state + ASKED, n)
    tl.store(predicted + row, bits.to(tl.int64))
