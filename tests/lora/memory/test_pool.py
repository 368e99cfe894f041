"""On the GPU if there is one, where the order between the copy stream and the compute stream is at stake."""

import random

import pytest
import torch

from loramux.app.engine.runner.host_memory import page_lock
from loramux.lora.memory import pool as pool_module
from loramux.lora.memory.extents import aligned
from tests.support.engine.pools import Shelf

CUDA = torch.cuda.is_available()


@pytest.fixture(scope="module")
def shelf():
    shelf = Shelf([8, 8, 8, 16, 16, 24, 40, 64], width=4096 if CUDA else 32, device="cuda" if CUDA else "cpu")
    if CUDA:
        page_lock(shelf.host)
    yield shelf
    if CUDA:
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(shelf.host.data_ptr())


def hold(pool, adapter):
    pool.hold(adapter.key, adapter.offset, adapter.size)


def load(pool, adapter):
    hold(pool, adapter)
    while not pool.ready(adapter.key):
        pool.advance()


@pytest.mark.parametrize("seed", range(4))
def test_steps_read_the_right_bytes_through_loads_evictions_and_moves(shelf, seed, monkeypatch):
    monkeypatch.setattr(pool_module, "PIECE", shelf.room(3))
    monkeypatch.setattr(pool_module, "MOVE_CHUNK", shelf.room(0) + 1000)
    rng, pool = random.Random(seed), shelf.pool(shelf.room(7, 6, 0))
    held, here, reads, moves = {}, set(), [], 0
    for _ in range(200):
        adapter = rng.choice(shelf.adapters)
        if adapter in held:
            pool.release(adapter.key)
            del held[adapter]
            if rng.random() < 0.2:
                pool.evict(adapter.key)
        elif aligned(adapter.size) <= pool.room:
            hold(pool, adapter)
            held[adapter] = pool[adapter.key].offset
        pool.advance()
        ready = [each for each in held if pool.ready(each.key)]
        if CUDA and rng.random() < 0.3:
            torch.cuda._sleep(2_000_000)  # a long step, so that the reads below are still queued when the next copy is
        reads += [(each, pool[each.key].data.clone()) for each in ready]
        done = torch.get_device_module(shelf.device).Event()
        done.record()
        pool.mark_used([each.key for each in ready], done)
        moves += sum(pool[each.key].offset != offset for each, offset in held.items())
        held = {each: pool[each.key].offset for each in held}

        came, went = pool.take_changes()
        assert here.isdisjoint(came) and here.issuperset(went)
        here = here.union(came).difference(went)
        assert here >= {each.key for each in ready}
        assert pool.room == pool.capacity - sum(aligned(each.size) for each in held)
    assert moves > 0
    for adapter, data in reads:
        assert torch.equal(data.cpu(), shelf.bytes(adapter))
    for adapter in held:
        pool.release(adapter.key)
    for adapter in shelf.adapters:
        pool.evict(adapter.key)
    assert pool.used == 0


def test_the_least_recently_used_goes_and_a_held_one_never(shelf):
    pool, (a, b, c, d, *_) = shelf.pool(shelf.room(0, 3)), shelf.adapters
    load(pool, a), load(pool, b)
    pool.release(a.key), pool.release(b.key)
    load(pool, a)
    pool.release(a.key)
    pool.take_changes()
    load(pool, d)
    assert pool.take_changes() == ([d.key], [b.key])
    pool.evict(d.key)
    load(pool, c)
    assert pool.take_changes() == ([c.key], [a.key])


def test_views_follow_an_adapter_that_moves(shelf):
    pool, (a, b, _, d, *_) = shelf.pool(shelf.room(0, 3)), shelf.adapters
    load(pool, a), load(pool, b)
    before = pool[b.key].offset, pool[b.key].adapter
    pool.release(a.key)
    load(pool, d)
    assert pool[b.key].offset != before[0]
    assert torch.equal(pool[b.key].adapter.updates[0].pairs[0].a.cpu(), shelf.pairs[1].a)


def test_a_small_adapter_overtakes_a_large_one_that_can_be_abandoned(shelf, monkeypatch):
    monkeypatch.setattr(pool_module, "PIECE", shelf.room(0))
    pool, small, large = shelf.pool(shelf.room(0, 7)), shelf.adapters[0], shelf.adapters[7]
    hold(pool, large)
    load(pool, small)
    assert not pool.ready(large.key) and pool.reading(large.key)
    pool.release(large.key)
    while pool.reading(large.key):
        pool.advance()
    assert (pool.used, pool.take_changes()) == (shelf.room(0), ([small.key], []))
