"""A server whose surroundings fail it: nobody reads its stderr, and the hub does not answer."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from loramux.app.common.log_relay import BACKLOG
from tests.support.server.serving import scrape, serve, wait_until

pytestmark = pytest.mark.soak

LOST = "loramux_log_lines_lost_total"
LARGE = 1 << 20


@pytest.fixture(scope="module")
def no_hub(tmp_path_factory):
    """The environment of a hub at a port that is ours, and refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        home = tmp_path_factory.mktemp("hub")
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }


@pytest.fixture(scope="module")
def server(model_folder, no_hub):
    """Its stderr is a pipe to `cat`, which is its child and copies it to the log."""
    piped = ["bash", "-c", 'exec "$@" 2> >(exec cat)', "bash", sys.executable, "-m", "loramux", "serve", model_folder]
    flags = "--log-format", "json", "--log-requests", "prompts", "--adapter-fallback", "hf://"
    with serve(model_folder, *flags, command=piped, env=no_hub) as server:
        [server.reader] = [child for child in psutil.Process(server.process.pid).children() if child.name() == "cat"]
        yield server


def test_an_unreachable_hub_is_a_503_for_an_adapter(server):
    replies = (
        server.http.put("/admin/adapters/a", json={"source": "hf://org/repo"}),
        server.http.post("/generate", json={"prompt": "Hi", "adapter_id": "org/repo"}),
    )
    assert [(reply.status_code, reply.json()["code"]) for reply in replies] == [(503, "source_unreachable")] * 2
    assert "Traceback" not in server.log()


def test_an_unreachable_hub_is_named_for_a_base(no_hub):
    command = [sys.executable, "-m", "loramux", "serve", "org/model", "--port", "0", "--device", "cpu"]
    ended = subprocess.run(command, env=os.environ | no_hub, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "the Hugging Face hub did not give it" in ended.stderr and "Traceback" not in ended.stderr


def log_a_large_line(server, request_id):
    """The log has a chat's whole messages, and the template leaves `name` out of the prompt."""
    body = {"messages": [{"role": "user", "content": "Hi", "name": "n" * LARGE}], "max_tokens": 1}
    server.http.post("/v1/chat/completions", json=body, headers={"X-Request-Id": request_id}).raise_for_status()


def test_it_serves_while_nobody_reads_its_log_and_counts_what_is_lost(server):
    sent = BACKLOG // LARGE + 4
    server.reader.suspend()
    try:
        for number in range(sent):
            log_a_large_line(server, f"unread-{number}")
        wait_until(lambda: scrape(server)(LOST) == 4)
    finally:
        server.reader.resume()
    server.wait_for_log('"lines": 4, "event": "Lines of the log were lost.*\n')
    ids = [json.loads(line).get("request_id", "") for line in server.log().splitlines()]
    assert [id for id in ids if id.startswith("unread-")] == [f"unread-{number}" for number in range(sent - 4)]


@pytest.mark.skipif(sys.platform != "linux", reason="it reaches other processes' descriptors through /proc")
def test_no_process_of_it_waits_for_the_reader(server):
    processes = [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children(recursive=True)]
    processes.remove(server.reader)
    assert server.engine_pid in [process.pid for process in processes]
    with ThreadPoolExecutor(1) as pool:
        server.reader.suspend()
        try:
            for process in processes:  # far more than a pipe holds, as native code would write it
                pool.submit(Path(f"/proc/{process.pid}/fd/2").write_bytes, b"{}\n" * 100_000).result(60)
        finally:
            server.reader.resume()


def test_it_serves_and_stops_cleanly_once_the_reader_has_gone(server):
    before = scrape(server)(LOST)
    server.reader.kill()
    wait_until(lambda: server.generate(prompt="Hi", max_new_tokens=1) and scrape(server)(LOST) > before)
    server.process.terminate()
    assert server.process.wait(30) == 0
