"""The benchmarks of memory, against a tiny model on a CPU."""

import json
import sys

import pytest

from benchmarks.memory import heaviest, sleep
from benchmarks.race import synth
from benchmarks.race.shapes.llama import CONFIG
from benchmarks.race.shapes.shape import Shape
from tests.support.server.serving import ADMIN_KEY, serve

SIZES = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "rope_scaling": None}


@pytest.mark.soak
def test_the_heaviest_requests_are_valid_and_a_reply_outlasts_a_sleep(tmp_path, monkeypatch, capsys):
    synth.write(shape := Shape(CONFIG | SIZES | HEADS, {}), tmp_path, bf16=True)
    heaviest.write_adapters(shape, tmp_path)
    monkeypatch.setattr(heaviest, "CROWD", 12)
    monkeypatch.setattr(sleep, "used_mib", iter([{"1": 5000, "2": 1000}, {"1": 5000, "2": 40}]).__next__)
    with serve(tmp_path / "model", "--adapter-root", str(tmp_path)) as server:
        assert heaviest.send(server.url, ADMIN_KEY, tmp_path), capsys.readouterr().out
        flags = "--url", server.url, "--key", ADMIN_KEY, "--adapter", heaviest.HEAD, "--times", "1"
        monkeypatch.setattr(sys, "argv", ["sleep", *flags])
        assert sleep.main() == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["freed"] == 0.96
