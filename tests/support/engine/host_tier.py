"""The host tier of the prefix cache: in the scheduler's simulation, and a load that reaches it in a real engine."""

import random
from collections import deque

from loramux.app.engine.kv_cache.copies import PageKind
from loramux.app.engine.scheduler.interface import PagesCopied
from loramux.app.engine.scheduler.scheduler import Scheduler
from loramux.app.engine.span import PAGE_SIZE
from tests.support.engine.scheduling import next_state

GARBAGE = -1


def with_host_tier(sim, slots, rng, speed=0.5):
    """Give a new simulation so many slots of each kind. Each look finishes the next copy with the odds of `speed`.

    A copy reads and writes only as it finishes, so whatever later steps have done to its pages shows.
    """
    budget = sim.budget
    counts = {"host_window_pages": slots * bool(budget.window), "host_states": slots * bool(budget.states)}
    sim.budget = budget._replace(host_pages=slots, **counts)
    sim.scheduler = Scheduler(sim.settings, sim.budget)
    sim.batch, sim.copies, sim.speed = sim.scheduler.batch, deque(), speed
    host, poll, launch = {}, sim.poll, sim.launch

    def cells(order, page):
        if order.kind == PageKind.STATE:
            return sim.states, [(order.dp_rank, page)]
        device = sim.kv if order.kind == PageKind.FULL else sim.window_kv
        return device, [(order.dp_rank, page, offset) for offset in range(PAGE_SIZE)]

    def read(device, cell):
        try:
            return device[cell]
        except (KeyError, ValueError):  # never written, or an adapter's by now
            return GARBAGE

    def copy_some():
        poll()
        while sim.copies and rng.random() < sim.speed:
            order = sim.copies.popleft()
            assert len(set(order.slots)) == len(order.pages) and 0 < min(order.slots) <= max(order.slots) <= slots
            for page, slot in zip(order.pages, order.slots, strict=True):
                device, own = cells(order, page)
                if order.to_host:
                    host[order.dp_rank, order.kind, slot] = [read(device, cell) for cell in own]
                else:
                    device |= dict(zip(own, host[order.dp_rank, order.kind, slot], strict=True))
            sim.scheduler.update(PagesCopied(order.ticket))

    def queue_copies(output):
        sim.copies += output.copies
        result = launch(output)
        for sequence in output.prefilled:  # the stand-in for attention reads only the last position
            state = 0
            for position, token in enumerate(sequence.tokens[: sequence.computed]):
                state = next_state(state, token, position, sequence.key, sequence.adapter_start)
                assert sim.kv[sim.slot(sequence, position)] == state
        return result

    sim.poll, sim.launch = copy_some, queue_copies
    return sim


def conversations(harness, count, length, turns=2, **options):
    """Each turn's results. The conversations take turns with the adapters, and grow by their replies."""
    names, rng = [None, *harness.adapters], random.Random(0)
    texts, found = [rng.choices(range(20, 250), k=length + 7 * n) for n in range(count)], []
    options = {"max_new_tokens": 5, "logprobs": True} | options
    for _ in range(turns):
        found.append(
            harness.run([harness.request(ids, names[n % len(names)], **options) for n, ids in enumerate(texts)])
        )
        texts = [result.ids + rng.choices(range(20, 250), k=9) for result in found[-1]]
    return found
