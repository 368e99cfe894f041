"""SIGHUP: the keys are read again, and no process ends. A fleet's part is in tests/app/fleet/."""

import json
import os
import pty
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPResponse
from unittest.mock import patch

import psutil
import pytest

from loramux.app.api.serving.quota import RateLimit
from loramux.app.common.errors import Problem
from tests.support.server.keys import bearer, hang_up, table
from tests.support.server.processes import children, gone
from tests.support.server.serving import engine_paused, scrape, serve, wait_until
from tests.support.server.shared import API_KEY, key_of

SHORT = {"input_ids": [5], "max_new_tokens": 2, "ignore_eos": True}
# Runs the server with the terminal that its first argument names as its controlling terminal and its stdin.
IN_A_TERMINAL = """
import fcntl, os, signal, sys, termios
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
os.setsid()
os.dup2(os.open(sys.argv[1], os.O_RDWR), 0)
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(sys.executable, [sys.executable, "-m", "loramux", "serve", *sys.argv[2:]])
"""


@pytest.fixture
def load(server, world):
    """Gives the shared server its usual keys and these tables, and returns the log's line on that."""
    path = world.root / "keys.toml"
    usual = path.read_text()

    def load(*tables):
        path.write_text(usual + "".join(tables))
        return hang_up(server)

    yield load
    assert "Read the keys again" in load()


def ask(server, key, **body):
    return server.http.post("/generate", json=SHORT | body, headers=bearer(key))


def status(server, key):
    return server.http.get("/status", headers=bearer(key))


def test_a_key_is_added_rotated_and_removed(server, load):
    assert ask(server, "first").status_code == 401
    assert "added=['turns'] changed=[] removed=[]" in load(table("turns", "first"))
    assert ask(server, "first").status_code == 200
    wait_until(lambda: status(server, "first").json()["requests"] == 1)

    assert "added=[] changed=['turns'] removed=[]" in load(table("turns", "second"))
    assert ask(server, "first").status_code == 401
    assert status(server, "second").json()["generated_tokens"] == 2
    assert ask(server, "second", adapter_id="a").status_code == 404

    load(table("turns", "second", prefixes=[""]))
    assert ask(server, "second", adapter_id="a").status_code == 200

    assert "added=[] changed=[] removed=['turns']" in load()
    assert ask(server, "second").status_code == 401
    assert server.http.post("/generate", json=SHORT, headers={"Authorization": f"Bearer {API_KEY}"}).is_success
    assert key_of("first") not in server.log() and key_of("second") not in server.log()


def test_a_bad_file_changes_nothing(server, world, load):
    path = world.root / "keys.toml"
    load(table("stays", "stays"))
    for spoil, cause in [
        (lambda: path.write_text(""), "has no keys"),
        (lambda: path.write_text(table("new", "new") + f'[cut]\nkey = "{key_of("cut")}'), "is not TOML"),
        (lambda: path.write_text(table("new", "new") + table("bad", "bad", prefixes=["acme"])), "in [bad], prefix 1"),
        (lambda: path.write_bytes(table("new", "new").encode("utf-16")), "is not UTF-8"),
        (lambda: None, "No such file"),
        (lambda: os.mkfifo(path), "is a pipe"),
    ]:
        path.unlink(missing_ok=True)
        spoil()
        try:
            line = hang_up(server)
        finally:
            path.unlink(missing_ok=True)
        assert "Kept the old keys" in line and cause in line and key_of("") not in line
        assert [status(server, key).status_code for key in ("stays", "acme", "new")] == [200, 200, 401]
        assert server.http.get("/status", headers={"Authorization": ""}).status_code == 401


def test_running_requests_outlast_a_rotation_and_end_with_a_removal(server, load):
    load(table("rotated", "old", max_sequences=1), table("named", "renamed"), table("removed", "removed"))
    with ThreadPoolExecutor(3) as pool, engine_paused(server):
        replies = {key: pool.submit(ask, server, key) for key in ("old", "renamed", "removed")}
        wait_until(lambda: all(status(server, key).json()["sequences"] == 1 for key in replies))
        load(table("rotated", "new", max_sequences=1), table("renamed", "renamed"))
        assert replies["removed"].result().json()["code"] == "unauthorized"  # without a step of the engine
        assert ask(server, "new").json()["code"] == "too_many_sequences"
    assert [replies[key].result().status_code for key in ("old", "renamed")] == [200, 200]


@pytest.mark.parametrize("upload", [False, True])
def test_a_body_that_is_held_back_does_not_outlast_its_key(server, world, load, upload):
    load(table("slow", "leaked", role="admin", prefixes=[""]))
    files = [("files", (path.name, path.read_bytes())) for path in (world.root / "a").glob("adapter_*")]
    content = {"files": files} if upload else {"json": {"source": str(world.root / "a")}}
    request = server.http.build_request("PUT", "/admin/adapters/held-back", headers=bearer("leaked"), **content)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with server.connect() as client:
        client.sendall(f"PUT {request.url.path} HTTP/1.1\r\n{head}Expect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in client.recv(99)  # its key has been checked
        load(table("slow", "fresh", role="admin", prefixes=[""]))
        client.sendall(request.read())
        reply = HTTPResponse(client)
        reply.begin()
        assert (reply.status, json.loads(reply.read())["code"]) == (401, "unauthorized")
    assert server.http.get("/admin/adapters/held-back").status_code == 404


def test_a_debt_outlasts_a_rotation_but_not_its_limit(server, load):
    load(table("limited", "before", tokens_per_minute=1))
    assert ask(server, "before", n=16).status_code == 200
    wait_until(lambda: ask(server, "before").status_code == 429)
    load(table("limited", "after", tokens_per_minute=1))
    assert ask(server, "after").json()["code"] == "rate_limited"
    load(table("limited", "after"))
    assert ask(server, "after").status_code == 200


@pytest.mark.parametrize(
    ("before", "spent", "after", "left"),
    [(10, 4, 10, 6), (10, 4, 100, 96), (10, 4, 5, 1), (1000, 900, 5, 0), (None, 50, 5, 5), (10, 30, 100, 70)],
)
def test_what_was_spent_counts_against_a_new_limit(before, spent, after, left):
    with patch("time.monotonic", return_value=1000.0):
        limit = RateLimit("requests")
        limit.set(before)
        limit.spend(spent)
        limit.set(after)
        for _ in range(left):
            limit.check()
            limit.spend(1)
        with pytest.raises(Problem) as refusal:
            limit.check()
    assert refusal.value.retry_after == -(-60 // after)


def test_an_id_that_gets_a_tenant_stops_sharing_its_copy_in_memory_and_stays_pinned(server, world, load):
    def shown():
        return server.http.get("/admin/adapters/newcomer/a").json()

    server.http.put("/admin/adapters/newcomer/a", json={"source": str(world.root / "a"), "pinned": True})
    try:
        expected = server.generate(adapter_id="a", temperature=0, **SHORT)["output_ids"]
        loads = scrape(server)("loramux_adapter_loads_total", tier="host")
        load(table("newcomer", "newcomer", prefixes=["newcomer/"]))
        wait_until(lambda: shown()["tier"] == "device")
        assert len(shown()["residency"]) == 1
        assert scrape(server)("loramux_adapter_loads_total", tier="host") > loads
        assert ask(server, "newcomer", adapter_id="newcomer/a", temperature=0).json()["output_ids"] == expected
    finally:
        server.http.delete("/admin/adapters/newcomer/a")


def with_argument(processes, argument):
    for process in processes:
        with suppress(psutil.Error):  # another may have ended
            if argument in process.cmdline():
                yield process


def test_no_child_ends_when_every_process_gets_the_signal(server, load):
    family = [psutil.Process(server.engine_pid), *with_argument(children(server), "loramux.app.registry.packer")]
    for child in family:
        child.send_signal(signal.SIGHUP)
    load()
    assert server.generate(**SHORT)
    assert len(family) == 2 and not any(map(gone, family))


def in_a_terminal(model_folder, terminal, *flags, **options):
    command = [sys.executable, "-c", IN_A_TERMINAL, os.ttyname(terminal), str(model_folder)]
    return serve(model_folder, *flags, command=command, **options)


@pytest.mark.soak
def test_a_server_with_a_file_of_keys_reads_it_during_its_start_and_outlives_its_terminal(model_folder, tmp_path):
    window, terminal = pty.openpty()
    path, admin = tmp_path / "keys.toml", {"role": "admin", "prefixes": [""]}
    os.mkfifo(path)

    def change_the_key_before_the_port_is_taken():
        with path.open("w") as pipe:  # the server waits here, at its first reading
            (process,) = with_argument(psutil.Process().children(), str(path))
            path.unlink()
            path.write_text(table("root", "second", **admin))
            process.send_signal(signal.SIGHUP)
            pipe.write(table("root", "first", **admin))

    options = {"env": {"LORAMUX_ADMIN_KEY": ""}, "wait": False, "stop_engine": True}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(change_the_key_before_the_port_is_taken)
        with in_a_terminal(model_folder, terminal, "--keys", path, **options) as server:
            server.wait_for_log("Read the keys again")
            assert [status(server, key).json()["code"] for key in ("first", "second")] == ["unauthorized", "not_ready"]
            path.write_text(table("root", "third", prefixes=[""]))
            assert "no admin key left" in hang_up(server)
            path.write_text(table("root", "third", **admin))
            os.kill(server.engine_pid, signal.SIGHUP)  # which is still importing
            os.kill(server.engine_pid, signal.SIGCONT)
            assert "changed=['root']" in hang_up(server, lambda: os.close(window))
            server.wait_for_log(r"\bReady\b")
            assert ask(server, "third").status_code == 200
    os.close(terminal)


@pytest.mark.soak
def test_a_server_without_one_stops_with_its_terminal(model_folder):
    window, terminal = pty.openpty()
    with in_a_terminal(model_folder, terminal, wait=False, stop_engine=True) as server:
        assert server.http.get("/health").is_success
        family = children(server)
        os.close(window)
        assert server.process.wait(120) == 0
        wait_until(lambda: all(map(gone, family)))
    os.close(terminal)
