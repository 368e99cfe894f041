"""A server of several ranks: it answers, and it ends as a whole however one of its processes ends."""

import json
import os
import re
import shutil
import signal

import psutil
import pytest

from tests.support.models.experts import EVERYTHING, make_moe
from tests.support.models.tiny import load_oracle, make_adapter, oracle_logprobs
from tests.support.server.processes import LONG, children, fail_to_start, gone
from tests.support.server.serving import serve, wait_until

ON_REQUEST = pytest.mark.ranks


def follower_pids(server):
    return json.loads(re.search(r"pids=(\[.*?\])", server.log())[1])


@pytest.mark.parametrize(
    ("ranks", "victim", "sent", "cause"),
    [
        pytest.param(2, 1, signal.SIGKILL, "Rank 1 was killed", marks=pytest.mark.soak),
        pytest.param(4, 2, signal.SIGTERM, "Rank 2 exited on signal 15", marks=ON_REQUEST),
        pytest.param(2, 0, signal.SIGKILL, "The engine was killed", marks=ON_REQUEST),
        pytest.param(2, 1, signal.SIGSTOP, "--engine-timeout", marks=ON_REQUEST),
    ],
)
def test_when_a_rank_fails_every_request_and_process_ends(model_folder, tmp_path, ranks, victim, sent, cause):
    adapter, ids = make_adapter(model_folder, tmp_path / "adapter"), [0, 40, 50, 60]
    flags = "--tensor-parallel", ranks, "--max-running", 1, "--engine-timeout", 10 if sent == signal.SIGSTOP else 600
    with serve(model_folder, *flags) as server:
        server.add("a", adapter)
        reply = server.generate(input_ids=ids, adapter_id="a", max_new_tokens=1, temperature=0, logprobs=True)
        best = oracle_logprobs(load_oracle(model_folder, adapter), ids)[-1].max(0)
        assert reply["output_ids"] == [best.indices.item()]
        assert reply["output_logprobs"] == pytest.approx([best.values.item()], abs=1e-4)

        family, pids = children(server), [server.engine_pid, *follower_pids(server)]
        if psutil.LINUX:
            addresses = {each.laddr.ip for pid in pids for each in psutil.Process(pid).net_connections()}
            assert addresses == {"127.0.0.1"}
        with server.http.stream("POST", "/generate", json=LONG | {"n": 64, "stream": True}) as stream:
            lines = stream.iter_lines()
            assert "output_ids" in next(lines)
            os.kill(pids[victim], sent)
            *_, last, _ = filter(None, lines)
        error = json.loads(last.removeprefix("data: "))["error"]
        assert (error["status"], error["code"]) == (503, "engine_failed") and cause in error["detail"]
        assert server.process.wait(30) == 1
        wait_until(lambda: all(map(gone, family)))


@ON_REQUEST
@pytest.mark.parametrize("loaded", [False, True])
def test_a_rank_that_ends_with_no_request_open_ends_the_server(model_folder, loaded):
    with serve(model_folder, "--tensor-parallel", 2, wait=loaded) as server:
        server.wait_for_log("ranks started")
        family = children(server)
        os.kill(follower_pids(server)[0], signal.SIGKILL)
        assert server.process.wait(60) == 1 and "Rank 1 was killed" in server.log()
        wait_until(lambda: all(map(gone, family)))


@ON_REQUEST
def test_sigterm_ends_every_rank_and_leaves_no_files(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")
    with serve(model_folder, "--tensor-parallel", 2, env={"TMPDIR": str(folder)}) as server:
        family = children(server)
        server.process.terminate()
        assert server.process.wait(30) == 0
        wait_until(lambda: all(map(gone, family)))
        assert "Traceback" not in server.log() and not list(folder.glob("loramux-*"))


@ON_REQUEST
def test_three_ranks_serve_a_mixture_whose_heads_they_do_not_divide(tmp_path):
    model = make_moe(tmp_path / "model", "granitemoe")
    adapter, ids = EVERYTHING.write(model, tmp_path / "adapter"), [0, 40, 50, 60]
    with serve(model, "--tensor-parallel", 3, "--expert-parallel", "--data-parallel-attention") as server:
        server.add("a", adapter)
        reply = server.generate(input_ids=ids, adapter_id="a", max_new_tokens=5, temperature=0, logprobs=True)
    best = oracle_logprobs(EVERYTHING.oracle(model, adapter), ids + reply["output_ids"])[len(ids) - 1 : -1].max(1)
    assert reply["output_ids"] == best.indices.tolist()
    assert reply["output_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-4)


@ON_REQUEST
def test_refusals_end_the_start(model_folder, tmp_path):
    assert "Sizes that divide it: 1, 2, 4." in fail_to_start(
        model_folder, "--store", tmp_path / "a", "--tensor-parallel", 3
    )
    model = shutil.copytree(model_folder, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"intermediate_size": 160}))
    assert "config.json makes it [160, 64]" in fail_to_start(model, "--store", tmp_path / "b", "--tensor-parallel", 2)
