"""On a GPU, the families of `listed_families` at published widths, with fewer layers and experts."""

import pytest
import torch

from tests.support.adapters.kinds import Kind
from tests.support.engine.parity import check_parity
from tests.support.models.experts import Eager
from tests.support.models.gpu_shapes import DENSE_SHAPE, NEMOTRON_NANO, STRONG_LISTED
from tests.support.models.listed_families import kinds_of, make_listed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
SHAPES = {
    "nemotron": NEMOTRON_NANO,
    "granite sparse": {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 4, "rms_norm_eps": 1e-5}
    | {"mamba_n_heads": 48, "mamba_d_state": 128, "intermediate_size": 512, "shared_intermediate_size": 1024}
    | {"num_local_experts": 8, "num_experts_per_tok": 6, "tie_word_embeddings": False},
    "glm flash": {"hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536, "rms_norm_eps": 1e-5}
    | {"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512}
    | {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "routed_scaling_factor": 1.0}
    | {"n_routed_experts": 8, "num_experts_per_tok": 6},
    "qwen3 next": {"hidden_size": 2048, "head_dim": 256, "num_attention_heads": 16, "intermediate_size": 5120}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
    | {"linear_value_head_dim": 128, "num_experts": 16, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512},
    "ministral3": DENSE_SHAPE | {"head_dim": 128},  # as Llama's tests have it, so only RoPE's kernel is its own
    "nemotron latent": NEMOTRON_NANO | {"moe_latent_size": 1024, "mamba_head_dim": 80, "mamba_num_heads": 32},
}


@pytest.mark.parametrize("name", SHAPES)
def test_adapters_and_base_rows_in_one_batch(tmp_path, name):
    with torch.device(DEVICE):
        model = make_listed(tmp_path / "model", name, torch.bfloat16, **SHAPES[name])
    kinds = kinds_of(name)
    plain = kinds.pop("plain").config
    stacks = [each for each in plain["target_parameters"] or () if each.startswith("experts.")]
    strong = Kind(plain | STRONG_LISTED | {"target_parameters": stacks or None})
    check_parity(name, model, strong, kinds, DEVICE, Eager if stacks else Kind, 300, kv_memory=256 << 20)
