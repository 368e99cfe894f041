"""How a batch meets faults, from a stand-in for the server that has them on cue."""

import asyncio
from collections import Counter
from functools import partial

import httpx
import pytest

from loramux.app.cli.batch import sender
from loramux.app.cli.batch.lines import Job
from loramux.app.common.errors import Problem


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(sender, "PAUSE", 0)


def send(answer, lines=20, concurrency=8, patience=600, size=0):
    """Returns the results by line. A request's body is its line."""
    results = {}

    def record(line, result):
        assert results.setdefault(line, result) is result

    connect = partial(httpx.AsyncClient, base_url="http://server", transport=httpx.MockTransport(answer))
    jobs = (Job(n, str(n), n, "/generate", str(n).ljust(size).encode()) for n in range(lines))
    asyncio.run(sender.Sender(connect, concurrency, patience, record, lambda _: None).run(jobs))
    assert len(results) == lines
    return results


def failed(results):
    return {line: result.error.code for line, result in results.items() if result.error}


def test_a_line_that_always_fails_the_server_gets_its_error_and_others_are_tried_again():
    attempts = Counter()

    def answer(request):
        attempts[line := request.content] += 1
        if line == b"3":
            return httpx.Response(503, json={"code": "store_damaged", "detail": "…"})
        if line == b"4":
            raise httpx.ReadError("reset")
        if line == b"5" or (line == b"6" and attempts[line] < sender.ATTEMPTS):
            return httpx.Response(504, text="<html>\nGateway timeout")
        return httpx.Response(200, text='{\n"ok": 1}')

    results = send(answer)
    assert failed(results) == {3: "store_damaged", 4: "no_answer", 5: "http_504"}
    assert (attempts[b"3"], attempts[b"7"], bytes(results[7].response.body)) == (sender.ATTEMPTS, 1, b'{"ok":1}')


@pytest.mark.parametrize("silently", [False, True], ids=["connections break", "the machine vanishes"])
def test_a_server_that_is_away_for_long_fails_no_line(monkeypatch, silently):
    monkeypatch.setattr(sender, "QUIET", 0.01)
    served = probes = 0

    async def answer(request):
        nonlocal served, probes
        if served >= 5 and probes < 50:
            probes += request.method == "GET"
            if silently and request.method == "POST":
                await asyncio.Event().wait()
            raise httpx.ConnectError("refused")
        served += request.method == "POST"
        return httpx.Response(200, json={})

    assert not failed(send(answer)) and (served, probes) == (20, 50)


def test_a_long_outage_of_the_servers_store_fails_no_line():
    looks = 0

    def answer(request):
        nonlocal looks
        looks += request.url.path == "/status"
        if request.method == "POST" and looks < 50:
            return httpx.Response(503, json={"code": "store_unreachable", "detail": "…"})
        return httpx.Response(200, json={"store_reachable": looks >= 50})

    assert not failed(send(answer))


def test_it_gives_up_on_a_server_that_stays_away_and_on_one_that_is_not_ours():
    with pytest.raises(Problem, match=r"Loading\. .* run the command again"):
        send(lambda _: httpx.Response(503, json={"code": "not_ready", "detail": "Loading."}), patience=0)
    with pytest.raises(Problem, match="not a loramux server"):
        send(lambda _: httpx.Response(200, text="<html>"))


@pytest.mark.parametrize(("room", "size", "most"), [(99, 0, 40), (10, 0, 10), (99, 250, 4)])
def test_it_keeps_as_many_open_as_the_server_and_its_own_memory_allow(monkeypatch, room, size, most):
    monkeypatch.setattr(sender, "MOST_BYTES", 1000)
    monkeypatch.setattr(sender, "CALM", 1e6)
    open, seen, refused = set(), [], []

    async def answer(request):
        if len(open) == room:
            refused.append(request)
            return httpx.Response(429, json={})
        open.add(request)
        seen.append(len(open))
        for _ in range(30):  # turns of the loop
            await asyncio.sleep(0)
        open.remove(request)
        return httpx.Response(200, json={})

    assert not failed(send(answer, lines=200, concurrency=40, size=size))
    assert max(seen) == max(seen[100:]) == most and len(refused) <= 40
