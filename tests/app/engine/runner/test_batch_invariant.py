"""`--deterministic` and `--float32-head` on a CPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.runner.segments import HiddenStates
from loramux.base_model.config import ModelRejected
from loramux.lora.backends.backend import Segment
from tests.support.adapters.kinds import KINDS, Kind
from tests.support.engine.batches import NEIGHBOURS, Batches
from tests.support.engine.harness import Harness
from tests.support.models.checkpoints import WHOLE_BLOCKS, write_quantized
from tests.support.models.experts import EVERYTHING, make_moe
from tests.support.models.gemma import text_config, write_gemma
from tests.support.models.gpt_oss import make_gpt_oss
from tests.support.models.hybrids import make_hybrid
from tests.support.models.latent import make_mla
from tests.support.models.tiny import oracle_logprobs
from tests.support.server.serving import serve

SIZES = {"kv_memory": 1 << 18, "adapter_memory": 4 << 20, "max_running": 8, "max_step_tokens": 64}
SIXTEEN_BITS = {
    "mixtral": lambda folder: make_moe(folder, "mixtral"),
    "gemma 4": lambda folder: write_gemma(folder, text_config("26B-A4B", hidden_size_per_layer_input=16)),
    "gpt-oss": make_gpt_oss,
}


def start(model, folders, **settings):
    return Harness(EngineSettings(model_folder=str(model), **SIZES | settings), folders, overlap=True)


@pytest.fixture(scope="module")
def folders(model_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: kind.write(model_folder, root / name) for name, kind in NEIGHBOURS.items()}


def test_any_batch_gives_the_same_bits_and_pefts_result(model_folder, folders):
    batches = Batches(start(model_folder, folders, deterministic=True), model_folder, NEIGHBOURS, 36)
    assert batches.differences(5, sizes=[1, 3]) == []
    assert min(batches.seen[what] for what in ("cached", "chunked", "preempted")) > 0
    assert batches.scores_its_reply_alike()
    for name in ("plain", "added_lora"):
        result = batches.alone[name]
        expected = result.expected(oracle_logprobs(NEIGHBOURS[name].oracle(model_folder, folders[name]), result.ids))
        torch.testing.assert_close(result.logprobs, expected, rtol=0, atol=1e-3)
    assert Batches(start(model_folder, folders), model_folder, NEIGHBOURS, 36).differences(2, sizes=[3])


def test_drafts_change_no_bit(model_folder, folders):
    results = []
    for speculate in (0, 3):
        harness = start(model_folder, folders, deterministic=True, speculate=speculate)
        options = {"temperature": 1.0, "logit_bias": {5: 12.0, 6: 10.0}, "top_logprobs": 3, "max_new_tokens": 30}
        results += harness.run([harness.request([5, 5, 5, 6] * 4, "plain", **options)])
    assert harness.load.draft_tokens and harness.load.steps < 30
    assert (results[0].tokens, results[0].scores) == (results[1].tokens, results[1].scores)


@pytest.mark.parametrize("family", SIXTEEN_BITS)
def test_experts_windows_and_sinks_in_16_bits(tmp_path, family):
    model, kinds = SIXTEEN_BITS[family](tmp_path / "model"), {"a": Kind({"target_modules": ["q_proj", "o_proj"]})}
    harness = start(model, {"a": kinds["a"].write(model, tmp_path / "a")}, deterministic=True, dtype="bfloat16")
    assert Batches(harness, model, kinds, 24).differences(2, sizes=[1]) == []


def test_experts_in_block_fp8(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 256, "num_experts": 4}
    source = make_moe(tmp_path / "model", "qwen3_moe", **sizes, num_hidden_layers=1, mlp_only_layers=[])
    (model, plain), kinds = write_quantized(source, tmp_path, WHOLE_BLOCKS), {"a": EVERYTHING}
    harness = start(model, {"a": EVERYTHING.write(plain, tmp_path / "a")}, deterministic=True)
    assert Batches(harness, plain, kinds, 24).differences(1, sizes=[1]) == []


def test_a_mean_embedding_in_any_chunks(model_folder):
    found = []
    for tokens in (7, 64):
        harness = start(model_folder, {}, deterministic=True, max_step_tokens=tokens)
        found += harness.run([harness.request(range(20, 60), pooling="mean")])
    assert found[0].embedding.equal(found[1].embedding)


@pytest.mark.parametrize("name", [None, "saved_head"])
def test_a_float32_head_rounds_no_logit(model_folder, tmp_path, name):
    folders = {name: KINDS[name].write(model_folder, tmp_path / name)} if name else {}
    harness = start(model_folder, folders, dtype="bfloat16", float32_head=True)
    harness.run([harness.request([5], name)])  # brings the adapter to the device
    runner = harness.engine.runner
    hidden = HiddenStates(torch.randn(3, 64).bfloat16(), [Segment(0, 3, runner.pool[name])] if name else [])
    head = (KINDS[name].oracle(model_folder, folders[name]) if name else Kind().base(model_folder, None, "cpu")).lm_head
    expected = runner.normed(hidden).float() @ head.weight.detach().bfloat16().float().T
    torch.testing.assert_close(runner.logits(hidden), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tensor_parallel": 2}, "--tensor-parallel"),
        ({"device": "cuda", "lora_backend": "flashinfer"}, "--lora-backend flashinfer"),
        ({"device": "cuda", "lora_backend": "torch"}, "--lora-backend torch"),
    ],
)
def test_a_mode_whose_order_is_not_fixed_is_refused(model_folder, settings, reason):
    with pytest.raises(ModelRejected, match=f"--deterministic cannot.*{reason}"):
        ModelRunner(EngineSettings(model_folder=str(model_folder), deterministic=True, **settings), torch.empty(0))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(make_mla, name="lite"), "MLA layers"),
        (make_hybrid, "GDN.* layers"),
    ],
)
def test_a_model_whose_order_is_not_fixed_is_refused(tmp_path, make, reason):
    with pytest.raises(ModelRejected, match=f"--deterministic cannot.*{reason}"):
        start(make(tmp_path), {}, deterministic=True)


@pytest.mark.soak
def test_through_the_server(model_folder, folders):
    with serve(model_folder, "--deterministic", "--float32-head", "--dtype", "bfloat16") as server:
        server.add("a", folders["plain"])

        def ask(adapter):
            body = {"model": adapter, "prompt": "The same words, over two pages of it.", "max_tokens": 12, "seed": 3}
            reply = server.http.post("/v1/completions", json=body | {"temperature": 1, "top_p": 0.9, "logprobs": 3})
            assert reply.status_code == 200, reply.text
            return reply.json()["choices"]

        alone = {adapter: ask(adapter) for adapter in ("a", str(model_folder))}
        with ThreadPoolExecutor(6) as clients:
            assert list(clients.map(ask, [*alone] * 3)) == [*alone.values()] * 3
