"""`loramux bench`, against the routes' server."""

import json

from typer.testing import CliRunner

from loramux.app.cli.loadgen import measure
from loramux.app.cli.loadgen.driver import Percentiles, drive, percentiles
from loramux.app.cli.loadgen.workload import Workload
from loramux.app.cli.main import app
from tests.support.adapters.heads import make_classifier
from tests.support.server.serving import ADMIN_KEY, scrape


def bench(server, *arguments):
    small = ["--prompt-tokens", "20", "--output-tokens", "6", "--url", server.url, "--admin-key", ADMIN_KEY]
    return CliRunner().invoke(app, ["bench", *small, *map(str, arguments)])


def test_it_counts_every_token_of_every_mix(server, tmp_path):
    result = bench(server, "a", "b", "--clients", 1, "--clients", 3, "--json", "--plot", tmp_path / "plot.svg")
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["results"]
    assert [(row["mix"], row["adapters"]) for row in rows[4:]] == [("base", 0), ("one", 1), ("uniform", 2), ("zipf", 2)]
    for row in rows:
        drawn = Workload(requests=4 * row["clients"], prompt=20, output=6).draw("")
        assert row["output_tokens"] == sum(request.output for (request,) in drawn)
        assert 0 < row["first_token_ms"]["p50"] <= row["first_token_ms"]["p99"] <= 1000 * row["seconds"] + 1
    assert "uniform" in (tmp_path / "plot.svg").read_text()


def test_without_ids_it_takes_the_servers_adapters(server):
    result = bench(server, "--mix", "uniform", "--clients", 2)
    row = next(line for line in result.stdout.splitlines() if "uniform" in line).split("│")
    assert int(row[3]) == len(server.http.get("/admin/adapters").json()["adapters"])


def test_it_times_classifiers_apart_from_writers(server, world, tmp_path):
    make_classifier(world.model, world.root / "benched")
    server.add("a-classifier", world.root / "benched")
    try:
        result = bench(server, "--output-tokens", 0, "--clients", 2, "--json", "--plot", tmp_path / "plot.svg")
        assert result.exit_code == 0, result.output
        rows, drawn = json.loads(result.stdout)["results"], Workload(requests=8, prompt=20, output=0).draw("")
        assert [(row["adapters"], row["output_tokens"]) for row in rows] == [(0, 0), (1, 0), (1, 0), (1, 0)]
        assert {row["input_tokens"] for row in rows} == {sum(len(request.ids) for (request,) in drawn)}
        assert all(row["first_token_ms"]["p50"] > 0 and row["between_tokens_ms"] is None for row in rows)
        assert "Input tokens" in (tmp_path / "plot.svg").read_text()
        assert bench(server, "--mix", "uniform", "--clients", 1).exit_code == 0
        assert "/classify" in bench(server, "a-classifier", "--mix", "one").stderr
    finally:
        server.http.delete("/admin/adapters/a-classifier")


def test_a_refusal_ends_it_with_the_cause(server):
    result = bench(server, "nobody", "--mix", "one")
    detail = server.http.post("/generate", json={"prompt": "x", "adapter_id": "nobody"}).json()["detail"]
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (1, f"Error: The server answered 404: {detail}")
    assert "--prompt-tokens" in bench(server, "--prompt-tokens", 400).stderr


def test_percentiles_are_by_nearest_rank():
    assert percentiles([n / 1000 for n in range(200, 0, -1)]) == Percentiles(100, 180, 198)
    assert percentiles([0.001]) == Percentiles(1, 1, 1)


def test_prompts_fit_an_adapter_whose_vocabulary_was_cut_to_its_tokenizer(server, monkeypatch):
    """Qwen2.5 has 151,936 rows for 151,665 tokens, and the server refuses the others under such an adapter."""
    runs = []
    monkeypatch.setattr(measure, "drive", lambda *arguments: runs.append(drive(*arguments)) or runs[-1])
    assert bench(server, "a", "--mix", "one").exit_code == 0
    highest = max(max(reply.request.ids) for reply in runs[-1].replies)
    assert highest / server.http.get("/status").json()["vocab_size"] < 0.9


def test_prompts_share_prefixes_come_in_groups_and_are_sampled(server, monkeypatch):
    runs, before = [], scrape(server)("loramux_cached_tokens_total")
    monkeypatch.setattr(measure, "drive", lambda *arguments: runs.append(drive(*arguments)) or runs[-1])
    traffic = "--system-tokens", 32, "--group", 2, "--temperature", 0.7, "--top-p", 0.9, "--repetition-penalty", 1.1
    result = bench(server, "a", "b", "--mix", "uniform", "--clients", 1, "--requests", 8, *traffic)
    assert result.exit_code == 0, result.output
    sent = [reply.request for reply in runs[-1].replies]
    assert [request.adapter for request in sent] == [*"aabbaabb"]
    assert (len({tuple(each.ids) for each in sent}), len({tuple(each.ids[:32]) for each in sent})) == (4, 2)
    assert sent[0].sampling == {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
    assert scrape(server)("loramux_cached_tokens_total") - before >= 6 * 32
    assert "--system-tokens" in bench(server, "--system-tokens", 1000).stderr
    assert bench(server, "--top-p", 0.9).exit_code == 2
