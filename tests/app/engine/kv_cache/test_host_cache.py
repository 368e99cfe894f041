"""The prefix cache's host tier in the scheduler, on a stand-in for the model whose copies take their time."""

import random

import pytest

from loramux.app.common.messages import Output, ResetPrefixCache
from loramux.app.engine.kv_cache.budget import Budget, Costs, add_host_tier
from loramux.app.engine.span import window_reach
from loramux.base_model.config import ModelRejected
from tests.support.engine.host_tier import with_host_tier
from tests.support.engine.pools import Shelf
from tests.support.engine.scheduling import VOCAB, Simulation, expected_tokens
from tests.support.engine.shared_pool import SharedSimulation

KINDS = {
    "pages": {},
    "windows": {"window": 17, "window_pages": 12},
    "states": {"states": 6},
    "windows alone": {"pages": 0, "window": 17, "window_pages": 12},
}


@pytest.fixture(scope="module")
def shelf():
    return Shelf([8, 8, 16], width=8)


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


def start(shelf, slots=200, speed=1, **options):
    return with_host_tier(Simulation(shelf, shelf.room(0), **{"pages": 30} | options), slots, random.Random(0), speed)


def cached_tokens(sim, seeds):
    """Of prompts of 201 tokens that are asked one after another."""
    found = []
    for seed in seeds:
        id = sim.submit(None, text(seed, 201), max_new_tokens=3)
        sim.drain()
        assert sim.tokens[id] == expected_tokens(sim.requests[id])
        found.append(sim.ended[id].cached_tokens)
    return found


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.soak] * (n >= 10)) for n in range(100)])
def test_random_traffic_gets_right_answers_and_leaks_nothing(shelf, seed):
    rng, kind = random.Random(seed), seed % 5  # full pages alone, with windows, with states, with both; shared pool
    window = rng.choice([9, 17, 40]) if kind in (1, 3) else 0
    sim = (SharedSimulation if kind == 4 else Simulation)(
        shelf,
        room=shelf.room(2),
        pages=rng.choice([16, 30]),
        window=window,
        window_pages=window and window_reach(window) + rng.choice([2, 12]),
        states=rng.choice([4, 8]) if kind in (2, 3) else 0,
        dp_ranks=rng.choice([1, 1, 2]),
        late=rng,
        overlap=seed % 4 > 0,
        max_step_tokens=rng.choice([37, 100 if kind == 3 else 512]),
    )
    with_host_tier(sim, rng.choice([3, 20, 200]) if seed >= 5 else 200, rng, rng.choice([0.2, 0.8]))
    for _ in range(400):
        event, stem = rng.random(), rng.randrange(5)
        if event < 0.12:
            ids = text(stem, rng.choice([90, 170, rng.randrange(170)])) + text(rng.random(), rng.choice([1, 20]))
            asked = {"guided": rng.random() < 0.2, "n": rng.choice([1, 1, 2]), "priority": rng.choice([0, 0, 0, 1])}
            sim.submit([None, None, 0, 1, 2][stem], ids, max_new_tokens=rng.choice([1, 4, 30]), **asked)
        elif event < 0.17 and sim.batch.running:
            sim.cancel(rng.choice(list(sim.batch.running)))
        elif event < 0.173:
            sim.batch.reset_prefix_cache(preempt=False)
        else:
            sim.step()
    sim.drain()

    for id, request in sim.requests.items():
        expected = expected_tokens(request)
        assert sim.tokens[id] == (expected if sim.ended[id].finish == "length" else expected[: len(sim.tokens[id])])
    assert sim.load.host_kv.restored_pages if seed < 5 else sim.load.host_kv.spilled_pages
    assert not sim.load.used_pages and not sim.copies
    for host in (each for kv_cache in sim.batch.kv_caches for each in kv_cache.host.values()):
        assert not (host.slots.used or host._leaving or host._arriving)


@pytest.mark.parametrize("kind", KINDS)
def test_prefixes_that_the_device_has_lost_come_back_until_a_reset(shelf, kind):
    assert cached_tokens(Simulation(shelf, shelf.room(0), **{"pages": 30} | KINDS[kind]), [*range(8), 0])[-1] == 0
    sim = start(shelf, **KINDS[kind])
    assert cached_tokens(sim, [*range(8)] * 2) == [0] * 8 + [192] * 8
    sim.scheduler.control(ResetPrefixCache(0, preempt=False), sim.now)
    assert sim.scheduler.report().outputs == [Output(0, finish="stop")]
    assert cached_tokens(sim, range(8)) == [0] * 8


def test_the_tiers_add_up_and_the_least_recently_used_prefix_goes_first(shelf):
    sim = start(shelf, slots=60)  # five of these prompts, and the device has two
    assert cached_tokens(sim, [*range(5)] * 3)[5:] == [192] * 10
    assert cached_tokens(sim, [5, 6, 7, 4, 0])[-2:] == [192, 0]


def test_streams_go_on_while_a_prefix_is_on_its_way_which_equal_prompts_share(shelf):
    sim = start(shelf)
    cached_tokens(sim, range(4))
    stream = sim.submit(None, max_new_tokens=100)
    sim.keep_busy(3, {})
    sim.speed, restored, tokens = 0, sim.load.host_kv.restored_pages, len(sim.tokens[stream])
    waiting = [sim.submit(None, text(0, 201)) for _ in range(2)]
    sim.keep_busy(40, {})
    assert len(sim.tokens[stream]) == tokens + 40 and not any(sim.tokens[id] for id in waiting)
    sim.speed = 1
    sim.drain()
    assert [sim.ended[id].cached_tokens for id in waiting] == [192, 192]
    assert sim.load.host_kv.restored_pages == restored + 12


def test_nothing_is_copied_while_the_device_has_room_and_then_no_prompt_waits(shelf):
    sim = start(shelf, pages=200, slots=400, max_step_tokens=256)
    cached_tokens(sim, range(10))
    assert not sim.load.host_kv.spilled_pages
    for seed in range(10, 40):
        id, asked = sim.submit(None, text(seed, 201), max_new_tokens=1), sim.now
        sim.drain()
        assert sim.first_token[id] == asked + 2
    assert sim.load.host_kv.spilled_pages > 200


def test_the_hosts_memory_is_divided_as_the_devices():
    budget, costs = Budget(0, 1000, 4096, 64, 100, 10), Costs(100, 64, 300, 7000)
    slots = add_host_tier(budget, costs, 1_000_000).host_slots
    assert slots == (4964, 497, 50) and 100 * slots[0] + 300 * slots[1] + 7000 * slots[2] <= 1_000_000
    with pytest.raises(ModelRejected, match=r"takes 7400\. Raise it, or set it to 0"):
        add_host_tier(budget, costs, 7399)
