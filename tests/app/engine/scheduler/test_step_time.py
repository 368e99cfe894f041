"""Steps that are cut by time, and prompts that are computed once, on made-up devices whose costs must be learned."""

import itertools
import random
from typing import NamedTuple

import pytest

from loramux.app.common.messages import EngineRequest, EngineSettings
from loramux.app.common.priority import BACKGROUND
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.scheduler import step_time
from loramux.app.engine.scheduler.interface import StepResult
from loramux.app.engine.scheduler.scheduler import Scheduler
from loramux.app.engine.scheduler.step_costs import StepCosts, Work
from tests.support.engine.pools import Shelf
from tests.support.engine.scheduling import VOCAB, Simulation, expected_tokens


class Device(NamedTuple):
    """A roofline, in seconds. A chunk's attention takes as long as if it had `tile` tokens at least."""

    weights: float
    token: float
    position: float
    pair: float
    tile: int = 0

    def __call__(self, work):
        dense = max(self.weights, 0.3 * self.weights + self.token * (work.rows + work.tokens))
        return dense + self.position * work.context + self.pair * max(work.pairs, self.tile * work.behind)


FAST = Device(3e-3, 16e-6, 31e-9, 1e-9)
SLOW = Device(60e-3, 270e-6, 440e-9, 9e-9)
SMALL_MODEL = Device(1.5e-3, 1.5e-6, 28e-9, 0.45e-9)


class Timed:
    """A scheduler whose steps overlap and take a device's time, give or take a twentieth. No model runs."""

    def __init__(self, device):
        self.scheduler = Scheduler(EngineSettings(model_folder=""), Budget(0, 20_000, 131_072))
        self.device, self.rng, self.ids, self.flight = device, random.Random(0), itertools.count(1), None

    def submit(self, length, output=1, **fields):
        id, sampling = next(self.ids), SamplingParams(max_new_tokens=output)
        request = EngineRequest(id=id, input_ids=[id] * length, sampling=sampling, vocab_size=1000, **fields)
        self.scheduler.handle(request, 0)

    def step(self):
        output = self.scheduler.schedule(0, {})
        if self.flight:
            self.scheduler.update(self.flight)
        work, self.flight = Work.of(output.spans), None
        if output:
            seconds = self.device(work) * self.rng.uniform(0.95, 1.05)
            self.flight = StepResult(output, [0] * len(output.sample_rows), {}, seconds=seconds)
        return work

    def streams(self, count=8):
        for _ in range(count):
            self.submit(self.rng.randint(100, 600), output=5000)
            self.step(), self.step()
        return self

    def prompt(self, length, **fields):
        """The steps that it takes."""
        self.submit(length, **fields)
        return list(itertools.takewhile(lambda work: work.tokens, iter(self.step, None)))


@pytest.mark.parametrize(
    ("device", "usual", "longest"),
    [(FAST, 0.055, 0.1), (FAST._replace(tile=512), 0.09, 0.15), (SMALL_MODEL, 0.055, 0.1), (SLOW, 0.34, 0.6)],
    ids=["fast", "unsplit attention", "small model", "slow"],
)
def test_a_long_prompt_keeps_steps_short_at_every_depth_and_takes_little_longer(device, usual, longest):
    alone = Timed(device).prompt(120_000)
    assert {work.tokens for work in alone[:-1]} == {8192}
    seconds = sorted(map(device, Timed(device).streams().prompt(120_000)))
    assert seconds[-1] < longest and seconds[len(seconds) * 9 // 10] < usual
    assert sum(seconds) < 1.25 * sum(map(device, alone))


def test_what_is_known_of_deep_prompts_outlasts_other_traffic():
    server = Timed(FAST).streams(2)
    server.prompt(60_000)
    for _ in range(300):
        server.submit(server.rng.randint(1, 200), output=server.rng.randint(1, 30))
        server.step(), server.step()
    deep = Work(2, 1000).with_chunk(100_000, 1000)
    assert server.scheduler.costs.seconds(deep) == pytest.approx(FAST(deep), rel=0.15)


def test_the_costs_ignore_a_step_that_was_held_up_and_follow_a_lasting_change():
    costs, rng = StepCosts(), random.Random(0)
    works = [Work(rows, 600 * rows).with_chunk(0, tokens) for rows in (1, 20, 200) for tokens in (0, 300, 4000)]
    assert not costs.known and costs.decoding(1, 1) == 0
    for device in FAST, FAST._replace(token=30e-6):
        for work in rng.choices(works, k=300):
            costs.record(work, device(work))
        costs.record(Work(5, 3000).with_chunk(0, 1500), 3.0)
        assert [costs.seconds(work) for work in works] == pytest.approx(list(map(device, works)), rel=0.15)
    by_rows = [costs.decoding(rows, 600) for rows in range(1, 600)]
    assert by_rows == sorted(by_rows)


def test_tenants_share_the_time_and_not_the_tokens():
    server = Timed(FAST).streams()
    server.submit(100_000, tenant="deep")
    while server.step().behind < 80_000:
        pass
    server.submit(10_000, tenant="shallow")
    work, (deep, shallow) = server.step(), server.flight.output.spans[-2:]
    assert FAST(work) < 0.06 and step_time.LEAST_CHUNK < deep.length < shallow.length / 3


@pytest.mark.parametrize("streams", [0, 4])
def test_short_prompts_do_not_wait_for_a_long_one_of_their_tenant_nor_stop_it(streams):
    server = Timed(FAST).streams(streams)
    server.submit(100_000)
    server.step()
    for _ in range(10):
        server.submit(3000)
    first_tokens = 0
    while first_tokens < 10:
        assert server.step().tokens
        first_tokens += len(server.flight.output.prefilled)
        assert any(len(span.pages) > 6000 and span.length > 300 for span in server.flight.output.spans)


@pytest.mark.parametrize(("priority", "times"), [(1, 5), (BACKGROUND, 2)])
def test_later_prompts_slow_a_stream_only_so_many_times_at_any_depth(priority, times):
    server = Timed(FAST).streams(2)
    server.prompt(30_000)
    steps = server.prompt(30_000, priority=priority)
    assert steps[-1].behind > 28_000
    assert max(FAST(work) / FAST(Work(*work[:2])) for work in steps) < 1.5 * times


@pytest.fixture(scope="module")
def shelf():
    return Shelf([8], width=8)


KINDS = {"pages": {}, "windows": {"window": 17, "window_pages": 200}, "states": {"states": 40}}


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


def answered(sim):
    sim.drain()
    return all(sim.tokens[id] == expected_tokens(request) for id, request in sim.requests.items())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tenants", ["aaaa", "abab"])
@pytest.mark.parametrize("step_tokens", [70, 200, 2000])
def test_equal_prompts_that_arrive_together_are_computed_once(shelf, kind, tenants, step_tokens):
    """The engine's tenants take turns. Whether they share pages is up to the salt."""
    sim = Simulation(shelf, shelf.room(0), max_step_tokens=step_tokens, **KINDS[kind])
    for tenant in tenants:
        sim.submit(None, text(0, 500), tenant=tenant, max_new_tokens=1)
    assert answered(sim)
    assert sim.computed <= 500 + 3 * (72 if kind == "states" else 16)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step_tokens", [200, 2000])
def test_a_common_prefix_is_computed_once_or_twice_where_a_state_must_be_left_at_its_end(shelf, kind, step_tokens):
    sim = Simulation(shelf, shelf.room(0), max_step_tokens=step_tokens, **KINDS[kind])
    for n in range(6):
        sim.submit(None, text(0, 448) + text(n + 1, 100), max_new_tokens=1)
    assert answered(sim)
    assert sim.computed <= 448 + 6 * 100 + (448 + 4 * 64) * (kind == "states")


@pytest.mark.parametrize("seed", range(6))
def test_chunks_that_time_cuts_give_right_answers(shelf, seed, monkeypatch):
    monkeypatch.setattr(step_time, "LEAST_CHUNK", 3)
    rng, cpu = random.Random(seed), Device(10e-3, 2e-3, 1e-6, 2e-5)
    sim = Simulation(shelf, shelf.room(0), pages=60, late=rng, device=cpu, **list(KINDS.values())[seed % 3])
    for _ in range(25):
        ids = text(rng.randrange(3), rng.randrange(150)) + text(rng.random(), 3)
        asked = {"guided": rng.random() < 0.2, "prompt_logprobs": rng.random() < 0.2, "n": rng.choice([1, 1, 3])}
        sim.submit(None, ids, tenant=rng.choice("abc"), priority=rng.choice([0, 0, 1, BACKGROUND]), **asked)
        sim.keep_busy(rng.randrange(6), {})
    assert answered(sim) and not sim.load.used_pages
