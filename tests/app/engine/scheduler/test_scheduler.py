"""The scheduler, the queue and the pages, on a stand-in for the model."""

import random
import subprocess
import sys

import pytest

from loramux.app.common.messages import Drop, Pin, Unpin
from loramux.app.engine.span import window_reach
from loramux.lora.memory import pool as pool_module
from loramux.lora.memory.adapter_cache import CopyProgress, EvictAdapter, LoadAdapter
from tests.support.engine.pools import Shelf
from tests.support.engine.scheduling import VOCAB, Simulation, expected_tokens

SEEDS = 80


@pytest.fixture(scope="module")
def shelf():
    return Shelf([8] * 6 + [16, 24, 32, 128])


def test_the_scheduler_imports_no_torch():
    program = "import sys, loramux.app.engine.scheduler.scheduler, loramux.app.engine.spec_decode.drafter\n"
    subprocess.run([sys.executable, "-c", program + "assert 'torch' not in sys.modules"], check=True)


def test_its_output_loads_and_evicts_adapters_and_rows_wait_for_their_arrival(shelf):
    sim = Simulation(shelf, shelf.room(0))
    scheduler, (a, b, *_) = sim.scheduler, shelf.adapters
    first, _ = sim.submit(0), sim.submit(1)
    output = scheduler.schedule(0, {})
    assert (output.adapter_ops, output.spans) == ([LoadAdapter(a.key, a.offset, a.size, 0)], [])
    scheduler.update(CopyProgress({a.key: False}, set()))
    assert [span.adapter for span in scheduler.schedule(0, {}).spans] == [a.key]
    sim.cancel(first)
    assert scheduler.schedule(0, {}).adapter_ops == [EvictAdapter(a.key), LoadAdapter(b.key, b.offset, b.size, 0)]


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.soak] * (n >= 16)) for n in range(SEEDS)])
def test_random_traffic_gets_right_answers_and_leaks_nothing(shelf, seed, monkeypatch):
    rng, kind = random.Random(seed), seed % 5  # full pages alone, with windows, with states, with both; windows alone
    window = rng.choice([1, 9, 16, 17, 40]) if kind in (1, 3, 4) else 0
    monkeypatch.setattr(pool_module, "PIECE", rng.choice([2000, 1 << 20]))
    sim = Simulation(
        shelf,
        room=rng.choice([shelf.room(8), shelf.room(8, 7, 0), shelf.room(9, 8, 7)]),
        pages=0 if kind == 4 else rng.choice([16, 30, 200]),
        window=window,
        window_pages=window and window_reach(window) + rng.choice([1, 6, 100]),
        states=rng.choice([3, 6, 60]) if kind in (2, 3) else 0,
        dp_ranks=rng.choice([1, 1, 2]),
        late=rng,
        overlap=seed % 4 > 0,
        max_running=rng.choice([1, 3, 16]),
        max_step_tokens=rng.choice([5, 37, 512]),
        max_queue_wait=rng.choice([30, 1e9, 1e9]),
    )
    queue, stems = sim.scheduler.queue, [rng.choices(range(VOCAB), k=170) for _ in range(3)]
    for _ in range(250):
        adapter, event = rng.randrange(len(shelf.adapters)), rng.random()
        if event < 0.3:
            shared = rng.randrange(rng.choice([40, 170]))
            ids = rng.choice(stems)[:shared] + rng.choices(range(VOCAB), k=rng.randint(1, 4))
            tenant, group = rng.choice([("a", None), ("b", None), ("a", -1), ("c", -2)])
            sim.submit(
                rng.choice([None, 0, adapter, adapter]),
                ids,
                adapter_start=rng.choice([0, 0, 16, rng.randrange(len(ids))]),
                max_new_tokens=rng.choice([0, 1, 2, rng.randrange(45)]),
                stop_token_ids=rng.choice([[], [7]]),
                prompt_logprobs=rng.random() < 0.3,
                guided=rng.random() < 0.2,
                n=rng.choice([1, 1, 1, 1, 3]),
                tenant=tenant,
                group=group,
            )
        elif event < 0.38 and sim.requests:
            sim.cancel(rng.choice(list(sim.requests)[-15:]))
        elif event < 0.41:
            sim.pin(adapter)
        elif event < 0.55:
            sim.handle(rng.choice([Unpin, Unpin, Drop])(str(adapter)))
        else:
            sim.step()
    sim.drain()

    assert sim.ended.keys() == sim.requests.keys()
    for id, request in sim.requests.items():
        if isinstance(request, Pin):
            continue
        expected, output = expected_tokens(request), sim.ended[id]
        if output.finish == "error":
            assert output.failure.code in ("queue_timeout", "adapter_too_large/device", "no_adapter_room")
            assert not sim.tokens[id]
        elif output.finish == "cancelled":
            assert sim.tokens[id] == expected[: len(sim.tokens[id])]
        else:
            assert sim.tokens[id] == expected
            assert sim.draws[id] <= min(len(expected) + 1, request.sampling.max_new_tokens)
            if request.sampling.prompt_logprobs:
                assert sim.scored[request.id] == list(range(len(request.input_ids) - 1))
    for adapter in shelf.adapters:
        sim.handle(Drop(adapter.key))
        sim.handle(Unpin(adapter.key))
    sim.step()
    adapters, lanes = sim.scheduler.adapters, queue.lanes
    assert (sim.load.used_pages, adapters.used, sim.on_device, sim.pool._residents) == (0, 0, set(), {})
    assert adapters.room == lanes.unpinned_bytes == adapters.capacity
    assert not any(each.sequences or each.pages.used for each in sim.batch.kv_caches)
    assert len(sim.batch.free_slots) == min(sim.settings.max_running, sim.settings.max_step_tokens)
    assert lanes.keys() <= {None} and not (queue._tenants or queue._groups or queue._deadlines)
    assert not any(vars(queue._turns).values())
    assert not (lanes.held or lanes.blocked or lanes._closed or lanes._claimed or sim.scheduler._unmasked)


@pytest.mark.parametrize("room", [(0, 1), (0,)], ids=["room for both", "room for one"])
@pytest.mark.parametrize("limit", [{"max_running": 4}, {"pages": 8}], ids=["request slots", "pages"])
def test_a_backlog_of_one_adapter_does_not_starve_another(shelf, room, limit):
    sim = Simulation(shelf, shelf.room(*room), **limit)
    for _ in range(500):
        sim.submit(0)
    sim.step()
    rare = sim.submit(1)
    sim.keep_busy(100, {}, until=lambda: rare in sim.ended)
    assert sim.first_token[rare] < 30


def test_a_large_adapter_gets_its_turn_while_those_it_can_spare_go_on(shelf):
    sim = Simulation(shelf, shelf.room(*range(6)))
    clients = {sim.submit(adapter, max_new_tokens=5 + n): adapter for adapter in range(6) for n in range(0, 9, 3)}
    sim.keep_busy(50, clients)
    large, before = sim.submit(8), len(sim.first_token)
    sim.keep_busy(100, clients, until=lambda: large in sim.first_token)
    assert sim.first_token[large] <= 50 + 25  # the longest running request
    assert len(sim.first_token) - before > 4


def test_small_adapters_pass_a_waiting_one_only_with_room_to_spare(shelf):
    sim = Simulation(shelf, shelf.room(8, 0))
    long = sim.submit(6, max_new_tokens=100)
    large, spare, extra = sim.submit(8), sim.submit(0, max_new_tokens=200), sim.submit(1)
    sim.drain()
    assert sim.first_token[long] == sim.first_token[spare] < 100 < sim.first_token[large] < 110
    assert sim.first_token[extra] > sim.first_token[large]


def test_a_long_prompt_is_not_starved_of_pages_by_short_ones(shelf):
    sim = Simulation(shelf, shelf.room(0), pages=21)
    clients = {sim.submit(None, max_new_tokens=5 + n): None for n in range(8)}
    sim.keep_busy(20, clients)
    long = sim.submit(0, [4] * 300)
    sim.keep_busy(100, clients, until=lambda: long in sim.ended)
    assert sim.first_token[long] < 50


def test_the_batch_stays_full_when_zipf_traffic_outgrows_the_pool():
    shelf, rng = Shelf([8] * 128, width=8), random.Random(0)
    sim, odds = Simulation(shelf, shelf.room(*range(31))), [1 / n for n in range(1, 129)]
    sim.check_history = lambda sequence: None
    asked, free = {}, 64
    for _ in range(800):
        for adapter in rng.choices(range(128), odds, k=free):
            asked[sim.submit(adapter, max_new_tokens=rng.randint(32, 96))] = sim.now
        free = len(sim.step())
    assert sum(sim.draws.values()) / 800 > 53
    assert max(sim.first_token.get(id, sim.now) - at for id, at in asked.items()) < 96


def test_waiting_too_long_is_an_error_that_names_the_cause(shelf):
    sim = Simulation(shelf, shelf.room(0), max_running=1, max_queue_wait=5)
    running = sim.submit(0, max_new_tokens=30)
    sim.step()
    queued, blocked, pin = sim.submit(None), sim.submit(1), sim.pin(2)
    sim.drain()
    assert sim.ended[running].finish == "length"
    assert sim.ended[queued].failure.code == "queue_timeout" and "overloaded" in sim.ended[queued].failure.detail
    assert sim.ended[pin].failure.code == "no_room_to_pin"
    assert sim.ended[blocked].failure.code == "no_adapter_room"  # the pin had asked for all of it
    sim.submit(0, max_new_tokens=30)
    blocked = sim.submit(1)
    sim.drain()
    assert sim.ended[blocked].failure.code == "queue_timeout"
    assert "--adapter-memory" in sim.ended[blocked].failure.detail


def test_pins_hold_their_room_and_dropped_adapters_go_once_unused(shelf):
    sim = Simulation(shelf, shelf.room(0, 1))
    pinned, no_room, too_large, crowded_out = sim.pin(0), sim.pin(6), sim.submit(9), sim.submit(6)
    served = [sim.submit(adapter) for adapter in (1, 2, 3)]
    sim.handle(Drop("0")), sim.handle(Drop("3"))
    sim.drain()
    assert sim.ended[pinned].finish == "stop"
    codes = [sim.ended[id].failure.code for id in (no_room, too_large, crowded_out)]
    assert codes == ["no_room_to_pin", "adapter_too_large/device", "no_adapter_room"]
    assert [sim.ended[id].finish for id in served] == ["length"] * 3
    assert sim.on_device == {"0"}
    sim.handle(Unpin("0"))
    sim.step()
    assert (sim.on_device, sim.load.adapter_bytes) == (set(), 0)


def test_a_last_output_waits_for_the_copy_that_reads_its_host_memory(shelf, monkeypatch):
    monkeypatch.setattr(pool_module, "PIECE", 2000)
    sim = Simulation(shelf, shelf.room(9))
    cancelled, kept, base = sim.submit(9), sim.submit(9), sim.submit(None)
    sim.cancel(cancelled)
    sim.poll()
    while sim.pool.copying:
        assert cancelled not in sim.ended
        sim.step()
    sim.drain()
    assert sim.ended[cancelled].finish == "cancelled"
    assert sim.first_token[base] == 2 and sim.first_token[kept] > 15  # and the copy held up no one else


def test_the_prefix_cache_forgets_the_least_recently_used_from_its_end(shelf):
    sim = Simulation(shelf, shelf.room(0), pages=9)

    def cached(token, length=49):
        id = sim.submit(None, [token] * length, max_new_tokens=1)
        sim.drain()
        return sim.ended[id].cached_tokens

    assert [cached(1), cached(2), cached(1), cached(3, 33), cached(1), cached(2)] == [0, 0, 48, 0, 48, 32]
