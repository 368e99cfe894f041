"""The adapter cache with its pool. On the GPU if there is one, where the order between two streams is at stake."""

import random

import pytest
import torch

from loramux.app.engine.runner.host_memory import page_lock
from loramux.lora.memory import pool as pool_module
from loramux.lora.memory.adapter_cache import AdapterCache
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


class Tier(AdapterCache):
    """A cache, with a pool that follows it."""

    def __init__(self, shelf, size):
        super().__init__(size)
        self.pool = shelf.pool(size)

    def poll(self):
        self.pool.apply(self.take_ops())
        self.update(self.pool.progress())

    def load(self, adapter):
        self.hold(adapter.key, adapter.offset, adapter.size)
        while adapter.key not in self.arrived:
            self.poll()

    def acquire(self, adapters):
        done = torch.get_device_module(self.pool.arena.device).Event()
        self.pool.acquire([each.key for each in adapters], done)
        return done


@pytest.mark.parametrize("seed", range(4))
def test_steps_read_the_right_bytes_through_loads_evictions_and_moves(shelf, seed, monkeypatch):
    monkeypatch.setattr(pool_module, "PIECE", shelf.room(3))
    monkeypatch.setattr(pool_module, "MOVE_CHUNK", shelf.room(0) + 1000)
    rng, tier = random.Random(seed), Tier(shelf, shelf.room(7, 6, 0))
    held, here, reads, moves = {}, set(), [], 0
    for _ in range(200):
        adapter = rng.choice(shelf.adapters)
        if adapter in held:
            tier.release(adapter.key)
            del held[adapter]
            if rng.random() < 0.2:
                tier.evict(adapter.key)
        elif aligned(adapter.size) <= tier.room:
            tier.hold(adapter.key, adapter.offset, adapter.size)
            held[adapter] = None
        tier.poll()
        ready = [each for each in held if each.key in tier.arrived]
        done = tier.acquire(ready)
        if CUDA and rng.random() < 0.3:
            torch.cuda._sleep(2_000_000)  # a long step, so that the reads below are still queued when the next copy is
        reads += [(each, tier.pool[each.key].data.clone()) for each in ready]
        done.record()
        moves += sum(offset not in (None, tier.pool[each.key].offset) for each, offset in held.items())
        held = {each: tier.pool[each.key].offset for each in held}

        came, went = tier.take_changes()
        assert here.isdisjoint(came) and here.issuperset(went)
        here = here.union(came).difference(went)
        assert here >= {each.key for each in ready}
        assert tier.room == tier.capacity - sum(aligned(each.size) for each in held)
    assert moves > 0
    for adapter, data in reads:
        assert torch.equal(data.cpu(), shelf.bytes(adapter))
    for adapter in held:
        tier.release(adapter.key)
    for adapter in shelf.adapters:
        tier.evict(adapter.key)
    assert tier.used == 0


def test_the_least_recently_used_goes_and_a_held_one_never(shelf):
    tier, (a, b, c, d, *_) = Tier(shelf, shelf.room(0, 3)), shelf.adapters
    tier.load(a), tier.load(b)
    tier.release(a.key), tier.release(b.key)
    tier.load(a)
    tier.release(a.key)
    tier.take_changes()
    tier.load(d)
    assert tier.take_changes() == ([d.key], [b.key])
    tier.evict(d.key)
    tier.load(c)
    assert tier.take_changes() == ([c.key], [a.key])


def test_views_follow_an_adapter_that_moves(shelf):
    tier, (a, b, _, d, *_) = Tier(shelf, shelf.room(0, 3)), shelf.adapters
    tier.load(a), tier.load(b)
    before = tier.pool[b.key].offset, tier.pool[b.key].adapter
    tier.release(a.key)
    tier.load(d)
    tier.acquire([b])
    assert tier.pool[b.key].offset != before[0]
    assert torch.equal(tier.pool[b.key].adapter.updates[0].pairs[0].a.cpu(), shelf.pairs[1].a)


def test_a_small_adapter_overtakes_a_large_one_that_can_be_abandoned(shelf, monkeypatch):
    monkeypatch.setattr(pool_module, "PIECE", shelf.room(0))
    tier, small, large = Tier(shelf, shelf.room(0, 7)), shelf.adapters[0], shelf.adapters[7]
    tier.hold(large.key, large.offset, large.size)
    tier.load(small)
    assert large.key not in tier.arrived and large.key in tier.reading
    tier.release(large.key)
    while large.key in tier.reading:
        tier.poll()
    assert (tier.used, tier.take_changes()) == (shelf.room(0), ([small.key], []))
