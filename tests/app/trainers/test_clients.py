"""RL trainers and their inference clients, each in an environment of its own. On request only:

TRL_PYTHON=... SKYRL_PYTHON=... AREAL_PYTHON=... RENDERERS_PYTHON=... pytest -m clients tests/app/trainers
"""

import json
import os
import re
import subprocess
from pathlib import Path
from statistics import fmean

import pytest

from loramux.base_model.loader.download import fetch_model
from tests.support.models.tiny import oracle_logprobs
from tests.support.server.serving import serve

pytestmark = pytest.mark.clients

HERE = Path(__file__).parent
IDS = [0, 50, 60, 70]
GAP = "sampling/sampling_logp_difference/max"
KEYLESS = {"LORAMUX_ADMIN_KEY": ""}  # only prime-rl can send a key


@pytest.fixture
def run(tmp_path):
    """Runs run_NAME.py on NAME_PYTHON, and returns what it has written."""

    def run(name, *arguments):
        env = os.environ | {
            "PYTHONPATH": str(HERE / "loopback_only"),
            "LOCAL_KERNELS": f"kernels-community/flash-attn3={HERE / 'cpu_attention'}",
            "USE_HUB_KERNELS": "YES",  # or transformers would not use that
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "NO_PROXY": "*",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "WANDB_MODE": "disabled",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        command = [os.environ[f"{name.upper()}_PYTHON"], HERE / f"run_{name}.py", *map(str, arguments), tmp_path]
        subprocess.run(command, env=env, cwd=tmp_path, check=True, timeout=3000)
        return json.loads((tmp_path / "seen.json").read_text())

    return run


@pytest.fixture(scope="module")
def tiny(world):
    with serve(world.model, "--logprobs-mode", "processed", env=KEYLESS) as server:
        yield server


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    model = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    flags = "--logprobs-mode", "processed", "--return-sampling-mask", "--adapter-root", tmp_path_factory.getbasetemp()
    sizes = "--kv-memory", "256MiB", "--adapter-memory", "128MiB", "--host-adapter-memory", "256MiB"
    with serve(model, *flags, *sizes, "--dtype", "float32", "--max-context", 256, env=KEYLESS) as server:
        yield model, server


def check_samples(world, adapter, samples, prompt=IDS):
    """Each is its tokens and their logprobs, which must be PEFT's with that adapter, but for a banned EOS."""
    assert samples
    for tokens, logprobs in samples:
        rows = oracle_logprobs(world.oracle(adapter), prompt + tokens)[len(prompt) - 1 : -1]
        assert tokens and logprobs == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=0.02)


@pytest.mark.parametrize("trainer", ["grpo", "async"])
def test_trl_trains_smollm2_and_the_reward_rises(smollm, run, trainer):
    model, server = smollm
    log = run("trl", trainer, model, server.url, json.dumps({"max_steps": 5}))
    rewards, gaps = ([step[name] for step in log] for name in ("reward", GAP))
    print(f"{trainer}: rewards {rewards}, logprob gaps {gaps}")
    assert fmean(rewards[-2:]) > rewards[0] + 0.3
    assert max(gaps[:1] if trainer == "async" else gaps) < 1e-3  # its later samples are of older versions


def test_trls_asynchronous_trainer_replays_the_set_that_was_sampled_from(smollm, run):
    model, server = smollm
    before = server.log().count("/inference/v1/generate")
    log = run("trl", "async", model, server.url, json.dumps({"max_steps": 1, "top_k": 5, "temperature": 1.5}))
    assert log[0][GAP] < 1e-3  # over the whole vocabulary, the trainer's logprobs would be far lower
    assert server.log().count("/inference/v1/generate") > before + 8


def test_skyrls_client_pushes_in_a_pause_and_samples(tiny, world, run):
    before, after = run("skyrl", tiny.url, world.model, world.root / "a", world.root / "b", IDS)
    assert re.search(r"/finish_session.*status=200", tiny.log())
    check_samples(world, "a", before)
    check_samples(world, "b", after)


@pytest.mark.parametrize("backend", ["sglang", "vllm"])
def test_areals_engine_pushes_and_takes_an_aborted_rollout_up_again(tiny, world, run, backend):
    before, after = run("areal", backend, tiny.url, world.root / "a", world.root / "b", IDS)
    check_samples(world, "a", before)
    check_samples(world, "b", after)
    assert [len(tokens) for tokens, _ in after] == [8, 8]


def test_prime_rls_sampling_client_beside_a_replay_of_its_other_calls(tiny, world, run):
    """prime-rl is not on PyPI, and its own client imports vLLM. `renderers`, which samples for it, is."""
    assert tiny.http.get("/health").is_success
    assert str(world.model) in [card["id"] for card in tiny.http.get("/v1/models").json()["data"]]
    for adapter in "a", "b":
        body = {"lora_name": "r8-a16.0", "lora_path": str(world.root / adapter)}
        assert tiny.http.post("/load_lora_adapter", json=body | {"lora_path": "not-yet"}).status_code == 404
        tiny.http.post("/load_lora_adapter", json=body).raise_for_status()
        prompt, *sample = run("renderers", tiny.url, "r8-a16.0", world.model)
        check_samples(world, adapter, [sample], prompt)

    params = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    body = {"model": "r8-a16.0", "token_ids": IDS, "sampling_params": params}
    _, *entries = tiny.http.post("/inference/v1/generate", json=body).json()["prompt_logprobs"]
    check_samples(world, "b", [(IDS[1:], [next(iter(each.values()))["logprob"] for each in entries])], IDS[:1])
    tiny.http.post("/v1/unload_lora_adapter", json={"lora_name": "r8-a16.0"}).raise_for_status()
