"""On a GPU, images through a tower of Qwen3.5's real width."""

import pytest
import torch

from loramux.app.engine.runner import multimodal
from tests.support.engine.parity import check_parity
from tests.support.models.families import rope
from tests.support.models.hybrids import FULL, LINEAR, TARGETS
from tests.support.models.images import IN_TOWER, KINDS, SeeingHarness, Whole, make_seeing

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
TOWER = {"depth": 2, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
TEXT = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "num_attention_heads": 8,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
} | rope("default", partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True)
STRONG = Whole({"target_modules": IN_TOWER, "lora_alpha": 48, "alpha_pattern": {"qkv": 8}})
OTHERS = {
    "both": Whole({"target_modules": [*TARGETS, *IN_TOWER], "lora_alpha": 8, "rank_pattern": {"qkv": 5}}),
    "dora": KINDS["dora"],
}


@pytest.mark.parametrize("flops", [multimodal.STEP_FLOPS[DEVICE], 3e9], ids=["whole", "in pieces"])
def test_images_with_adapters_and_base_rows_in_one_batch(tmp_path, monkeypatch, flops):
    monkeypatch.setitem(multimodal.STEP_FLOPS, DEVICE, flops)
    with torch.device(DEVICE):
        model = make_seeing(tmp_path / "model", torch.bfloat16, TOWER, **TEXT)
    check_parity("images", model, STRONG, OTHERS, DEVICE, Whole, 120, SeeingHarness, kv_memory=256 << 20)
