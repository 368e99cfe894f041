"""examples/rl_loop.py against the routes' server."""

import re
import runpy
from statistics import fmean

import pytest

from tests.support.adapters.heads import logits_of, make_classifier
from tests.support.paths import ROOT
from tests.support.server.serving import ADMIN_KEY

EXAMPLE = ROOT / "examples" / "rl_loop.py"
ID = "rl/digits"


@pytest.fixture
def example(server):
    yield runpy.run_path(str(EXAMPLE))
    server.http.delete(f"/admin/adapters/{ID}").raise_for_status()


def test_it_learns_from_samples_of_the_weights_that_it_pushed(example, server, world, monkeypatch, capsys):
    monkeypatch.setenv("LORAMUX_ADMIN_KEY", ADMIN_KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    flags = ["--url", server.url, "--steps", "14", "--learning-rate", "0.01"]
    monkeypatch.setattr("sys.argv", ["rl_loop.py", str(world.model), *flags])
    example["main"]()
    output = capsys.readouterr().out
    steps = re.findall(rf"^{ID}@(\d+)  reward (\S+)  logprob gap (\S+)", output, re.MULTILINE)
    versions, rewards, gaps = ([float(value) for value in column] for column in zip(*steps, strict=True))
    assert versions == [versions[0] + step for step in range(14)]
    assert max(gaps) < 1e-3
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15, output
    assert output.endswith(f"Serving {ID}@{server.http.get(f'/admin/adapters/{ID}').json()['version']}\n")


def test_it_takes_its_reward_from_an_adapter_on_the_same_server(example, server, world, monkeypatch):
    reward_model, groups, learn = make_classifier(world.model, world.root / "judge", labels=1), [], example["learn"]
    monkeypatch.setitem(learn.__globals__, "learn", lambda *given: groups.append(given[1:]) or learn(*given))
    monkeypatch.setenv("LORAMUX_ADMIN_KEY", ADMIN_KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    flags = ["--url", server.url, "--steps", "2", "--reward", "rl/judge"]
    monkeypatch.setattr("sys.argv", ["rl_loop.py", str(world.model), *flags])
    server.add("rl/judge", world.root / "judge")
    try:
        example["main"]()
    finally:
        server.http.delete("/admin/adapters/rl/judge")
    assert len(groups) == 4
    for prompt, replies, rewards in groups:
        expected = [logits_of(reward_model, prompt + reply["output_ids"]).item() for reply in replies]
        assert rewards == pytest.approx(expected, abs=1e-3)


def test_a_push_does_not_replace_another_writers(example, server, world):
    mine = example["push"](server.http, ID, world.oracle("a"), None)
    theirs = server.add(ID, world.root / "b")
    with pytest.raises(SystemExit, match=r"412.*version_mismatch"):
        example["push"](server.http, ID, world.oracle("a"), mine)
    assert server.http.get(f"/admin/adapters/{ID}").json()["digest"] == theirs["digest"]
