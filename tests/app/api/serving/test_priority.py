"""`priority` through the real server: its fields, the keys' bounds, the queue and host memory."""

import asyncio
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from loramux.app.api.auth.access import OPERATOR
from loramux.app.api.auth.callers import Caller
from loramux.app.api.serving.admission import Admission
from loramux.app.api.serving.buffers import Buffers
from loramux.app.api.serving.context import RequestContext, current_context
from loramux.app.api.serving.low_priority import LOADS, LowPriorityAdapters
from loramux.app.api.serving.request import GenerationRequest, Options
from loramux.app.common.errors import Problem
from loramux.app.common.keys import read_keys
from loramux.app.common.messages import EngineSettings, HostAdapter, Load
from loramux.app.common.priority import BACKGROUND, HIGHEST
from loramux.app.common.settings import Settings
from tests.support.server.serving import ADMIN_KEY, engine_paused, scrape, wait_until
from tests.support.server.shared import API_KEY, key_of

SHORT = {"prompt": "x", "max_new_tokens": 1}
WITH_A_FIELD = [
    ("/generate", SHORT),
    ("/generate", {"text": "x", "sampling_params": {"max_new_tokens": 1}}),
    ("/encode", {"text": "x"}),
    ("/v1/completions", {"prompt": "x", "max_tokens": 1}),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}),
    ("/v1/embeddings", {"input": "x"}),
    ("/v1/responses", {"input": "x", "max_output_tokens": 16}),
    ("/v1/messages", {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}),
    ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"max_tokens": 1}}),
    ("/pooling", {"input": "x"}),
]
WITHOUT = [("/", {"inputs": "x", "parameters": {"max_new_tokens": 1}}), ("/embed", {"inputs": "x"})]


def admitted_at(server, path, body, key=ADMIN_KEY, header=None):
    """The priority in the request's line of the log."""
    headers = {"Authorization": f"Bearer {key}"} | ({"X-Vllm-Priority": header} if header else {})
    reply = server.http.post(path, json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    line = server.wait_for_log(rf".*{reply.headers['x-request-id']}.*\n")[0]
    return int(found[1]) if (found := re.search(r"priority=(-?\d+)", line)) else 0


@pytest.mark.soak
def test_every_route_takes_it_in_the_body_or_in_vllms_header_which_wins(server):
    for path, body in WITH_A_FIELD:
        assert admitted_at(server, path, body | {"priority": 7}) == 7
        assert admitted_at(server, path, body | {"priority": 7}, header="0") == 0
    for path, body in WITHOUT:
        assert admitted_at(server, path, body, header="-3") == -3
    assert "usage" in server.generate(input_ids=[5], max_new_tokens=1, priority=1)  # it marks no body as SGLang's


@pytest.mark.parametrize(
    ("key", "got"),
    [
        (ADMIN_KEY, [HIGHEST, 0, 1, BACKGROUND]),
        (API_KEY, [0, 0, 1, BACKGROUND]),
        (key_of("acme-app"), [0, 0, 1, BACKGROUND]),
        (key_of("urgent"), [-5, 0, 1, BACKGROUND]),
        (key_of("patient"), [3, 3, 3, BACKGROUND]),
    ],
)
def test_a_key_may_always_go_lower_and_only_as_high_as_the_operator_allows(server, key, got):
    asked = HIGHEST, None, 1, BACKGROUND
    assert [admitted_at(server, "/generate", SHORT | {"priority": each}, key) for each in asked] == got
    assert admitted_at(server, "/generate", SHORT, key, header=str(HIGHEST)) == got[0]


def test_the_api_key_is_unbounded_where_there_is_no_other_tenant():
    assert read_keys(None, None, "key")["api"].highest_priority == HIGHEST


@pytest.mark.parametrize("value", ["high", 1.5, BACKGROUND + 1])
def test_a_value_that_is_no_priority_is_refused_by_name(server, value):
    in_body = server.http.post("/generate", json=SHORT | {"priority": value})
    in_header = server.http.post("/generate", json=SHORT, headers={"X-Vllm-Priority": str(value)})
    assert (in_body.status_code, in_header.status_code) == (400, 400)
    assert "priority" in in_body.json()["detail"] and "X-Vllm-Priority" in in_header.json()["detail"]


def test_background_work_leaves_the_queue_to_people_and_runs_after_them(server, world):
    """These need no adapter and no tokenizer, so each is with the engine by the time that /status counts it."""

    def post(priority, tokens):
        body = {"input_ids": [5, 6], "max_new_tokens": tokens, "ignore_eos": True}
        headers = {"X-Request-Id": f"{run}:{priority}"}
        return server.http.post("/generate", json=body | {"priority": priority}, headers=headers)

    def sequences():
        return (status := server.http.get("/status").json())["sequences"], status["running"]

    run, share = uuid.uuid4().hex, 25  # a quarter of the queue, and more than the batch holds
    wait_until(lambda: sequences() == (0, 0))
    with ThreadPoolExecutor(share + 2) as pool:
        with engine_paused(server):
            sent = [pool.submit(post, BACKGROUND, 100) for _ in range(share)]
            wait_until(lambda: sequences()[0] == share)
            refused = post(BACKGROUND, 100)
            assert (refused.status_code, refused.json()["code"]) == (429, "queue_full")
            assert scrape(server)("vllm:num_requests_waiting") == 0
            others = [pool.submit(post, 9, 1), pool.submit(post, 0, 1)]
            wait_until(lambda: sequences()[0] == share + 2)
        assert [each.result().json()["output_ids"] for each in sent] == [world.greedy(None, [5, 6], 100)] * share
        assert [each.result().status_code for each in others] == [200, 200]
    wait_until(lambda: server.log().count(run) == share + 3)
    assert set(re.findall(rf"{run}:(\d+)", server.log())[1:3]) == {"0", "9"}  # after the refusal


@pytest.mark.parametrize(("caller", "share"), [(OPERATOR, 400), (Caller("acme", prefixes=("acme/",)), 100)])
def test_images_and_arrays_count_against_a_low_prioritys_share_of_the_buffers(caller, share):
    limits = {"max_buffered_bytes": 1600, "max_body_bytes": 10}
    settings = Settings(engine=EngineSettings(model_folder=""), model="", served_model_name="", **limits)
    buffers, admission = Buffers(settings), Admission(settings, SimpleNamespace(load=Load()))

    def opens(priority, decoded):
        current_context.set(context := RequestContext("", buffers, None, caller=caller))
        context.hold(10)  # its body
        try:
            with admission.admit([GenerationRequest(input=[], adapters=[], options=Options(priority=priority))]):
                context.hold(decoded)
        except Problem:
            context.release()
            raise
        return context

    async def run():
        opens(1, 3 * share).release()  # one alone has room
        low = [opens(BACKGROUND, share // 2 - 10) for _ in range(2)]
        with pytest.raises(Problem, match="low priority"):
            opens(BACKGROUND, 0)
        opens(0, 3 * share - 10).release()
        low[0].release()
        opens(BACKGROUND, share // 2 - 10)

    asyncio.run(run())


class Asking:
    """A low-priority request for one adapter, from its wait for room until `end`."""

    def __init__(self, gate, name, priority=1, tenant=""):
        self._messages, self._held = asyncio.Queue(), ExitStack()
        caller = Caller(tenant, tenant=tenant)
        context = RequestContext("", None, self._messages.get, caller=caller, priority=priority)
        self.task = asyncio.create_task(gate.reserve([SimpleNamespace(adapters=[(name, 1.0)])], context, self._held))
        self.end = self._held.close

    def load(self, key):
        self.task.result()({HostAdapter(str(key), 0, 100)})

    def leave(self):
        self._messages.put_nowait({"type": "http.disconnect"})


async def let_in(requests):
    for _ in range(100):  # turns of the loop
        await asyncio.sleep(0)
    return [n for n, request in enumerate(requests) if request.task.done()]


def test_low_priorities_hold_only_their_share_of_host_memory_and_of_the_loaders():
    async def run():
        gate, names = LowPriorityAdapters(budget=1200), [0, *range(20)]
        asking = [Asking(gate, str(name)) for name in names]
        assert await let_in(asking) == [0, 1]  # of one adapter, whose size is not known yet
        asking[0].load(0)
        assert len(await let_in(asking)) == 2 + LOADS
        for n in range(1, 10):
            asking[n].load(names[n])
        assert len(await let_in(asking)) == 13
        asking[0].end()
        assert len(await let_in(asking)) == 13  # its adapter has another user
        asking[1].end()
        assert len(await let_in(asking)) == 14
        for request in asking:
            await request.task
            request.end()
        assert not any(value for value in vars(gate).values() if value != 1200)

    asyncio.run(run())


def test_each_version_of_a_split_counts_against_that_share():
    async def run():
        gate = LowPriorityAdapters(budget=300)
        split = [Asking(gate, "a@prod") for _ in range(4)]
        await let_in(split)
        for version, request in enumerate(split):
            request.load(version)
        later = [Asking(gate, "a@prod"), Asking(gate, "b")]
        for request, expected in zip(split, ([], [0], [0, 1]), strict=False):
            assert await let_in(later) == expected
            request.end()

    asyncio.run(run())


def test_that_room_goes_by_priority_and_then_to_tenants_in_turn_and_not_to_a_client_that_left():
    async def run():
        gate = LowPriorityAdapters(budget=200)
        for name in "xy":
            await let_in([holder := Asking(gate, name, tenant="a")])
            holder.load(name)
        asked = (BACKGROUND, "c"), (1, "a"), (1, "a"), (1, "b"), (1, "b")
        asking = [Asking(gate, str(n), *each) for n, each in enumerate(asked)]
        asking[3].leave()
        assert await let_in(asking) == [3] and asking[3].task.exception().code == "client_gone"
        asking[3].end()
        seen = {3}
        for n in 4, 1, 2, 0:
            holder.end()
            assert set(await let_in(asking)) == (seen := seen | {n})
            (holder := asking[n]).load(n)

    asyncio.run(run())
