"""One small server, overloaded and then stopped. Pausing its engine fills it, however fast the machine."""

import asyncio
import json
import resource
import signal
import socket
from collections import Counter
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from loramux.app.server.connections import SPARE_CONNECTIONS
from loramux.app.server.launch import OPEN_FILES
from tests.support.models.tiny import make_adapter
from tests.support.server.overload import BODY, KINDS, STALLS, client, memory, request
from tests.support.server.serving import engine_paused, scrape, serve, wait_until

pytestmark = pytest.mark.soak

RUNNING, QUEUE, MIB = 8, 10, 1 << 20
TENANT_KEY = "the-tenants-key"
SHORT = BODY | {"max_new_tokens": 2}


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overload")
    (folder / "keys.toml").write_text(f'[tenant]\nkey = "{TENANT_KEY}"\nprefixes = ["own/"]')
    flags = f"--max-running {RUNNING} --max-queue {QUEUE} --client-timeout 2 --max-adapter-labels 1 --gateway-metrics"
    flags += " --max-body-bytes 4MiB --max-buffered-bytes 18MiB --drain-timeout 600"
    flags += " --log-format json --log-requests prompts --sweep-after 1"
    flags = [*flags.split(), "--keys", folder / "keys.toml", "--store", folder / "store"]
    adapter = make_adapter(model_folder, folder / "adapter")
    with serve(model_folder, *flags, f"--adapter=a={adapter}", f"--adapter=b={adapter}") as server:
        server.http.headers["Connection"] = "close"
        server.store = folder / "store"
        yield server


def held(server):
    metrics = scrape(server)
    names = "sequences_waiting", "sequences_running", "kv_pages_used", "buffered_bytes"
    return sum(metrics(f"loramux_{name}") for name in names)


async def surge(server, count, stalls):
    """Returns how often each kind of client got each answer."""
    port, leaving = httpx.URL(server.url).port, asyncio.Event()
    kinds = [kind for kind in KINDS if stalls or kind not in STALLS[:2]]
    kinds = [kinds[n % len(kinds)] for n in range(count)]
    refused = scrape(server)("loramux_requests_total", outcome="queue_full")
    refused += sum(kind not in STALLS[:2] for kind in kinds) - QUEUE
    with engine_paused(server):
        tasks = [asyncio.create_task(client(port, kind, SHORT, 90_000, lambda _: leaving.wait())) for kind in kinds]
        await asyncio.to_thread(
            wait_until, lambda: scrape(server)("loramux_requests_total", outcome="queue_full") == refused
        )
        leaving.set()
    return Counter(zip(kinds, await asyncio.gather(*tasks), strict=True))


def test_ten_times_the_load_is_refused_and_leaves_nothing_behind(server):
    expected, answers, sizes = server.generate(**BODY)["output_ids"], Counter(), []
    for round in range(12):
        wait_until(lambda: not held(server))
        answers += asyncio.run(surge(server, 10 * (RUNNING + QUEUE), stalls=round in (0, 11)))
        sizes.append(memory(server))
    readers = {answer for (kind, answer) in answers if kind.startswith("reads")}
    assert readers == {"ok", "queue_full"}
    assert {answer for kind, answer in answers if kind in STALLS[:2]} == {"dropped", "client_timeout"}
    for early, late in zip(sizes[3], sizes[-1], strict=True):
        assert late - early < 16  # the eight rounds between them sent 120 MiB
    wait_until(lambda: not held(server))
    assert server.generate(**BODY)["output_ids"] == expected


def test_clients_that_leave_a_whole_reply_are_forgotten(server):
    sizes = []
    for _ in range(4):
        for _ in range(4):
            with engine_paused(server), ExitStack() as stack:
                for _ in range(4):
                    stack.enter_context(server.connect()).sendall(request(BODY, 2 * MIB))
                wait_until(lambda: server.http.get("/status").json()["sequences"] == 4)
                stack.close()
                wait_until(lambda: not scrape(server)("loramux_buffered_bytes"))
            wait_until(lambda: not held(server))
        sizes.append(memory(server)[0])
    assert sizes[-1] - sizes[0] < 32  # 96 MiB were sent between them


def test_bodies_are_bounded_together_and_a_tenant_gets_a_share(server):
    def post(size, key=None):
        headers = {"Connection": "keep-alive"} | ({"Authorization": f"Bearer {key}"} if key else {})
        return server.http.post("/generate", content=json.dumps(SHORT) + " " * size, headers=headers)

    with engine_paused(server), ExitStack() as stack:
        stack.enter_context(server.connect()).sendall(request(SHORT, 3 * MIB, TENANT_KEY))
        wait_until(lambda: server.http.get("/status").json()["sequences"] == 1)
        assert post(2 * MIB, TENANT_KEY).json()["code"] == "server_busy"
        for _ in range(4):
            stack.enter_context(server.connect()).sendall(request(SHORT, 3 * MIB))
        wait_until(lambda: server.http.get("/status").json()["sequences"] == 5)
        refused = post(3 * MIB)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    wait_until(lambda: not held(server))
    assert post(3 * MIB, TENANT_KEY).is_success


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_not_read_is_dropped(server, stream):
    scored = {"input_ids": [5] * 500, "n": 12, "max_new_tokens": 2, "prompt_logprobs": True, "top_logprobs": 20}
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", httpx.URL(server.url).port))
        connection.sendall(request(scored | {"stream": stream}))
        wait_until(lambda: scrape(server)("loramux_buffered_bytes") > 50_000)
        wait_until(lambda: not held(server))
        answer = b""
        with suppress(ConnectionError):
            while received := connection.recv(MIB):
                answer += received
    assert answer.count(b'"finish_reason"') < 12


def test_stalled_clients_give_up_their_connections_to_new_ones(server):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, OPEN_FILES), hard))
    limit = 2 * (RUNNING + QUEUE) + SPARE_CONNECTIONS
    with ExitStack() as stack:
        for _ in range(limit + 200):
            stack.enter_context(server.connect()).sendall(request(SHORT)[:-5])
        assert server.generate(**SHORT)["finish_reason"] == "length"
        assert psutil.Process(server.process.pid).num_fds() < limit + 150
    wait_until(lambda: not held(server))


def test_endless_headers_and_a_stalled_upload_are_cut_short(server):
    with server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"x" * (64 * MIB))
    with server.connect() as connection:
        upload = request({}).replace(b"POST /generate", b"PUT /admin/adapters/up")[:-2]
        connection.sendall(upload.replace(b"Connection: close", b"Content-Type: multipart/form-data; boundary=b"))
        assert connection.recv(MIB).startswith(b"HTTP/1.1 408")


def test_labels_are_bounded_and_a_gateway_needs_no_key(server):
    for id in "a", "b":
        server.generate(**SHORT, adapter_id=id)
    metrics = scrape(server)
    assert [metrics("loramux_generated_tokens_total", adapter=label) for label in ("a", "b", "(other)")] == [2, 0, 2]
    names = {sample.name for sample in scrape(server, headers={"Authorization": ""}).samples}
    gauges = "num_requests_waiting num_requests_running kv_cache_usage_perc cache_config_info lora_requests_info"
    assert names == {f"vllm:{name}" for name in gauges.split()}


def test_a_lost_store_shows_at_once_and_no_version_is_served_on_trust(server):
    away = server.store.rename(server.store.with_name("away"))
    wait_until(lambda: scrape(server)("loramux_store_reachable") == 0)
    assert server.http.post("/generate", json=SHORT | {"adapter_id": "a"}).json()["code"] == "store_unreachable"
    assert scrape(server)("loramux_stale_reads_total") == 0
    server.generate(**SHORT)
    headers = {"Authorization": f"Bearer {TENANT_KEY}"}
    told = server.http.post("/generate", json=SHORT | {"adapter_id": "own/a"}, headers=headers).json()
    assert told["code"] == "store_unreachable" and str(server.store) not in told["detail"]
    away.rename(server.store)
    server.generate(**SHORT, adapter_id="a")
    wait_until(lambda: scrape(server)("loramux_store_reachable") == 1)


def test_sigterm_fails_ready_finishes_what_is_open_and_leaves_a_json_log(server):
    with server.connect() as waiting:
        with engine_paused(server):
            waiting.sendall(request(BODY | {"prompt": "last\n\x1b words"}))
            wait_until(lambda: server.http.get("/status").json()["sequences"])
            server.process.send_signal(signal.SIGTERM)
            server.wait_for_log("Stopping")
            assert [server.http.get(path).status_code for path in ("/ready", "/health", "/metrics")] == [503, 200, 200]
            refused = server.http.post("/generate", json=BODY, headers={"Connection": "keep-alive"})
            assert (refused.json()["code"], refused.headers["connection"]) == ("shutting_down", "close")
        assert b'"completion_tokens":32' in waiting.makefile("rb").read()
    assert server.process.wait(60) == 0
    lines = [json.loads(line) for line in server.log().splitlines()]
    assert "engine ready" in [line["event"] for line in lines]
    assert [line for line in lines if line["level"] == "error"] == []
    assert (lines[-1]["outcome"], lines[-1]["prompts"]) == ("ok", ["last\n\x1b words"])
