"""`priority` through the real server: its fields, the keys' bounds, the queue and host memory."""

import asyncio
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from loramux.app.api.serving.low_priority import LOADS, LowPriorityAdapters
from loramux.app.common.keys import read_keys
from loramux.app.common.priority import BACKGROUND, HIGHEST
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
    def post(priority, tokens):
        body = {"input_ids": [5, 6], "adapter_id": "a", "max_new_tokens": tokens, "ignore_eos": True}
        headers = {"X-Request-Id": f"{run}:{priority}"}
        return server.http.post("/generate", json=body | {"priority": priority}, headers=headers)

    def sequences():
        return (status := server.http.get("/status").json())["sequences"], status["running"]

    run, share = uuid.uuid4().hex, 25  # a quarter of the queue, and more than the batch holds
    server.generate(**SHORT, adapter_id="a")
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
        assert [each.result().json()["output_ids"] for each in sent] == [world.greedy("a", [5, 6], 100)] * share
        assert [each.result().status_code for each in others] == [200, 200]
    wait_until(lambda: server.log().count(run) == share + 3)
    assert set(re.findall(rf"{run}:(\d+)", server.log())[1:3]) == {"0", "9"}  # after the refusal


def test_low_priorities_hold_only_their_share_of_host_memory_and_of_the_loaders():
    async def run():
        gate, stacks = LowPriorityAdapters(budget=1200), [ExitStack() for _ in range(21)]
        named = [[SimpleNamespace(adapters=[(str(n), 1.0)])] for n in [0, *range(20)]]
        tasks = [asyncio.create_task(gate.reserve(*each)) for each in zip(named, stacks, strict=True)]

        async def let_in_after(*loaded):
            for n in loaded:
                gate.loaded(named[n], [SimpleNamespace(adapter=SimpleNamespace(size=100))])
            for _ in range(100):  # turns of the loop
                await asyncio.sleep(0)
            return sum(task.done() for task in tasks)

        assert await let_in_after() == 2  # of one adapter, whose size is not known yet
        assert await let_in_after(0) == 2 + LOADS
        assert await let_in_after(*range(10)) == 13
        stacks[0].close()
        assert await let_in_after() == 13  # its adapter has another user
        stacks[1].close()
        assert await let_in_after() == 14
        for task, stack in zip(tasks, stacks, strict=True):
            await task
            stack.close()
        assert not (gate._users or gate._sizes)

    asyncio.run(run())
