"""`loramux batch`, against the routes' server."""

import json
import random
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import BatchError, BatchRequestCounts, Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from typer.testing import CliRunner

from loramux.app.cli.batch import lines as lines_module
from loramux.app.cli.batch import sender
from loramux.app.cli.batch.lines import ROUTES
from loramux.app.cli.main import app
from loramux.app.common.priority import BACKGROUND
from tests.support.models.tiny import make_model
from tests.support.server.batch_files import read_results, request_line, running_batch, survive_kills
from tests.support.server.serving import ADMIN_KEY, engine_paused, scrape, wait_until

CHAT = {"messages": [{"role": "user", "content": "Hé\u2028llo"}], "max_tokens": 3}


def short(n, adapter=None, **more):
    return request_line(f"id-{n}", {"input_ids": [2 + n], "adapter_id": adapter, "max_new_tokens": 2} | more)


class Files:
    def __init__(self, server, folder):
        self.server, self.source, self.target = server, folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.source.write_text("\n".join(lines) + "\n")

    def run(self, *flags, status=0, key=ADMIN_KEY):
        """Returns what it printed, and how many requests the server got."""
        before = self.server.http.get("/status").json()["requests"]
        arguments = self.source, self.target, "--url", self.server.url, "--api-key", key, *flags
        result = CliRunner().invoke(app, ["batch", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result, self.server.http.get("/status").json()["requests"] - before

    def ids(self):
        return [result["custom_id"] for result in read_results(self.target)]


@pytest.fixture
def files(server, tmp_path):
    return Files(server, tmp_path)


def test_each_line_gets_its_own_adapters_answer_in_openais_shapes_and_in_order(files, server, world):
    names, ids = ["b", None, "a", "b", "a"], [5, 6, 7]
    completion = {"prompt": ids, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    lines = [request_line(f"c{n}", completion | {"model": name}, "/v1/completions") for n, name in enumerate(names)]
    lines.append(request_line("chat", CHAT | {"model": "a", "priority": -1}, "/v1/chat/completions"))
    lines.append(request_line(7, {"model": "b", "input": "x"}, "/v1/embeddings"))
    files.write(lines)
    printed, _ = files.run("--json")
    assert BatchRequestCounts.model_validate_json(printed.stdout).to_dict() == {"total": 7, "completed": 7, "failed": 0}
    results = read_results(files.target)
    assert files.ids() == ["c0", "c1", "c2", "c3", "c4", "chat", 7] and len({each["id"] for each in results}) == 7
    for result, shape in zip(results, [Completion] * 5 + [ChatCompletion, CreateEmbeddingResponse], strict=True):
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert list(result["response"]) == ["status_code", "request_id", "body"]
        assert (result["error"], result["response"]["status_code"]) == (None, 200)
        shape.model_validate(result["response"]["body"])
        assert f"priority={BACKGROUND}" in server.wait_for_log(rf".*{result['response']['request_id']}.*\n")[0]
    got = [result["response"]["body"]["choices"][0]["token_ids"] for result in results[:5]]
    assert got == [world.greedy(name, ids, 4) for name in names]
    assert sorted(path.name for path in files.target.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_the_other_protocols_lines_run_too(files):
    bodies = {
        "/v1/responses": {"model": "a", "input": "x", "max_output_tokens": 16},
        "/v1/messages": CHAT | {"model": "b"},
        "/inference/v1/generate": {"model": "a", "token_ids": [5], "sampling_params": {"max_tokens": 1}},
        "/pooling": {"model": "b", "input": ["y", "z"]},
        "/encode": {"text": "x", "lora_path": "a"},
    }
    files.write([request_line(url, body, url) for url, body in bodies.items()])
    files.run()
    results = read_results(files.target)
    assert [result["error"] for result in results] == [None] * len(bodies)
    Response.model_validate(results[0]["response"]["body"])


def test_a_reply_that_an_abort_cut_short_is_asked_for_again(files, server, monkeypatch):
    monkeypatch.setattr(sender, "PAUSE", 0.01)
    options = {"max_tokens": 3, "ignore_eos": True}
    asked = [
        ("/v1/completions", {"prompt": "x"} | options),
        ("/v1/chat/completions", CHAT | options),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": options}),
        ("/generate", {"prompt": "x", "max_new_tokens": 3, "ignore_eos": True}),
        ("/generate", {"text": "x", "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}),
    ]
    files.write([request_line(n, body, url) for n, (url, body) in enumerate(asked)])
    wait_until(lambda: not server.http.get("/status").json()["sequences"])
    with ThreadPoolExecutor(1) as pool, engine_paused(server):
        run = pool.submit(files.run)
        wait_until(lambda: run.done() or server.http.get("/status").json()["sequences"] == len(asked))
        assert server.http.post("/abort_requests", json={}).json()["aborted"] == len(asked)
    assert "5 of 5 lines succeeded" in run.result()[0].stderr
    assert all('"length"' in line and "abort" not in line for line in files.target.read_text().splitlines())


def test_its_routes_are_the_servers_and_none_needs_an_admin(server):
    for path in ROUTES:
        reply = server.http.post(path, json={"?": 1}, headers={"Authorization": "Bearer the-key-of-acme-app"})
        assert reply.status_code in (400, 422), path


def test_a_bad_line_gets_an_error_in_its_place_and_stops_no_other(files, monkeypatch):
    monkeypatch.setattr(lines_module, "LONGEST", 5000)
    cases = [
        (short(0), None),
        ('{"custom_id": "cut", "url"', "invalid_json_line"),
        ("[" * 4000, "invalid_json_line"),
        ('"caf\udce9"', "invalid_json_line"),
        ("[]", "invalid_line"),
        (request_line(True, {}), "invalid_line"),
        ('{"custom_id": "no-body", "url": "/generate"}', "invalid_line"),
        (short(0, "a"), "duplicate_custom_id"),
        (short(1).replace("POST", "DELETE"), "invalid_method"),
        (request_line("load", {"lora_name": "a"}, "/v1/unload_lora_adapter"), "invalid_url"),
        (request_line("away", {}, "/generate/../pause"), "invalid_url"),
        (short(2, stream=True), "invalid_line"),
        (short(3, prompt="x" * 9000), "line_too_long"),
        (short(4, "nobody"), "adapter_not_found"),
        (request_line("openai", CHAT | {"model": "nobody"}, "/v1/chat/completions"), "model_not_found"),
        (request_line("sglang", {"text": "x", "lora_path": "nobody"}), "adapter_not_found"),
        (request_line("tgi", {"inputs": ""}, "/embed"), "validation"),
        (short(6, temperature=float("nan")), "invalid_json_line"),
        (short(5), None),
    ]
    files.source.write_bytes("\n\n".join(line for line, _ in cases).encode(errors="surrogateescape"))
    printed, _ = files.run()
    results = read_results(files.target)
    errors = [result["error"] and BatchError.model_validate(result["error"]) for result in results]
    assert [error and error.code for error in errors] == [code for _, code in cases]
    assert all(error.line == 2 * n + 1 and error.message for n, error in enumerate(errors) if error)
    assert (results[6]["custom_id"], results[13]["response"]["status_code"]) == ("no-body", 404)
    assert "17 failed. The first is line 3" in printed.stderr and "at `NaN" in errors[-2].message


def test_a_file_reads_alike_however_it_was_saved(files):
    lines = [short(0, "a"), request_line("é", CHAT, "/v1/chat/completions"), short(2)]
    files.write(lines)
    files.run()
    first, escaped = files.target.read_bytes(), [json.dumps(json.loads(line), separators=(",", ":")) for line in lines]
    for text in "\r\n".join(lines), "\r".join(escaped), "".join(f"\ufeff {line}\t\n \n" for line in lines):
        files.source.write_bytes(text.encode())
        assert files.run()[1] == 0 and files.target.read_bytes() == first
    files.target.write_bytes(b"\xef\xbb\xbf" + first.replace(b"\n", b"\r\n"))
    assert files.run()[1] == 0
    for content, cause in (b"", "empty"), (lines[0].encode("utf-16"), "not UTF-8"), (b"[\n {}\n]", "one whole JSON"):
        files.source.write_bytes(content)
        assert cause in files.run(status=1)[0].stderr


def test_it_goes_on_from_any_byte_with_nothing_lost_or_repeated(files):
    rng = random.Random(0)
    files.write([short(n, rng.choice(["a", "b", None])) for n in range(8)] + ["bad"])
    files.run()
    for trial in range(12):
        lines = files.target.read_bytes().splitlines(keepends=True)
        content = b"".join(rng.sample(lines, len(lines)))
        end = [len(content) - 1, content.index(b"\n"), 3][trial] if trial < 3 else rng.randrange(len(content))
        kept = [line for line in lines if line.rstrip() in content[:end]]
        files.target.write_bytes(content[:end] + b"\0" * 50 * (trial == 5))
        assert files.run()[1] == 8 - sum(b"id-" in line for line in kept)
        assert files.ids() == [*(f"id-{n}" for n in range(8)), None]
        assert set(kept) <= set(files.target.read_bytes().splitlines(keepends=True))


def test_mended_and_added_lines_run_and_failed_ones_only_on_request(files):
    files.write([short(0), "bad", short(2, "nobody"), short(3, "nobody")])
    files.run()
    files.target.chmod(0o600)
    files.write([short(9), short(0), short(2, "a"), short(3, "nobody")])
    assert files.run()[1] == 2 and files.ids() == ["id-9", "id-0", "id-2", "id-3"]
    assert [bool(result["error"]) for result in read_results(files.target)] == [False, False, False, True]
    assert (files.run()[1], files.run("--retry-failed")[1], len(files.ids())) == (0, 1, 4)
    assert files.target.stat().st_mode & 0o777 == 0o600


def test_a_file_with_other_results_is_refused_and_left_as_it_is(files):
    files.write([short(0), short(1, "nobody")])
    files.run()
    good, failed = files.target.read_bytes().splitlines(keepends=True)
    for lines, content, cause in [
        ([short(0, "a")], good + b'{"id":"ba', "line 1 of the input asked before it was changed"),
        ([short(5)], good, "'id-0', which no request"),
        ([short(5)], failed, "None of its lines"),
        ([short(0)], good + good, "a second time"),
        ([short(0)], good + b"notes", "line 2 is not one"),
        ([short(0)], good[:40] + b"\n" + good, "line 1 is not one"),
        ([short(0)], short(0).encode(), "line 1 is not one"),
        ([short(0)], b"\xff\xfe\x00", "line 1 is not one"),
    ]:
        files.write(lines)
        files.target.write_bytes(content)
        printed, sent = files.run(status=1)
        assert cause in printed.stderr and (sent, files.target.read_bytes()) == (0, content)


def test_a_wrong_key_or_path_stops_it_and_fails_no_line(files):
    files.write([short(0), "bad"])
    assert "refuses this key" in files.run(status=1, key="wrong")[0].stderr and files.ids() == [None]
    files.write([short(0), short(1)])
    assert "2 of 2 lines succeeded" in files.run()[0].stderr, "the bad line was mended meanwhile"
    files.target = files.target.parent / "absent" / "out.jsonl"
    assert "Cannot write" in files.run(status=1)[0].stderr
    files.target = files.source.parent
    assert "not a plain file" in files.run(status=1)[0].stderr
    files.source.unlink()
    assert "Cannot read" in files.run(status=1)[0].stderr


def test_a_second_run_is_refused_and_a_full_disk_loses_nothing(files, server):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    files.write([short(n) for n in range(20)])
    options = {"preexec_fn": small_disk, "stderr": subprocess.PIPE, "text": True}
    wait_until(lambda: not server.http.get("/status").json()["sequences"])
    with engine_paused(server), running_batch(server.url, files.source, files.target):
        wait_until(lambda: server.http.get("/status").json()["sequences"] == 20)
        assert "Another run is writing" in files.run(status=1)[0].stderr
    with running_batch(server.url, files.source, files.target, **options) as batch:  # the kill has freed the lock
        assert "Cannot write" in batch.communicate(timeout=120)[1] and batch.returncode == 1
    kept = files.target.read_bytes().splitlines()
    assert 0 < len(files.ids()) < 20
    files.run()
    assert len(files.ids()) == 20 and set(kept) < set(files.target.read_bytes().splitlines())


def test_lines_of_one_adapter_and_prefix_are_sent_together(files, server):
    rng = random.Random(0)
    stems = ["".join(rng.choices("abcdefgh", k=140)) for _ in range(3)]
    asked = [(rng.choice("ab"), rng.choice(stems)) for _ in range(24)]
    bodies = [{"adapter_id": name, "prompt": f"{stem}{n}", "max_new_tokens": 1} for n, (name, stem) in enumerate(asked)]
    files.write([request_line(str(n), body) for n, body in enumerate(bodies)])
    files.run("--concurrency", 1)
    results = read_results(files.target)
    when = [server.wait_for_log(result["response"]["request_id"]).start() for result in results]
    order = [each for _, each in sorted(zip(when, asked, strict=True))]
    assert order == sorted(order, key=order.index)
    assert (names := [name for name, _ in order]) == sorted(names, key=names.index)


def test_it_takes_what_room_the_queue_has_and_no_line_fails_for_it(files, server, monkeypatch):
    def refused():
        return scrape(server)("loramux_requests_total", outcome="queue_full")

    monkeypatch.setattr(sender, "PAUSE", 0.01)
    files.write([short(n) for n in range(60)])
    before = refused()
    with ThreadPoolExecutor(1) as pool:
        with engine_paused(server):
            run = pool.submit(files.run)
            wait_until(lambda: run.done() or refused() > before)
        assert "60 of 60 lines succeeded" in run.result()[0].stderr


@pytest.mark.soak
def test_it_survives_a_kill_of_either_side(tmp_path):
    """benchmarks/batch_scale.py runs the same with 100,000 lines."""
    survive_kills(make_model(tmp_path / "model", num_hidden_layers=1), tmp_path, 900, adapters=12, concurrency=16)
