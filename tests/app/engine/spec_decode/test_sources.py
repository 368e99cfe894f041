"""Each source of draft tokens on its own, with no model."""

import random
from array import array
from collections import Counter

from loramux.app.engine.spec_decode import reply_memory
from loramux.app.engine.spec_decode.given_source import GivenSource
from loramux.app.engine.spec_decode.memory_source import MemorySource
from loramux.app.engine.spec_decode.ngram_source import NgramSource
from loramux.app.engine.spec_decode.reply_memory import ReplyMemory
from loramux.app.engine.spec_decode.source import Guess


def memory_of(*replies):
    memory = ReplyMemory()
    for reply in replies:
        memory.learn(array("i", [0] * 16 + list(reply)), 16, 16 + len(reply))
    return memory


def draft(source, count):
    drafted = []
    while len(drafted) < count and (guess := source.guess(drafted)):
        assert 0 < guess.odds < 1
        drafted.append(guess.token)
    return drafted


def test_a_memory_guesses_the_most_frequent_token_with_its_share_as_the_odds():
    rng = random.Random(0)
    for _ in range(30):
        tokens = rng.choices([7, 8, 9, 200_000], weights=rng.sample([14, 3, 2, 1], 4), k=60)
        [(commonest, times)] = Counter(tokens).most_common(1)
        guess = memory_of(*([1, 2, token] for token in tokens)).guess((5, 1, 2))
        assert guess.token == commonest and abs(guess.odds - times / 60) < 0.1


def test_a_longer_match_outweighs_a_more_frequent_one():
    memory = memory_of(*[[n, 4, 5] for n in range(100, 120)], *[[1, 2, 3, 4, 6]] * 2)
    assert [memory.guess(before).token for before in [(99, 4), (1, 2, 3, 4)]] == [5, 6]
    assert memory.guess((4, 99)) is None


def test_a_memory_follows_a_change_of_habit():
    assert memory_of(*[[1, 2, 3]] * 1000, *[[1, 2, 4]] * 50).guess((1, 2)).token == 4


def test_a_full_memory_keeps_what_is_frequent_and_takes_what_is_new(monkeypatch):
    monkeypatch.setattr(reply_memory, "SLOTS", 1024)
    rng, habit, once, last = random.Random(0), range(1, 21), range(31, 51), range(61, 81)
    noise = [rng.choices(range(100, 50_000), k=30) for _ in range(200)]
    memory = memory_of(once, *(reply for each in noise for reply in (habit, each)), last)

    def known(reply):
        guesses = [memory.guess(tuple(reply[:n])) for n in range(1, 20)]
        return sum(guess is not None and guess.token == token for guess, token in zip(guesses, reply[1:], strict=True))

    assert (known(habit), known(once)) == (19, 0) and known(last) > 14


def test_a_sequence_stops_trusting_a_memory_that_misleads_it_and_outlives_it():
    memories, tokens = {3: memory_of(*[[1, 2]] * 30)}, array("i", [1])
    source = MemorySource(tokens, memories, 3)
    assert source.guess([]).odds > 0.9
    for _ in range(20):
        tokens.extend([9, 1])
        guess = source.guess([])
    assert guess.token == 2 and guess.odds < 0.4
    memories.clear()
    assert source.guess([]) is None


def test_a_draft_goes_on_in_the_prompt_from_another_sources_token():
    source = NgramSource(array("i", [1, 2, 3, 4, 5, 6, 9]))
    assert source.guess([]) is None
    assert [source.guess(drafted).token for drafted in ([3], [3, 4])] == [4, 5]


def test_a_prediction_is_followed_from_its_start_and_found_again_after_an_edit():
    prediction, tokens = array("i", [1, 2, 7, 3, 4, 5, 6, 8, 7, 9, 10]), array("i", [50, 1])
    source = NgramSource(tokens, prediction)
    assert draft(source, 3) == [2, 7, 3]
    tokens.extend([2, 7, 3, 4, 5, 40])
    assert draft(source, 3) == []
    tokens.append(7)  # which it has twice
    assert draft(source, 5) == [9, 10]


def test_given_tokens_hold_only_for_a_draft_that_has_kept_to_them():
    source = GivenSource([Guess(4, 0.9), Guess(5, 0.5)])
    assert draft(source, 5) == [4, 5] and source.guess([9]) is None
