"""Latent attention against transformers with PEFT."""

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.support import check_support
from loramux.base_model.config import ModelRejected
from loramux.base_model.distributed.parallel_config import ParallelConfig
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.hf_config import read_config
from loramux.lora.adapter import AdapterRejected
from tests.support.adapters.kinds import INVOCATION, Kind, misscaled
from tests.support.adapters.reading import read_adapter
from tests.support.engine.parity import run_waves
from tests.support.engine.scored_runs import PROMPT, SCORED, TOLERANCE, error, start
from tests.support.models.checkpoints import FORMATS, write_quantized
from tests.support.models.experts import PROJECTIONS, Apart, edit_weights
from tests.support.models.latent import ATTENTION, KINDS, MODELS, make_mla
from tests.support.models.model_files import edit_config
from tests.support.models.tiny import load_oracle, oracle_logprobs
from tests.support.server.serving import serve

ABSORBED = Kind({"target_modules": ["kv_b_proj"], "r": 5})
ALL_LINEAR = Kind({"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 4})
ALORA = Kind({"target_modules": sorted({*ATTENTION} - {"kv_b_proj"}), "alora_invocation_tokens": INVOCATION})


@pytest.mark.parametrize("name", MODELS)
def test_adapters_and_base_rows_through_chunks_preemption_and_a_cached_prefix(tmp_path, name):
    model, kinds = make_mla(tmp_path / "model", name), KINDS | {"absorbed": ABSORBED, "all-linear": ALL_LINEAR}
    folders = {name: kind.write(model, tmp_path / name, n) for n, (name, kind) in enumerate(kinds.items())}
    results = run_waves(start(model, folders, max_step_tokens=50), model, [None, *folders], 30)
    for name, own in results.items():
        oracle = kinds[name].oracle(model, folders[name]) if name else load_oracle(model)
        assert max(error(result, oracle) for result in own) < TOLERANCE, name
    wrong = ABSORBED.oracle(model, misscaled(folders["absorbed"], tmp_path / "wrong"))
    assert error(results["absorbed"][0], wrong) > TOLERANCE


def test_alora_shares_the_bases_latents_unless_it_is_on_the_absorbed_projection(tmp_path):
    model = make_mla(tmp_path / "model", "v3", rope_interleave=False, q_lora_rank=None)
    adapter, ids = ALORA.write(model, tmp_path / "adapter"), ALORA.prompt(model, 60)
    harness = start(model, {"a": adapter, "b": ABSORBED.write(model, tmp_path / "b")})
    harness.run([harness.request(ids)])
    [result] = harness.run([harness.request(ids, "a", adapter_start=ALORA.adapter_start(ids), logprobs=True)])
    assert result.cached_tokens == 32
    assert error(result, ALORA.oracle(model, adapter)) < TOLERANCE < error(result, load_oracle(model))
    assert not harness.run([harness.request(ids, "b")])[0].cached_tokens  # only its first layer has the base's latents
    absorbed = Kind(ALORA.config | {"target_modules": ATTENTION}).write(model, tmp_path / "absorbed")
    with pytest.raises(AdapterRejected, match=r"aLoRA .* model\.layers\.0\.self_attn\.kv_b_proj"):
        read_adapter(absorbed, Checkpoint(model))


@pytest.mark.soak
def test_block_fp8_as_it_is_published_through_the_server(tmp_path):
    """With short last blocks, a layer for drafting, and a config that names code of its own."""
    widths = {"hidden_size": 160, "q_lora_rank": 144, "moe_intermediate_size": 144, "v_head_dim": 40}
    source = make_mla(tmp_path / "source", "v3", kv_lora_rank=512, qk_rope_head_dim=64, n_routed_experts=8, **widths)
    model, plain = write_quantized(source, tmp_path, FORMATS["fp8_block"])
    edit_weights(model, lambda tensors: tensors | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)})
    edit_config(model, auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"}, num_nextn_predict_layers=1)
    kinds = {"dora": KINDS["dora"], "apart": Apart({"target_modules": ATTENTION + PROJECTIONS, "r": 4})}
    folders = {name: kind.write(plain, tmp_path / name) for name, kind in kinds.items()}
    with serve(model) as server:
        for name, kind in kinds.items():
            server.add(name, folders[name])
            reply = server.generate(input_ids=PROMPT, adapter_id=name, max_new_tokens=6, temperature=0, ignore_eos=True)
            greedy = oracle_logprobs(kind.oracle(plain, folders[name]), PROMPT + reply["output_ids"]).argmax(1)
            assert reply["output_ids"] == greedy[-7:-1].tolist()
    harness = start(model, folders)
    results = harness.run([harness.request(PROMPT, name, **SCORED) for name in kinds])
    for result, (name, kind) in zip(results, kinds.items(), strict=True):
        assert error(result, kind.oracle(plain, folders[name])) < TOLERANCE, name


def test_what_cannot_be_served_is_refused_at_the_start(tmp_path):
    model = make_mla(tmp_path, "v2")
    config, stored = read_config(model), (model / "config.json").read_text()
    with pytest.raises(ModelRejected, match=r"4 attention heads.*: 1, 2, 4\.$"):
        ParallelConfig(3).check(config)
    with pytest.raises(ModelRejected, match="without --kv-dtype"):
        check_support(EngineSettings(model_folder=str(model), kv_dtype="fp8"), config)
    on_gpu = EngineSettings(model_folder=str(model), device="cuda", max_step_tokens=1 << 19)
    with pytest.raises(ModelRejected, match="They are 24, 8 and 4"):
        check_support(on_gpu, config)
    with pytest.raises(ModelRejected, match="--max-step-tokens"):
        widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 16, "v_head_dim": 16}
        check_support(on_gpu, read_config(edit_config(model, q_lora_rank=48, **widths)))
    for changes, message in [
        ({"norm_topk_prob": True}, "norm_topk_prob is True"),
        ({"scoring_func": "sigmoid"}, "scoring_func is 'sigmoid'"),
        ({"topk_method": "noaux_tc"}, "topk_method is 'noaux_tc'"),
        ({"num_key_value_heads": 2}, "num_key_value_heads is 2"),
        ({"qk_nope_head_dim": 0}, "qk_nope_head_dim is 0"),
        ({"num_experts_per_tok": None}, "num_experts_per_tok is None"),
        ({"q_lora_rank": None}, "attention_bias without a q_lora_rank"),
        ({"n_group": 5}, "cannot form 5 groups"),
    ]:
        (model / "config.json").write_text(stored)
        with pytest.raises(ModelRejected, match=message):
            read_config(edit_config(model, **changes))
