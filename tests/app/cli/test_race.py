"""The race: its workloads, scaled down for the routes' server, and the checkpoints that it writes."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import uvloop

from benchmarks.race import race, synth
from benchmarks.race.shapes.llama import CONFIG
from benchmarks.race.shapes.shape import Shape
from loramux.app.cli.loadgen import protocols
from loramux.app.cli.loadgen.client import Client
from loramux.app.cli.loadgen.workload import Request, Workload
from loramux.app.common.errors import Problem
from tests.support.adapters.heads import load_classifier, logits_of
from tests.support.models.tiny import TINY, load_oracle
from tests.support.server.serving import ADMIN_KEY

SMALL = {"clients": 2, "requests": 4, "prompt": 8, "output": 4, "long_prompt": 60, "turn_tokens": 4}


@pytest.fixture
def run(server, world, monkeypatch, capsys):
    """Races the named workloads with one adapter, and returns the exit status and the lines."""
    shutil.copytree(world.root / "a", world.root / "race" / "racer", dirs_exist_ok=True)
    small = {
        name: replace(each, adapters=["racer"], vocabulary=range(2, 256), system=min(each.system, 40), **SMALL)
        for name, each in race.WORKLOADS.items()
    }
    monkeypatch.setattr(race, "WORKLOADS", small)

    def run(*arguments):
        status = race.main(["--url", server.url, "--key", ADMIN_KEY, "--adapters", f"{world.root}/race", *arguments])
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    yield run
    server.http.delete("/admin/adapters/racer")


@pytest.mark.parametrize("protocol", race.PROTOCOLS)
def test_each_protocol_carries_sampling_prefixes_turns_and_logprobs(run, protocol):
    status, lines = run("--protocol", protocol, "penalized", "system", "agents", "rollout")
    assert status == 0, lines
    assert ["load_ms_p50" in line for line in lines] == [True, False, False, False]
    assert ["ttft_ms_p99" in line for line in lines] == [True, True, True, False]
    assert all(line["input_tok_s"] > line["output_tok_s"] > 0 for line in lines)


def test_a_refused_workload_does_not_cost_the_next(run):
    status, (refused, bare) = run("solo-echo-base", "sampled-base")  # the biased token is past this vocabulary
    assert status == 1 and "answered 4" in refused["failed"]
    assert bare["output_tok_s"] > 0 and "load_ms_p50" not in bare


def test_the_synthetic_classifiers_are_pefts_and_race(run, server, world):
    folder = world.root / "race" / "racer"
    shutil.rmtree(folder)
    synth.write_adapter(Shape(CONFIG | TINY | {"head_dim": 16}, {}), 16, "classifier", folder)
    race.WORKLOADS["classify"] = replace(race.WORKLOADS["classify"], output=0)
    status, [line] = run("classify")
    assert (status, line["output_tok_s"], line["input_tok_s"] > 0, "ttft_ms_p50" in line) == (0, 0, True, True)
    reply = server.http.post("/classify", json={"model": "racer", "input": [5, 6], "use_activation": False})
    expected = logits_of(load_classifier(world.model, folder, "SEQ_CLS", synth.LABELS), [5, 6])
    assert reply.json()["data"][0]["probs"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_reply_of_another_length_fails_the_run(server):
    def shorter(request):
        return protocols.native(replace(request, output=2))

    with pytest.raises(Problem, match="for 3 tokens got 2"):
        uvloop.run(Client(server.url, ADMIN_KEY, shorter).generate(Request([5], None, 3)))


def prompts(workload, seed="seed"):
    return [request.ids for conversation in workload.draw(seed) for request in conversation]


def test_prompts_share_what_the_workload_says_and_no_more():
    plain = Workload(["a", "b"], clients=4, requests=12, prompt=20)
    assert len({ids[0] for ids in prompts(plain)}) == 12
    system = prompts(replace(plain, system=30))
    assert [len({tuple(ids[:length]) for ids in system}) for length in (30, 31)] == [2, 12]
    groups = prompts(replace(plain, group=4))
    assert [groups.index(ids) for ids in groups] == [0] * 4 + [4] * 4 + [8] * 4
    assert [n for n, ids in enumerate(prompts(replace(plain, long_every=3))) if len(ids) == 24_000] == [6, 9]
    first, second, third = prompts(replace(plain, turns=3))[:3]
    assert (third[:-300], second[:-300]) == (second, first)


def test_a_seed_chooses_the_tokens_and_the_base_gets_the_same_traffic():
    workload = Workload(["a", "b"], requests=8, prompt=20, system=5)
    assert prompts(workload) == prompts(replace(workload, base=True)) != prompts(workload, "other")
    assert list(map(len, prompts(workload))) == list(map(len, prompts(workload, "other")))
    assert {request.adapter for (request,) in replace(workload, base=True).draw("")} == {None}


def test_peft_reads_the_16_bit_base_and_each_kind_of_adapter(tmp_path):
    synth.write(Shape(CONFIG | TINY | {"head_dim": 16}, {16: 1}, {"head": 1, "dora": 1}), tmp_path, bf16=True)
    head, dora = (load_oracle(tmp_path / "model", tmp_path / "adapters" / f"r16-{n}0") for n in ("head", "dora"))
    assert head.lm_head.lora_B["default"].weight.any()
    down = dora.model.model.layers[0].mlp.down_proj
    norms, magnitudes = down.base_layer.weight.norm(dim=1), down.lora_magnitude_vector["default"].weight
    assert len(magnitudes.unique()) == 1  # the file's, and not those that PEFT starts from
    torch.testing.assert_close(magnitudes, norms, rtol=0.3, atol=0)
