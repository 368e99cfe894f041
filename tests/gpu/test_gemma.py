"""On a GPU, Gemma 4 at the widths of E2B and of 26B-A4B, with fewer layers and experts."""

import pytest
import torch

from tests.support.adapters.kinds import Kind
from tests.support.engine.parity import check_parity
from tests.support.models.experts import STACKS, Eager
from tests.support.models.gemma import FULL, KINDS, LINEARS, WINDOW, text_config, write_gemma

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
COMMON = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 70, "final_logit_softcapping": 30.0}
COMMON |= {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}  # a random model with a tied head only repeats itself
CASES = {
    "E2B": {"hidden_size": 1536, "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 256, "num_hidden_layers": 4, "layer_types": [WINDOW, FULL] * 2},
    "26B-A4B": {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"num_global_key_value_heads": 2, "num_experts": 16, "top_k_experts": 8, "moe_intermediate_size": 704},
}
# Strong, so that a tenth of the effect stands out of rounding; but not on q, k and the router, where that makes chaos.
STRONG = {"target_modules": LINEARS, "lora_alpha": 48, "alpha_pattern": {"(q|k)_proj|router.proj": 8}}


@pytest.mark.parametrize("case", CASES)
def test_adapters_and_base_rows_in_one_batch(tmp_path, case):
    with torch.device(DEVICE):
        model = write_gemma(tmp_path / "model", text_config(case, **COMMON | CASES[case]), torch.bfloat16)
    mixture = "num_experts" in CASES[case]
    strong = Kind(STRONG | {"target_parameters": STACKS if mixture else None})
    others = {"dora": KINDS["dora"], "norms": KINDS["norms"]}
    check_parity(case, model, strong, others, DEVICE, Eager if mixture else Kind, 400 if mixture else 180)
