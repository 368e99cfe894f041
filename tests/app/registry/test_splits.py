"""The choice of a version. It is a hash, so these give the same counts on every run."""

import hashlib
import math
from collections import Counter

import pytest

from loramux.app.registry.splits import Draws, choose_version

USERS = [f"user-{n}" for n in range(4000)]


def choices(weights, id="a"):
    return [choose_version(id, weights, user) for user in USERS]


def near(count, share):
    return abs(count - share * len(USERS)) <= 4 * math.sqrt(len(USERS) * share * (1 - share))


@pytest.mark.parametrize("weights", [{3: 90, 4: 10}, {1: 0.99, 2: 0.01}, {1: 1, 7: 2, 8: 0, 30: 5}, {1: 5e-324, 2: 0}])
def test_each_version_gets_its_share(weights):
    counts = Counter(choices(weights))
    assert all(near(counts[version], weight / sum(weights.values())) for version, weight in weights.items())


@pytest.mark.parametrize(
    ("before", "after", "moves"),
    [
        ({3: 90, 4: 10}, {3: 50, 4: 50}, {(3, 4)}),
        ({3: 90, 4: 10}, {3: 99, 4: 1}, {(4, 3)}),
        ({3: 90, 4: 10}, {4: 1, 3: 9}, set()),
        ({3: 90, 4: 10}, {3: 90, 4: 10, 5: 25}, {(3, 5), (4, 5)}),
        ({3: 50, 4: 30, 5: 20}, {3: 50, 5: 20}, {(4, 3), (4, 5)}),
    ],
)
def test_a_change_of_one_weight_moves_only_the_users_that_it_must(before, after, moves):
    assert {(old, new) for old, new in zip(choices(before), choices(after), strict=True) if old != new} == moves


def test_the_canaries_of_two_ids_meet_different_users():
    weights = {1: 80, 2: 20}
    assert near(list(zip(choices(weights, "a"), choices(weights, "b"), strict=True)).count((2, 2)), 0.04)


def test_the_choice_is_the_one_that_the_docs_give():
    def wait(user, version, weight):
        seed = hashlib.sha256(f"acme/a {user}".encode()).digest()
        first = int(hashlib.sha256(seed + str(version).encode()).hexdigest()[:12], 16)
        return -math.log((first + 0.5) / 2**48) / weight

    weights = {3: 5, 4: 3, 12: 2}
    for user in *USERS[:100], "ünï\n":
        assert choose_version("acme/a", weights, user) == min(weights, key=lambda v: wait(user, v, weights[v]))


@pytest.mark.parametrize("user", [None, ""])
def test_a_request_without_a_user_draws_once_for_itself(user):
    seen = set()
    for _ in range(100):
        draws = Draws(user)
        seen.add(tuple(draws.choose("a", "prod", {1: 1, 2: 1}) for _ in range(2)))
    assert seen == {(1, 1), (2, 2)}
