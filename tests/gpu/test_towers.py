"""On a GPU, images through two layers of each other tower, at its published widths."""

import pytest
import torch

from loramux.app.engine.runner import multimodal
from tests.support.engine.parity import check_parity
from tests.support.models.families import rope
from tests.support.models.towers import Seeing, TowerHarness, make_tower_model, tower_kinds

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
TEXT = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
GEMMA = TEXT | {"head_dim": 256, "num_key_value_heads": 4, "sliding_window": 48}
SHAPES = {  # the text model's and the tower's, and the operations of a step's piece
    "gemma3": (GEMMA | {"query_pre_attn_scalar": 256}, SIGLIP | {"patch_size": 14, "image_size": 336}, 3e9),
    "qwen2_5_vl": (
        TEXT | rope("default", mrope_section=[16, 24, 24]),
        {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "patch_size": 14, "window_size": 112},
        3e9,
    ),
    "qwen3_vl": (
        TEXT | rope("default", mrope_section=[24, 20, 20]),
        {"hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "patch_size": 16},
        2e13,
    ),
    "gemma4 31B": (
        GEMMA | {"global_head_dim": 512, "rms_norm_eps": 1e-6, "final_logit_softcapping": 30.0},
        SIGLIP | {"num_key_value_heads": 16, "head_dim": 72, "patch_size": 16, "pooling_kernel_size": 3},
        2e13,
    ),
    "gemma4 12B": (
        GEMMA | {"global_head_dim": 512, "rms_norm_eps": 1e-6, "final_logit_softcapping": 30.0, "sliding_window": 80},
        {"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "output_proj_dims": 3840},
        2e13,
    ),
    "ministral": (
        TEXT,
        {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 64, "patch_size": 14},
        2e13,
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_images_with_adapters_and_base_rows_in_one_batch(tmp_path, monkeypatch, name):
    (text, vision, flops), kinds = SHAPES[name], tower_kinds(name)
    monkeypatch.setitem(multimodal.STEP_FLOPS, DEVICE, flops)
    with torch.device(DEVICE):
        model = make_tower_model(tmp_path / "model", name, torch.bfloat16, vision, **text)
    weak = {r"qkv|[qk]_proj(\.linear)?": 8}  # where strength makes chaos
    strong = Seeing(kinds.pop("plain").config | {"lora_alpha": 48, "alpha_pattern": weak})
    check_parity(name, model, strong, kinds, DEVICE, Seeing, 60, TowerHarness, kv_memory=256 << 20)
