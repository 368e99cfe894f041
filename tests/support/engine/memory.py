"""An engine whose pages and adapters contend for one small pool, and that sleeps in the middle of its work."""

from loramux.app.common.messages import MEMORY_PARTS, Pin, Sleep, Unpin, Wake
from loramux.app.engine.runner import memory
from tests.support.engine.pauses import order
from tests.support.engine.speculation import spell

NAMES = [f"copy {n}" for n in range(6)]


def shrink_host(monkeypatch, size):
    """Engines on a CPU then take so many bytes for adapters, and as many for the KV cache."""
    monkeypatch.setattr(memory, "MIB", 256)
    monkeypatch.setattr(memory, "free_memory", lambda: size / memory.CPU_SHARE)


def contend(harness, longest, between=lambda: None):
    """Long prompts take the pool, adapters take it from under running sequences, and long prompts take it again.

    Its adapters are NAMES. Returns the results. `between` is called twice, while sequences run.
    """
    options = {"logprobs": True, "temperature": 1.0}
    results = harness.run(harness.request(spell(longest, n), seed=n, **options) for n in range(8))
    results += [harness.submit(harness.request(spell(40, n), max_new_tokens=30, seed=n, **options)) for n in range(2)]
    while not results[-1].tokens:
        harness.step()
    results += [harness.submit(harness.request(spell(20, n), name, seed=n, **options)) for n, name in enumerate(NAMES)]
    for waited in results[-len(NAMES)], results[-1]:
        while not waited.tokens:
            harness.step()
        between()
    return results + harness.run(harness.request(spell(longest, 9 + n), NAMES[n], seed=n, **options) for n in range(4))


def record_resizes(harness):
    """Returns a list that gets, whenever the arena changes its size, by how much and how many pages moved."""
    pool, resizes, sizes = harness.engine.runner.kv._pool, [], [harness.engine.runner.budget.adapter_bytes]
    resize = pool.resize

    def recording(size, pages):
        before = pool.places.copy()
        resize(size, pages)
        resizes.append((size - sizes.pop(), int((before != pool.places).sum())))
        sizes.append(size)

    pool.resize = recording
    return resizes


def sleep_and_wake(harness, asleep=lambda: None):
    """As trainers do it: all goes at once, an adapter is pinned meanwhile, and the parts come back one by one."""
    order(harness, Sleep(-1, list(MEMORY_PARTS)))
    asleep()
    name = next((lane.key for lane in harness.engine.scheduler.queue.lanes.held), NAMES[0])
    order(harness, Pin(-2, harness.adapters[name]))
    steps = harness.load.steps
    for part in MEMORY_PARTS:
        harness.step()
        assert (harness.load.steps, harness.load.adapter_bytes, harness.load.used_pages) == (steps, 0, 0)
        assert not harness.engine.busy
        order(harness, Wake(-3, [part]))
    harness.engine.handle(Unpin(name))
