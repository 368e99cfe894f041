"""Tenants, batches and choices in the scheduler, on a stand-in for the model."""

import random

import pytest

from loramux.app.common.messages import PlacedImage
from loramux.app.engine.scheduler.encoder_cache import ImageLimits
from tests.support.engine.pools import Shelf
from tests.support.engine.scheduling import VOCAB, Simulation, expected_tokens


@pytest.fixture(scope="module")
def shelf():
    return Shelf([8] * 40, width=8)


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


def holding(sim, tenant):
    return sum(each.group.tenant.name == tenant for each in sim.batch.running.values())


@pytest.mark.parametrize("limit", [{"max_running": 8}, {"max_step_tokens": 8}, {"pages": 80}], ids=str)
def test_two_tenants_come_to_share_the_batch_without_thrashing(shelf, limit):
    sim = Simulation(shelf, shelf.room(0), **limit)
    for tenant in "ab":
        for n in range(20):
            sim.submit(0, text(n, 140 if "pages" in limit else 1), tenant=tenant, max_new_tokens=500)
        sim.keep_busy(20, {})
    assert abs(holding(sim, "a") - holding(sim, "b")) <= 1 and holding(sim, "b") >= 3
    assert sim.load.preemptions <= 6


def test_requests_of_one_size_are_served_in_order_and_never_displaced(shelf):
    sim = Simulation(shelf, shelf.room(0), max_running=64)
    firsts = [sim.submit(0, text(n, 40), n=4, max_new_tokens=10 + n % 7) for n in range(60)]
    sim.drain()
    assert [sim.first_token[id] for id in firsts] == sorted(sim.first_token[id] for id in firsts)
    assert not sim.load.preemptions


def test_a_long_prompt_shares_its_steps_with_another_tenant(shelf):
    sim = Simulation(shelf, shelf.room(0), max_step_tokens=32)
    long = sim.submit(None, text(0, 3200), tenant="a")
    sim.step()
    short = sim.submit(None, text(1, 100), tenant="b")
    sim.drain()
    assert sim.first_token[short] <= 9 and sim.first_token[long] <= 106


def test_a_tenants_many_adapters_do_not_keep_anothers_off_the_device(shelf):
    sim = Simulation(shelf, shelf.room(0, 1))
    for adapter in range(39):
        sim.submit(adapter, tenant="a")
    other = sim.submit(39, tenant="b")
    sim.drain()
    assert sim.first_token[other] < 30


@pytest.mark.parametrize("kinds", [{}, {"window": 40, "window_pages": 900}, {"states": 200}], ids=str)
@pytest.mark.parametrize("scored", [False, True])
def test_a_batch_computes_each_prompt_once_and_fills_the_batch_at_once(shelf, kinds, scored):
    sim = Simulation(shelf, shelf.room(0), max_running=64, **kinds)
    firsts = [sim.submit(0, text(n, 409), n=8, group=1, max_new_tokens=5, prompt_logprobs=scored) for n in range(24)]
    sim.drain()
    tail = 409 - 384 if "states" in kinds else 409 - 400  # after the last snapshot, or the last whole page
    assert sim.computed <= 24 * (409 + 7 * tail + 8 * 4)
    assert max(sim.first_token[id] for id in range(firsts[0], firsts[8])) <= 3


@pytest.mark.parametrize("seed", range(30))
def test_random_images_are_ready_when_shown_and_stay_within_their_memory(shelf, seed):
    rng, limits = random.Random(seed), ImageLimits(largest=40, step=12)
    two_way = seed % 2  # with the least of a step and of a window's pages that is not refused, or with plenty
    windows = [{}, {"window": 9, "window_pages": 7}, {"window": 20, "window_pages": 30}]
    kinds = rng.choice(windows if two_way else [{}, {"states": 5}, {"states": 40}])
    steps = rng.choice([45 if two_way else 7, 300])
    sim = Simulation(shelf, shelf.room(0), 40, late=rng, images=limits, max_running=6, max_step_tokens=steps, **kinds)
    prompts = []
    for _ in range(6):
        ids, images = text(0, rng.choice([0, 3, 80])), []
        for size in rng.choices([1, 8, 12, 13, 40], k=rng.randint(1, 3)):
            images.append(PlacedImage(len(ids), 1, size, b"%d" % rng.randrange(3), two_way=bool(two_way)))
            ids += text(0, size + rng.choice([0, 2]))
        prompts.append({"ids": ids, "images": images})
    for _ in range(300):
        if (event := rng.random()) < 0.15:
            sim.submit(**rng.choice(prompts), n=rng.choice([1, 3]), tenant=rng.choice("abc"), guided=rng.random() < 0.2)
        elif event < 0.2 and sim.requests:
            sim.cancel(rng.choice(list(sim.requests)[-10:]))
        sim.step()
    sim.drain()
    for id, request in sim.requests.items():
        assert sim.ended[id].finish == "cancelled" or sim.tokens[id] == expected_tokens(request)
    sim.step()
    assert not sim.load.used_pages and not any(sim.pieces_left.values())
