"""Window pages and recurrent states: how memory is divided, and what the prefix cache gives."""

import random

import pytest

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.kv_cache.budget import LEAST_STATES, Costs, divide
from loramux.app.engine.span import PAGE_SIZE, pages_for
from loramux.base_model.config import ModelRejected
from tests.support.engine.pools import Shelf
from tests.support.engine.scheduling import VOCAB, Simulation, expected_tokens

KINDS = {"window": {"window": 40, "window_pages": 80}, "state": {"states": 24}}


@pytest.fixture(params=KINDS)
def sim(request):
    shelf = Shelf([8])
    return Simulation(shelf, shelf.room(0), pages=2000, max_step_tokens=500, **KINDS[request.param])


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


def answer(sim, *prompts, max_new_tokens=3):
    ids = [sim.submit(None, prompt, max_new_tokens=max_new_tokens) for prompt in prompts]
    sim.drain()
    assert all(sim.tokens[id] == expected_tokens(sim.requests[id]) for id in ids)
    return ids


def cached(sim, *prompts):
    return [sim.ended[id].cached_tokens for id in answer(sim, *prompts)]


def test_a_second_turn_resumes_with_or_without_the_reply_after_other_long_prompts(sim):
    prompt = text(0, 1003)
    [first] = answer(sim, prompt, max_new_tokens=200)
    assert sim.first_token[first] == 3 + 1  # its chunks, and the overlap: no step is added
    answer(sim, text(1, 3000), text(2, 3000))
    assert cached(sim, prompt + sim.tokens[first] + text(3, 30))[0] > 1203 - 64
    assert cached(sim, prompt[:-4] + text(4, 100))[0] > 999 - 72


@pytest.mark.parametrize("own", [5, 300])
def test_requests_share_a_system_prompt_from_the_third_on(sim, own):
    hits = cached(sim, *(text(0, 700) + text(n, own) for n in range(1, 7)))
    assert min(hits[2:]) > 700 - 72
    for n in range(10, 30):  # more than there is room to remember
        answer(sim, text(n, 600))
        assert cached(sim, text(0, 700) + text(n, own))[0] > 700 - 72


def test_equal_prompts_wait_for_the_first_and_not_for_each_other(sim):
    for length in range(200, 264, 7):
        ids = answer(sim, *[text(length, length)] * 5)
        assert max(map(sim.first_token.get, ids)) <= sim.first_token[ids[0]] + 1
        assert all(sim.ended[id].cached_tokens > length - 72 for id in ids[1:])


def test_states_limit_the_batch_and_show_in_the_load():
    shelf = Shelf([8])
    sim = Simulation(shelf, shelf.room(0), states=4)
    for n in range(9):
        sim.submit(None, text(n, 100))
    sim.step()
    assert (sim.load.running, sim.load.used_pages) == (2, 500)  # each also forked a snapshot
    sim.step(), sim.step()
    assert (sim.load.running, sim.load.used_pages) == (4, 999)
    sim.drain()
    assert not sim.load.preemptions


def test_a_division_fits_its_memory_and_its_context_or_names_the_bytes_that_would():
    rng = random.Random(0)
    for _ in range(3000):
        window, context = rng.choice([0, 9, 128, 1024]), rng.choice([2000, 40_000])
        costs = Costs(rng.choice([10, 70, 0 if window else 1]), window, window and 50, rng.choice([0, 0, 30, 9000]))
        asked, memory = rng.choice([None, context]), int(10 ** rng.uniform(1, 7.5))
        settings = EngineSettings(model_folder="", max_context=asked, max_running=rng.choice([1, 256]))
        if memory < (least := costs.least(asked or 1)):
            with pytest.raises(ModelRejected, match=f"Raise --kv-memory to {least} bytes"):
                divide(settings, costs, context, 0, memory)
            memory = least
        _, pages, longest, _, window_pages, states, *_ = divide(settings, costs, context, 0, memory)
        spent = pages * costs.page + window_pages * costs.window_page + states * costs.state
        assert 0 <= memory - spent < (costs.page or costs.window_page)
        assert (asked or PAGE_SIZE) <= longest <= context
        assert pages > pages_for(longest) if costs.page else not pages
        assert window_pages > costs.window_pages(longest) if window else not window_pages
        assert states >= LEAST_STATES if costs.state else not states
