"""`loramux bench`, against the routes' server."""

import json
import random

from typer.testing import CliRunner

from loramux.app.cli.bench_load import Percentiles, Workload, percentiles
from loramux.app.cli.main import app
from tests.serving import ADMIN_KEY


def bench(server, *arguments):
    small = ["--prompt-tokens", "20", "--output-tokens", "6", "--url", server.url, "--admin-key", ADMIN_KEY]
    return CliRunner().invoke(app, ["bench", *small, *map(str, arguments)])


def test_it_counts_every_token_of_every_mix(server, tmp_path):
    result = bench(server, "a", "b", "--clients", 1, "--clients", 3, "--json", "--plot", tmp_path / "plot.svg")
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["results"]
    assert [(row["mix"], row["adapters"]) for row in rows[4:]] == [("base", 0), ("one", 1), ("uniform", 2), ("zipf", 2)]
    for row in rows:
        drawn = Workload([], 258, 20, 6).draw("base", 4 * row["clients"])
        assert row["output_tokens"] == sum(output for _, _, output in drawn)
        assert 0 < row["first_token_ms"]["p50"] <= row["first_token_ms"]["p99"] <= 1000 * row["seconds"] + 1
    assert "uniform" in (tmp_path / "plot.svg").read_text()


def test_without_ids_it_takes_the_servers_adapters(server):
    result = bench(server, "--mix", "uniform", "--clients", 2)
    row = next(line for line in result.stdout.splitlines() if "uniform" in line).split("│")
    assert int(row[3]) == len(server.http.get("/admin/adapters").json()["adapters"])


def test_a_refusal_ends_it_with_the_cause(server):
    result = bench(server, "nobody", "--mix", "one")
    detail = server.http.post("/generate", json={"prompt": "x", "adapter_id": "nobody"}).json()["detail"]
    assert (result.exit_code, result.stderr.splitlines()[-1]) == (1, f"Error: The server answered 404: {detail}")
    assert "--prompt-tokens" in bench(server, "--prompt-tokens", 400).stderr


def test_percentiles_are_by_nearest_rank():
    assert percentiles([n / 1000 for n in range(200, 0, -1)]) == Percentiles(100, 180, 198)
    assert percentiles([0.001]) == Percentiles(1, 1, 1)


def test_prompts_fit_an_adapter_whose_vocabulary_was_cut_to_its_tokenizer():
    """Qwen2.5 has 151,936 rows for 151,665 tokens, and the server refuses the others under such an adapter."""
    drawn = Workload(["a"], 151_936, 128, 1, random.Random(0)).draw("one", 64)
    assert max(max(ids) for _, ids, _ in drawn) < 151_665
