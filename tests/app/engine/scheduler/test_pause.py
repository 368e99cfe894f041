"""Pauses and resets of the prefix cache, on a stand-in for the model."""

import random

import pytest

from loramux.app.common.messages import Pause, PlacedImage, ResetPrefixCache, Resume
from loramux.app.engine.scheduler.encoder_cache import ImageLimits
from loramux.app.engine.span import window_reach
from tests.support.engine.pools import Shelf
from tests.support.engine.scheduling import VOCAB, Simulation, expected_tokens


@pytest.fixture(scope="module")
def shelf():
    return Shelf([8] * 3)


def control(sim, command):
    """As the engine does it: the step in flight ends first."""
    if sim.flight:
        sim.scheduler.update(sim.flight)
        sim.flight = None
    sim.scheduler.control(command, sim.now)


def pools_of(sim):
    caches = sim.batch.kv_caches
    return [each.pages for each in caches] + [
        kind.pool for each in caches for kind in (each.window, each.states) if kind
    ]


def test_only_the_time_outside_pauses_counts_in_the_queue(shelf):
    sim = Simulation(shelf, shelf.room(0, 1), max_running=1, max_queue_wait=10)
    running, waiting = sim.submit(0, max_new_tokens=100), sim.submit(0)
    for _ in range(5):
        sim.step()
    control(sim, Pause(next(sim.ids)))
    sim.step()
    during, pin, tokens = sim.submit(), sim.pin(1), len(sim.tokens[running])
    for _ in range(50):
        sim.step()
    assert (len(sim.tokens[running]), sim.ended[pin].finish, sim.scheduler.busy) == (tokens, "stop", False)
    control(sim, Resume())
    ended = {id: step for step in range(1, 20) for id in sim.step()}
    assert ended == {waiting: 6, during: 11}
    assert sim.ended[waiting].failure.code == "queue_timeout"


@pytest.mark.parametrize("kind", [{}, {"window": 40, "window_pages": 100}, {"states": 20}, {"dp_ranks": 2}], ids=str)
def test_a_reset_leaves_no_page_window_state_or_image(shelf, kind):
    sim = Simulation(shelf, shelf.room(0), images=ImageLimits(largest=16, step=16), **kind)

    def cached():
        id = sim.submit(ids=[n % VOCAB for n in range(150)], images=[PlacedImage(4, 2, 2, b"a cat")])
        sim.drain()
        return sim.ended[id].cached_tokens

    assert cached() == 0 and cached() > 0 and sim.pieces_left
    control(sim, Pause(next(sim.ids)))
    control(sim, ResetPrefixCache(next(sim.ids), preempt=False))
    assert len(sim.step()) == 2 and not sim.pieces_left
    assert [(len(pool._free), pool._by_key) for pool in pools_of(sim)] == [(pool.total, {}) for pool in pools_of(sim)]
    control(sim, Resume())
    assert cached() == 0 and cached() > 0


@pytest.mark.parametrize("seed", range(12))
def test_random_pauses_and_resets_change_no_answer_and_leak_nothing(shelf, seed):
    rng, window = random.Random(seed), 17 * (seed % 2)
    sizes = {"window": window, "window_pages": window and window_reach(window) + 20, "states": 6 * (seed % 4 // 2)}
    sim = Simulation(shelf, shelf.room(0, 1), pages=40, late=rng, max_running=4, max_step_tokens=50, **sizes)
    stem = rng.choices(range(VOCAB), k=170)
    for _ in range(300):
        event = rng.random()
        if event < 0.1:
            options = {"guided": rng.random() < 0.2, "prompt_logprobs": rng.random() < 0.2, "n": rng.choice([1, 3])}
            sim.submit(rng.choice([None, 0, 1, 2]), stem[: rng.randint(1, 170)], **options)
        elif event < 0.25:
            id = next(sim.ids)
            control(sim, rng.choice([Pause(id), Resume(), Resume(), ResetPrefixCache(id, rng.random() < 0.5)]))
        else:
            computed = sim.computed
            sim.step()
            assert not sim.scheduler.paused or sim.computed == computed
    control(sim, Resume())
    sim.drain()
    assert {id: sim.tokens[id] for id in sim.requests} == {id: expected_tokens(r) for id, r in sim.requests.items()}
    assert [pool.used for pool in pools_of(sim)] == [0] * len(pools_of(sim))
