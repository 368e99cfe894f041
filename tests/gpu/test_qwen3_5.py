"""On a GPU, Qwen3.5 at the widths of 4B and of 35B-A3B, with fewer layers and experts."""

import pytest
import torch

from tests.support.adapters.kinds import Kind
from tests.support.engine.parity import attend_as_if_full, check_parity
from tests.support.models.experts import STACKS, Eager
from tests.support.models.hybrids import KINDS, SHARED, SPARSE_KINDS, TARGETS, Rounded, make_hybrid

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
COMMON = {"head_dim": 256, "num_attention_heads": 16, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
COMMON |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
DENSE = COMMON | {"hidden_size": 2560, "intermediate_size": 9216, "num_key_value_heads": 4}
SPARSE = COMMON | {"hidden_size": 2048, "num_key_value_heads": 2, "num_experts": 16, "num_experts_per_tok": 8}
SPARSE |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
# Strong, so that a tenth of the effect stands out of rounding; but not on q, k, a and b, where that makes chaos.
STRONG = {"lora_alpha": 64, "alpha_pattern": {"(q|k)_proj|in_proj_(qkv|a|b)": 8}}
MEMORY = 256 << 20


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_dense(tmp_path, quantize):
    with torch.device(DEVICE):
        model = make_hybrid(tmp_path / "model", False, torch.bfloat16, **DENSE)
    strong = Kind(STRONG | {"target_modules": TARGETS} | ({"lora_alpha": 96} if quantize else {}))
    others, loader = {"dora": KINDS["dora"], "norms": KINDS["norms"]}, Rounded if quantize else Kind
    check_parity(f"4B, {quantize}", model, strong, others, DEVICE, loader, quantize=quantize, kv_memory=MEMORY)


def test_sparse(tmp_path, monkeypatch):
    attend_as_if_full(monkeypatch)
    with torch.device(DEVICE):
        model = make_hybrid(tmp_path / "model", True, torch.bfloat16, **SPARSE)
    strong = Kind(STRONG | {"target_modules": SHARED, "target_parameters": STACKS})
    others = {name: SPARSE_KINDS[name] for name in ("dora", "norms")}
    check_parity("35B-A3B", model, strong, others, DEVICE, Eager, 400, kv_memory=MEMORY)
