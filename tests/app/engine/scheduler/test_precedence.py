"""Priorities in the scheduler, on a stand-in for the model."""

import random

import pytest

from loramux.app.common.messages import Drop, PlacedImage, Unpin
from loramux.app.common.priority import BACKGROUND
from loramux.app.engine.scheduler import precedence
from loramux.app.engine.scheduler.encoder_cache import ImageLimits
from loramux.app.engine.span import window_reach
from tests.support.engine.pools import Shelf
from tests.support.engine.scheduling import VOCAB, Simulation, expected_tokens


@pytest.fixture(scope="module")
def shelf():
    return Shelf([8] * 6 + [16, 24, 32], width=8)


class Recording(Simulation):
    """It keeps each step's rows, as (id, priority, first position, tokens, whether they are a prompt's)."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.steps = []

    def launch(self, output):
        by_slot = {each.request_slot: each for each in self.batch.running.values()}
        rows = [(by_slot[span.request_slot], span) for span in output.spans]
        self.steps.append([(of.id, of.priority, span.start, span.length, bool(span.tokens)) for of, span in rows])
        return super().launch(output)

    def tokens_of(self, priority, step=-1):
        return sum(length for _, own, _, length, _ in self.steps[step] if own == priority)

    def check_answers(self):
        self.drain()
        for id, request in self.requests.items():
            assert self.tokens[id] == expected_tokens(request)


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


def random_server(shelf, rng):
    window = rng.choice([0, 0, 17])
    return Recording(
        shelf,
        room=rng.choice([shelf.room(8), shelf.room(8, 7, 0)]),
        pages=rng.choice([16, 30, 200]),
        window=window,
        window_pages=window and window_reach(window) + rng.choice([1, 6, 100]),
        states=rng.choice([0, 0, 6, 60]),
        dp_ranks=rng.choice([1, 1, 2]),
        late=rng,
        overlap=rng.random() < 0.8,
        max_running=rng.choice([1, 3, 16]),
        max_step_tokens=rng.choice([5, 37, 512]),
    )


def random_traffic(sim, rng, priorities, pins=False):
    stems = [text(rng.random(), 120) for _ in range(3)]
    for _ in range(200):
        adapter, event = rng.randrange(len(sim.shelf.adapters)), rng.random()
        if event < 0.25:
            sim.submit(
                rng.choice([None, 0, adapter, adapter]),
                rng.choice(stems)[: rng.randrange(rng.choice([30, 120]))] + text(rng.random(), 2),
                max_new_tokens=rng.choice([0, 1, 2, rng.randrange(40)]),
                prompt_logprobs=rng.random() < 0.3,
                guided=rng.random() < 0.2,
                n=rng.choice([1, 1, 3]),
                tenant=rng.choice("ab"),
                priority=priorities[int(rng.random() * len(priorities))],
            )
        elif event < 0.3 and sim.requests:
            sim.cancel(rng.choice(list(sim.requests)[-25:]))
        elif event < 0.31 and pins:
            sim.pin(adapter)
        elif event < 0.4 and pins:
            sim.handle(Unpin(str(adapter)))
        else:
            sim.step()
    sim.drain()


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.soak] * (n >= 10)) for n in range(100)])
def test_mixed_priorities_get_right_answers_and_leak_nothing(shelf, seed, monkeypatch):
    rng = random.Random(seed)
    for name, value in {"TOKENS": 12, "SEQUENCES": 2, "CONTEXT": 100}.items():
        monkeypatch.setattr(precedence, f"BACKGROUND_{name}", value)
    sim = random_server(shelf, rng)
    random_traffic(sim, rng, [-1, 0, 0, 7, BACKGROUND, BACKGROUND, BACKGROUND], pins=seed % 3 == 0)

    assert sim.ended.keys() == sim.requests.keys()
    for id, request in sim.requests.items():
        if not hasattr(request, "sampling"):  # a pin
            continue
        expected, output = expected_tokens(request), sim.ended[id]
        assert sim.tokens[id] == (expected if output.finish == "length" else expected[: len(sim.tokens[id])])
        assert not output.failure or (seed % 3 == 0 and output.failure.code == "no_adapter_room")
        if output.finish == "length" and request.sampling.prompt_logprobs:
            assert sim.scored[request.id] == list(range(len(request.input_ids) - 1))
    for step in sim.steps:
        prompts = {priority for _, priority, _, _, is_prompt in step if is_prompt}
        assert all(row[1] <= priority for row in step for priority in prompts)  # so they are of one priority
        if any(row[1] < BACKGROUND for row in step):
            assert sum(row[3] for row in step if row[1] == BACKGROUND) <= 12
    for adapter in shelf.adapters:
        sim.handle(Drop(adapter.key)), sim.handle(Unpin(adapter.key))
    sim.step()
    queue, lanes = sim.scheduler.queue, sim.scheduler.queue.lanes
    assert (sim.load.used_pages, sim.scheduler.adapters.used) == (0, 0)
    assert not (queue.priorities or queue._put_back or queue._tenants or any(vars(queue._turns).values()))
    assert not (lanes.held or lanes.blocked or lanes._closed or lanes._claimed or sim.scheduler._unmasked)


@pytest.mark.parametrize("seed", range(2))
def test_with_one_priority_the_steps_are_the_same_whichever_it_is(shelf, seed):
    runs = []
    for priority in 0, -3, BACKGROUND:
        random_traffic(sim := random_server(shelf, rng := random.Random(seed)), rng, [priority])
        runs.append([[(id, *rest) for id, _, *rest in step] for step in sim.steps])
    assert runs[0] == runs[1] == runs[2]


SCARCE = {
    "request slots": {"max_running": 4},
    "pages": {"pages": 14},
    "recurrent states": {"states": 8},
    "step tokens": {"max_step_tokens": 16},
    "adapter memory": {"room": (0, 1, 2)},
}


@pytest.mark.parametrize("low", [1, BACKGROUND])
@pytest.mark.parametrize("scarce", SCARCE)
def test_a_first_token_takes_as_few_steps_beside_a_backlog_as_alone(shelf, scarce, low):
    waits = []
    for backlog in 0, 20:
        limits = dict(SCARCE[scarce])
        sim = Recording(shelf, shelf.room(*limits.pop("room", range(6))), max_queue_wait=8, **limits)
        for n in range(backlog):
            sim.submit(n % 3, text(n, 40), max_new_tokens=25, priority=low)
        sim.keep_busy(12, {})
        people = [sim.submit(3 + n, text(n, 8)) for n in range(2)]
        sim.check_answers()  # so the backlog lost no token, and did not time out
        waits.append([sim.first_token[id] - 12 for id in people])
    assert waits[1] <= [wait + (scarce == "adapter memory") for wait in waits[0]]  # a step that evicts, then the copy


def test_the_lower_number_starts_first_and_equal_ones_keep_their_order(shelf):
    sim, priorities = Recording(shelf, shelf.room(0), max_running=1), [5, 0, -2, BACKGROUND, 5, 0]
    ids = [sim.submit(priority=priority) for priority in priorities]
    sim.check_answers()
    assert sorted(ids, key=sim.first_token.get) == [3, 2, 6, 1, 5, 4]


def test_growing_sequences_take_the_pages_of_later_ones_however_old(shelf):
    sim = Recording(shelf, shelf.room(0), pages=12)
    sim.submit(None, text(0, 60), max_new_tokens=100, priority=1)
    sim.keep_busy(3, {})
    person = sim.submit(None, text(1, 10), max_new_tokens=100)
    sim.keep_busy(101, {})
    assert sim.ended.keys() == {person} and sim.load.preemptions
    sim.check_answers()


def test_a_later_priority_closes_no_lane_of_a_sooner_one(shelf):
    sim = Recording(shelf, shelf.room(0))
    first = sim.submit(0, max_new_tokens=30)
    low = sim.submit(1, priority=1)
    sim.keep_busy(5, {})
    second = sim.submit(0)
    sim.check_answers()
    assert sim.first_token[first] < sim.first_token[second] <= 7 and sim.first_token[low] > 30


def test_a_lane_that_only_later_work_keeps_open_gives_way_though_people_wait_in_it(shelf):
    sim = Recording(shelf, shelf.room(0), max_running=2)
    sim.submit(0, max_new_tokens=300, priority=BACKGROUND)
    sim.submit(0, max_new_tokens=10)
    sim.keep_busy(3, {})
    other, same = sim.submit(1), sim.submit(0)
    sim.check_answers()
    assert sim.first_token[other] < sim.first_token[same] < 40


def test_background_work_has_whole_steps_alone_and_a_ration_while_people_are_about(shelf):
    sim = Recording(shelf, shelf.room(0), max_running=100, max_step_tokens=1000)
    sim.check_history = lambda sequence: None
    for n in range(250):
        sim.submit(None, text(n, 30), max_new_tokens=20, priority=BACKGROUND)
    sim.keep_busy(2, {})
    assert sim.tokens_of(BACKGROUND) == 1000
    person = sim.submit(None, text(0, 50), max_new_tokens=5)
    sim.step()
    assert [row[0] for row in sim.steps[-1]] == [person]
    sim.keep_busy(4 + int(precedence.LINGER), {})
    rationed = sim.steps[3:]
    assert all(0 < sim.tokens_of(BACKGROUND, n) <= precedence.BACKGROUND_TOKENS for n in range(3, len(sim.steps)))
    assert max(sum(row[1] == BACKGROUND and not row[4] for row in step) for step in rationed) == 64
    sim.keep_busy(2, {})
    assert len(sim.batch.running) > 90
    sim.check_answers()


def test_a_long_prompt_of_a_later_priority_comes_in_short_chunks_beside_a_stream(shelf):
    sim = Recording(shelf, shelf.room(0))
    sim.submit(None, max_new_tokens=3)
    sim.submit(None, text(0, 6000), max_new_tokens=1, priority=1)
    sim.check_answers()
    assert [sim.tokens_of(1, n) for n in range(3)] == [0, precedence.LATER_TOKENS, precedence.LATER_TOKENS]
    assert sim.tokens_of(1, 4) > precedence.LATER_TOKENS


def test_images_that_sit_out_do_not_keep_a_sooner_prompts_from_being_encoded(shelf):
    sim = Recording(shelf, shelf.room(0), images=ImageLimits(largest=40, step=12), max_step_tokens=200)

    def submit(priority):
        images = [PlacedImage(0, 1, 40, b"%d" % next(sim.ids))]
        return sim.submit(None, text(priority, 45), images=images, priority=priority, tenant=str(images))

    for _ in range(8):
        submit(1)
    sim.step()
    person = submit(0)
    sim.check_answers()
    assert min(sim.first_token, key=sim.first_token.get) == person


@pytest.mark.parametrize("priorities", [[BACKGROUND], [7, BACKGROUND]])
def test_a_pin_that_leaves_no_room_for_the_last_requests_refuses_them_and_the_steps_go_on(shelf, priorities):
    sim = Recording(shelf, shelf.room(8))
    sim.submit(None, max_new_tokens=1)  # background work yields only for a while after a sooner request
    sim.drain()
    ids = [sim.submit(0, max_new_tokens=30, priority=priority) for priority in priorities]
    for _ in range(4):
        sim.step()
    pin = sim.pin(8)
    sim.drain()
    assert sim.ended[pin].finish == "stop"
    assert {sim.ended[id].failure.code for id in ids} == {"no_adapter_room"}
