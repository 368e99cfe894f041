"""A server's start and its ends. Each test spends its server, so each checks several things."""

import json
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.models.tiny import make_tokenizer
from tests.support.server.processes import LONG, children, fail_to_start, gone
from tests.support.server.serving import ADMIN_KEY, serve, wait_until


@pytest.mark.soak
@pytest.mark.parametrize(("fault", "cause"), [("dies", "killed"), ("sticks", "--engine-timeout")])
def test_when_the_engine_fails_every_request_ends_and_the_process_exits(model_folder, fault, cause):
    flags = ["--engine-timeout", "3"] if fault == "sticks" else []
    with serve(model_folder, "--max-running", "1", *flags) as server, ThreadPoolExecutor(2) as pool:
        family = children(server)
        with server.http.stream("POST", "/generate", json=LONG | {"n": 64, "stream": True}) as stream:
            lines = stream.iter_lines()
            assert "output_ids" in next(lines)
            os.kill(server.engine_pid, signal.SIGSTOP)
            waiting = [pool.submit(server.http.post, "/generate", json=LONG | {"stream": s}) for s in (True, False)]
            wait_until(lambda: server.http.get("/status").json().get("sequences", 72) == 72)
            if fault == "dies":
                os.kill(server.engine_pid, signal.SIGKILL)
            *_, last, done = filter(None, lines)
        with suppress(httpx.TransportError):  # on a busy machine, it may have exited by now
            assert server.http.get("/health").status_code == 503
        assert done == "data: [DONE]"
        errors = [json.loads(last.removeprefix("data: "))["error"], *(reply.result().json() for reply in waiting)]
        assert [(error["status"], error["code"]) for error in errors] == [(503, "engine_failed")] * 3
        assert server.process.wait(30) == 1
        assert cause in errors[0]["detail"] and cause in server.log()
        wait_until(lambda: all(map(gone, family)))


@pytest.mark.soak
@pytest.mark.parametrize("loaded", [False, True])
def test_when_the_api_process_dies_its_children_exit(model_folder, loaded):
    with serve(model_folder, wait=loaded, stop_engine=not loaded) as server:
        if not loaded:
            assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
            assert server.http.post("/generate", json=LONG).json()["code"] == "not_ready"
            os.kill(server.engine_pid, signal.SIGCONT)
        family = children(server)
        assert server.engine_pid in [child.pid for child in family]
        server.process.kill()
        wait_until(lambda: all(map(gone, family)))


@pytest.mark.soak
def test_a_server_without_keys_from_its_start_to_sigterm(model_folder, tmp_path):
    model = shutil.copytree(model_folder, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 2, "max_new_tokens": 7}))
    (tmp_path / "template.jinja").write_bytes("«{{ messages[0].content }}»\r\n".encode("utf-8-sig"))
    env = {"LORAMUX_ADMIN_KEY": "", "LORAMUX_MAX_CONTEXT": "400", "LORAMUX_LOGPROBS_MODE": "processed"}
    (deep := tmp_path / ("x" * 100)).mkdir()
    env["TMPDIR"] = str(deep)  # too long for the path of a socket
    with serve(model, "--chat-template", tmp_path / "template.jinja", env=env) as server:
        port = httpx.URL(server.url).port
        for headers, status in [
            ({"Authorization": "Bearer ignored"}, 200),
            ({"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}, 200),
            ({"Host": f"[::1]:{port}"}, 200),
            ({"Host": f"localhost.example:{port}"}, 403),
            ({"Host": "[broken"}, 403),
            ({"Origin": "https://pages.example"}, 403),
            ({"Origin": "http://localhost:1"}, 403),
            ({"Origin": "null"}, 403),
        ]:
            assert server.http.get("/admin/adapters", headers=headers).status_code == status, headers

        assert server.http.get("/status").json()["max_context"] == 400
        reply = server.generate(messages=[{"role": "user", "content": "hi"}], top_logprobs=5, ignore_eos=True)
        assert reply["usage"]["prompt_tokens"] == len(make_tokenizer().encode("«hi»", add_special_tokens=False))
        assert [len(top) for top in reply["top_logprobs"]] == [2] * 7

        family = children(server)
        with server.http.stream("POST", "/generate", json=LONG | {"max_new_tokens": 300, "stream": True}) as stream:
            server.process.terminate()
            assert stream.read().count(b'"finish_reason":"length"') == 4
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log()
        wait_until(lambda: all(map(gone, family)))


@pytest.mark.soak
def test_a_second_ctrl_c_ends_every_request_cleanly(model_folder):
    with serve(model_folder, "--max-running", "1") as server, server.connect() as stalled:
        stalled.sendall(
            b"POST /generate HTTP/1.1\r\nAuthorization: Bearer %b\r\nContent-Length: 9\r\n\r\n{" % ADMIN_KEY.encode()
        )
        with server.http.stream("POST", "/generate", json=LONG | {"n": 128, "stream": True}) as stream:
            server.process.send_signal(signal.SIGINT)
            server.wait_for_log("Stopping")
            server.process.send_signal(signal.SIGINT)
            *_, last, done = filter(None, stream.iter_lines())
        assert "shutting_down" in last and done == "data: [DONE]"
        assert (server.process.wait(15), stalled.recv(99)) == (0, b"")
        assert "Traceback" not in server.log()


@pytest.mark.soak
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--host", "0.0.0.0", "--admin-key", ""], "--admin-key"),
        (["--device", "cuda"], "--device cpu"),
        (["--kv-memory", "lots"], "512MiB"),
        (["--keys", "absent.toml"], "--keys"),
        (["--adapter", "support"], "ID=SOURCE"),
        (["--chat-template", "{% if %}"], "--chat-template"),
    ],
)
def test_a_bad_flag_is_named(model_folder, flags, named):
    assert named in fail_to_start(model_folder, *flags)


def test_a_port_in_use_is_named(model_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in fail_to_start(model_folder, "--port", taken.getsockname()[1])


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets two sockets bind one port")
def test_a_port_that_is_taken_during_the_start_is_named(model_folder, tmp_path):
    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", 0))

        def take(stderr):
            stderr.readline()  # the server has bound the port too, and has its slow imports ahead
            rival.listen()

        flags = "--port", rival.getsockname()[1], "--store", tmp_path
        assert "--port" in fail_to_start(model_folder, *flags, meanwhile=take)


@pytest.mark.soak
def test_a_model_that_the_engine_refuses_ends_the_start(model_folder, tmp_path):
    model = shutil.copytree(model_folder, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"hidden_act": "gelu"}))
    assert "'gelu' is not supported" in fail_to_start(model, "--store", tmp_path / "store")
