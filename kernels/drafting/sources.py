"""The sources of draft tokens in Triton: n-grams of a text, and an adapter's memory.

Their references are `NgramSource` and `ReplyMemory`, in `app/engine/spec_decode/`. A thread block serves one sequence.
"""

import triton
import triton.language as tl

from loramux.kernels.drafting import constants

TEXT = tl.constexpr(1 << 15)  # the last tokens of a sequence that the device keeps, in a ring
BLOCK = tl.constexpr(1024)  # places that are compared at a time
NONE = tl.constexpr(-1)  # in place of a token
LONGEST_NGRAM = tl.constexpr(constants.LONGEST_NGRAM)
LEARNING, SUREST, DOUBT = map(tl.constexpr, (constants.LEARNING, constants.SUREST, constants.DOUBT))
LENGTHS, LONGEST_CONTEXT = tl.constexpr(constants.LENGTHS), tl.constexpr(constants.LONGEST_CONTEXT)
LEVELS = tl.constexpr(len(constants.LENGTHS))
CHECK, FIRST, SECOND, COUNTS, WORDS = map(
    tl.constexpr, (constants.CHECK, constants.FIRST, constants.SECOND, constants.COUNTS, constants.WORDS)
)
# A memory's keys are Python's hashes of tuples, which are xxHash's rounds with these numbers.
PRIME_1, PRIME_2, PRIME_5 = map(tl.constexpr, (11400714785074694791, 14029467366897019727, 2870177450012600261))
ENDING = tl.constexpr(PRIME_5.value ^ 3527539)


@triton.jit
def token_at(text: tl.tensor, place: tl.tensor, known: tl.tensor) -> tl.tensor:
    return tl.load(text + (place & (TEXT - 1)), known, NONE)


@triton.jit
def pick(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def search(
    text: tl.tensor, end: tl.tensor, copy: tl.tensor, low: tl.tensor, high: tl.tensor, copied: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The longest n-gram before `end` of the text that `copy` has between two places, and the place after it there.

    Of equals it takes the first from `copied` on, or else the last before it.
    """
    best = tl.zeros([BLOCK], tl.int32)
    for first in range(low + 1, high + 1, BLOCK):
        place = first + tl.arange(0, BLOCK)
        same, matched = place <= high, tl.zeros([BLOCK], tl.int32)
        for back in tl.static_range(1, LONGEST_NGRAM + 1):
            within = (place <= high) & (place - back >= low)
            same &= within & (token_at(copy, place - back, within) == token_at(text, end - back, end >= back))
            matched += same.to(tl.int32)
        rank = tl.where(place >= copied, 2 * TEXT + 1 - (place - low), place - low)
        best = tl.maximum(best, tl.where(matched > 0, matched * (4 * TEXT) + rank, 0))
    found = tl.max(best)
    offset = found % (4 * TEXT)
    return found // (4 * TEXT), low + tl.where(offset > TEXT, 2 * TEXT + 1 - offset, offset)


@triton.jit
def catch_up(
    text: tl.tensor, read: tl.tensor, length: tl.tensor, copy: tl.tensor, low: tl.tensor, size: tl.tensor,
    state: tl.tensor, record: tl.tensor, OWN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Take in the text's tokens from `read` on. Returns the match's length and place, `copied`, and the odds."""
    matched, place, copied = tl.load(state), tl.load(state + 1), tl.load(state + 2)
    odds = tl.load(record + tl.arange(0, 8))
    for n in range(length - read):
        position = read + n
        guessed = token_at(copy, place, (matched > 0) & (place < size))
        right = guessed == token_at(text, position, position >= 0)
        scored = (tl.arange(0, 8) == matched) & (guessed != NONE)
        odds = tl.where(scored, odds + LEARNING * (SUREST * right.to(tl.float32) - odds), odds)
        if right:
            place += 1
            copied = tl.where(matched == LONGEST_NGRAM, place, copied)
            matched = tl.minimum(matched + 1, LONGEST_NGRAM)
        else:
            matched, place = search(text, position + 1, copy, low, position if OWN else size - 1, copied)
    tl.debug_barrier()  # every warp has read the state
    tl.store(state, matched)
    tl.store(state + 1, place)
    tl.store(state + 2, copied)
    tl.store(record + tl.arange(0, 8), odds)
    return matched, place, copied, odds


@triton.jit
def _word(pairs: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, 2 * WORDS)[None, :] == index[:, None], pairs, 0), 1)


@triton.jit
def _odds_of(tokens: tl.tensor, among: tl.tensor, odds: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tokens[:, None] == among[None, :], odds[None, :], 0.0), 1)


@triton.jit
def recall(text: tl.tensor, end: tl.tensor, table: tl.tensor, slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What a memory expects after the text, and the odds. One without slots expects nothing.

    The table is in the host's memory, so all its contexts are read at once. The host may be writing to it meanwhile,
    which can only make the guess another of that memory's tokens.
    """
    level, length = tl.arange(0, 8), tl.zeros([8], tl.int32)
    for n in tl.static_range(LEVELS):
        length = tl.where(level == n, tl.minimum(LENGTHS[n], end), length)
    key = tl.full([8], PRIME_5, tl.uint64)
    for n in tl.static_range(LONGEST_CONTEXT):
        back = LONGEST_CONTEXT - n
        mixed = key + token_at(text, end - back, end >= back).to(tl.uint64) * tl.full([], PRIME_2, tl.uint64)
        key = tl.where(length >= back, ((mixed << 31) | (mixed >> 33)) * tl.full([], PRIME_1, tl.uint64), key)
    key += length.to(tl.uint64) ^ tl.full([], ENDING, tl.uint64)
    slot, check = key.to(tl.int32) & (slots - 1), (key >> 32).to(tl.int32)
    words = (slot // 2 * (2 * WORDS))[:, None] + tl.arange(0, 2 * WORDS)[None, :]
    pairs = tl.load(table + words, ((level < LEVELS) & (slots > 0))[:, None], 0)
    at = slot % 2 * WORDS
    at = tl.where((_word(pairs, at + CHECK) == check) & (_word(pairs, at + COUNTS) != 0), at, at ^ WORDS)
    counts, first, second = _word(pairs, at + COUNTS), _word(pairs, at + FIRST), _word(pairs, at + SECOND)
    known = level < tl.min(tl.where((_word(pairs, at + CHECK) == check) & (counts != 0), 8, level))
    share = 1 / ((counts & 0xFF) + DOUBT)
    longer = known[None, :] & (level[None, :] > level[:, None])
    share *= tl.exp(tl.sum(tl.where(longer, tl.log(DOUBT * share)[None, :], 0.0), 1))
    of_first = tl.where(known, (counts >> 8 & 0xFF) * share, 0.0)
    of_second = tl.where(known & (second != NONE), (counts >> 16 & 0xFF) * share, 0.0)
    for_first = tl.where(of_first > 0, _odds_of(first, first, of_first) + _odds_of(first, second, of_second), 0.0)
    for_second = tl.where(of_second > 0, _odds_of(second, first, of_first) + _odds_of(second, second, of_second), 0.0)
    odds, best = tl.max(tl.maximum(for_first, for_second), 0, return_indices=True)
    return tl.where(odds > 0, pick(tl.where(for_first >= for_second, first, second), best), NONE), odds
