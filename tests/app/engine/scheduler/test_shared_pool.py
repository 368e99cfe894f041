"""One pool for KV pages and adapters: who gets what of it, and that every byte is where a step looks for it."""

import random

import pytest

from loramux.app.common.messages import Drop, Pause, Pin, Resume, Unpin
from loramux.app.engine.span import PAGE_SIZE, window_reach
from loramux.lora.memory import pool as pool_module
from tests.support.engine.pools import Shelf
from tests.support.engine.scheduling import VOCAB, expected_tokens
from tests.support.engine.shared_pool import PAGE_BYTES, SharedSimulation

SEEDS, QUICK_SEEDS = 45, 5
SMALL = 12  # adapters of one size, before the larger ones


@pytest.fixture(scope="module")
def shelf():
    return Shelf([8] * SMALL + [16, 24, 32, 128])


def prompt(seed, pages):
    return random.Random(seed).choices(range(VOCAB), k=pages * PAGE_SIZE - 10)


def assert_right(sim):
    for id, request in sim.requests.items():
        if not isinstance(request, Pin):
            assert sim.tokens[id] == expected_tokens(request), sim.ended[id]


def steps_until(sim, done, most):
    for _ in range(most):
        if done():
            return
        sim.step()
    raise AssertionError(f"it took more than {most} steps")


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.soak] * (n >= QUICK_SEEDS)) for n in range(SEEDS)])
def test_random_traffic_with_pins_and_sleeps_gets_right_answers_and_leaks_nothing(shelf, seed, monkeypatch):
    rng, kind = random.Random(seed), seed % 5  # full pages alone, with windows, with states, with both; windows alone
    window = rng.choice([1, 9, 17, 40]) if kind in (1, 3, 4) else 0
    monkeypatch.setattr(pool_module, "PIECE", rng.choice([2000, 1 << 20]))
    sim = SharedSimulation(
        shelf,
        room=rng.choice([shelf.room(0), shelf.room(14), shelf.room(14, 13)]),
        block_pages=rng.choice([1, 2, 5]),
        max_context=15 * PAGE_SIZE,
        pages=0 if kind == 4 else rng.choice([16, 24, 60]),
        window=window,
        window_pages=window and window_reach(window) + rng.choice([1, 6, 40]),
        states=rng.choice([3, 6, 60]) if kind in (2, 3) else 0,
        dp_ranks=rng.choice([1, 1, 2]),
        late=rng,
        overlap=seed % 4 > 0,
        max_running=rng.choice([3, 16, 16]),
        max_step_tokens=rng.choice([37, 512]),
    )
    scheduler, stems = sim.scheduler, [rng.choices(range(VOCAB), k=190) for _ in range(3)]
    for _ in range(300):
        adapter, event = rng.randrange(len(shelf.adapters)), rng.random()
        if event < 0.3:
            ids = rng.choice(stems)[: rng.randrange(rng.choice([10, 40, 190]))] + rng.choices(range(VOCAB), k=3)
            sim.submit(
                rng.choice([None, adapter, adapter, adapter]),
                ids,
                max_new_tokens=rng.choice([1, 2, rng.randrange(45)]),
                guided=rng.random() < 0.1,
                n=rng.choice([1, 1, 1, 3]),
                tenant=rng.choice("aab"),
                priority=rng.choice([0, 0, 0, -1, 1]) if seed % 3 == 0 else 0,
            )
        elif event < 0.34 and sim.requests:
            sim.cancel(rng.choice(list(sim.requests)[-15:]))
        elif event < 0.36:
            sim.pin(adapter)
        elif event < 0.48:
            sim.handle(rng.choice([Unpin, Unpin, Drop])(str(adapter)))
        elif event < (0.6 if scheduler.asleep else 0.487):
            scheduler.wake(sim.now) if scheduler.asleep else sim.sleep()
        else:
            sim.step()
            assert sim.load.used_pages + sim.load.lent_pages <= sum(each.total for each in sim.batch.kv_caches)
    scheduler.wake(sim.now)
    sim.drain()

    assert sim.ended.keys() == sim.requests.keys()
    for id, request in sim.requests.items():
        if not isinstance(request, Pin):
            expected, output = expected_tokens(request), sim.ended[id]
            assert not output.failure or output.failure.code in ("adapter_too_large/device", "no_adapter_room")
            assert sim.tokens[id] == (expected if output.finish == "length" else expected[: len(sim.tokens[id])])
    for adapter in shelf.adapters:
        sim.handle(Drop(adapter.key))
        sim.handle(Unpin(adapter.key))
    sim.step()
    adapters, lanes = scheduler.adapters, scheduler.queue.lanes
    assert (sim.load.used_pages, sim.load.lent_pages, adapters.used, adapters.held) == (0, 0, 0, 0)
    assert not (sim.on_device or sim.pool._residents or adapters.unplaced or lanes.held or lanes.blocked)
    assert all(pages.available == sim.budget.pool_pages - 1 for pages in adapters.ranks)


def test_sequences_get_the_whole_pool_and_then_adapters_get_it_back(shelf):
    sim = SharedSimulation(shelf, shelf.room(0, 1, 2, 3), pages=50, max_context=45 * PAGE_SIZE)
    pool = sim.budget.pages - 1
    for n in range(2):
        sim.submit(None, prompt(n, (pool - 1) // 2))
    sim.step()
    assert sim.load.running == 2 and sim.load.used_pages >= 0.95 * pool
    sim.drain()

    fitting = pool * PAGE_BYTES // (shelf.room(0) + 3 * PAGE_BYTES)
    assert fitting == 2 * 4
    for adapter in range(fitting):
        sim.submit(adapter, max_new_tokens=12)
    steps_until(sim, lambda: sim.load.running == fitting, most=5)
    assert sim.scheduler.adapters.held > sim.budget.adapter_capacity
    sim.drain()
    assert_right(sim)
    assert not sim.load.preemptions


def test_the_longest_prompt_gets_back_what_adapters_have_borrowed(shelf):
    sim = SharedSimulation(shelf, shelf.room(0, 1), pages=70, max_running=8)
    clients = {sim.submit(n): n for n in range(SMALL)}
    sim.keep_busy(30, clients)
    assert sim.scheduler.adapters.held > shelf.room(*range(6))
    longest = sim.submit(None, prompt(0, 69), max_new_tokens=5)
    sim.keep_busy(100, clients, until=lambda: longest in sim.ended)
    assert longest in sim.ended
    sim.drain()
    assert_right(sim)


def test_adapters_whose_requests_wait_behind_the_longest_prompt_give_back_what_they_have_borrowed(shelf):
    sim = SharedSimulation(shelf, shelf.room(0, 1), pages=70)
    for adapter in range(6):
        sim.submit(adapter, max_new_tokens=20)
    steps_until(sim, lambda: sim.load and sim.load.running == 6, most=5)
    sim.submit(None, prompt(0, 69), max_new_tokens=5)
    for adapter in range(6):
        sim.submit(adapter)
    steps_until(sim, lambda: sim.ended.keys() == sim.requests.keys(), most=100)
    assert_right(sim)


def test_an_adapter_gets_its_share_while_sequences_want_every_page(shelf):
    sim = SharedSimulation(shelf, shelf.room(14), pages=20)
    for n in range(80):
        sim.submit(None, prompt(n, 3), max_new_tokens=4 + n % 6)
    sim.step()
    assert sim.batch.kv_caches[0].available * PAGE_BYTES < shelf.room(14)
    adapted = sim.submit(14)
    steps_until(sim, lambda: adapted in sim.ended, most=30)
    assert sim.load.waiting and not sim.load.preemptions
    sim.drain()
    assert_right(sim)


def test_adapters_of_requests_that_cannot_start_keep_to_their_share(shelf):
    sim = SharedSimulation(shelf, shelf.room(0, 1, 2), pages=200, max_running=2)
    for n in range(3 * SMALL):
        sim.submit(n % SMALL)
    while sim.scheduler.busy:
        sim.step()
        assert sim.scheduler.adapters.held <= shelf.room(*range(3 + 2))


@pytest.mark.parametrize("claim", ["a pin in a pause", "a sooner priority", "another tenant"])
def test_sequences_that_fill_the_pool_are_preempted_for(shelf, claim):
    sim = SharedSimulation(shelf, shelf.room(14), pages=20, overlap=False)
    for n in range(12):
        sim.submit(None, prompt(n, 4), max_new_tokens=200)
    sim.step()
    assert sim.batch.kv_caches[0].available * PAGE_BYTES < shelf.room(14)
    if claim == "a pin in a pause":
        sim.scheduler.control(Pause(0), sim.now)
        id = sim.pin(14)
    else:
        id = sim.submit(14, max_new_tokens=1, **{"priority": -1} if claim == "a sooner priority" else {"tenant": "b"})
    steps_until(sim, lambda: id in sim.ended, most=5)
    assert not sim.ended[id].failure and sim.load.preemptions
    sim.scheduler.control(Resume(), sim.now)
    sim.drain()
    assert_right(sim)


def test_a_pin_in_a_pause_does_not_wait_for_the_adapters_of_frozen_sequences(shelf):
    sim = SharedSimulation(shelf, shelf.room(0, 1), pages=70, max_context=30 * PAGE_SIZE, overlap=False)
    for adapter in range(6):
        sim.submit(adapter, max_new_tokens=30)
    steps_until(sim, lambda: len(sim.batch.running) == 6, most=5)
    sim.scheduler.control(Pause(0), sim.now)
    pin = sim.pin(14)
    steps_until(sim, lambda: pin in sim.ended, most=3)
    assert sim.ended[pin].finish == "stop" and "14" in sim.on_device


@pytest.mark.parametrize("older", ["adapter", "prefix"])
def test_the_least_recently_used_goes_first_whether_it_is_an_adapter_or_a_prefix(shelf, older):
    sim = SharedSimulation(shelf, shelf.room(14), pages=30)
    uses = [lambda: sim.submit(14, max_new_tokens=1), lambda: sim.submit(None, prompt(0, 20), max_new_tokens=1)]
    for use in uses if older == "adapter" else reversed(uses):
        use()
        sim.drain()
    sim.submit(None, prompt(1, 15), max_new_tokens=1)  # five pages more than are free
    sim.drain()
    assert sim.on_device == (set() if older == "adapter" else {"14"})
    again = sim.submit(None, prompt(0, 20), max_new_tokens=1)
    sim.drain()
    assert (sim.ended[again].cached_tokens == 19 * PAGE_SIZE) == (older == "adapter")
    assert_right(sim)


def test_memory_that_held_an_adapter_returns_as_zeros(shelf):
    sim = SharedSimulation(shelf, shelf.room(14), pages=10)
    sim.submit(14, max_new_tokens=1)
    sim.drain()
    [pages], [kv] = sim.scheduler.adapters.ranks, sim.ranks
    taken = [pages.take() for _ in range(pages.available)]
    sim.poll()
    assert sim.resizes[-1] == 0 and len(set(kv.places(taken))) == sim.budget.pages - 1
    assert not any(cache[:, kv.places(taken[9:])].any() for cache in kv.paged.values())
