"""On a GPU, images through two layers of each other tower, at its published widths."""

import pytest
import torch

from loramux.app.engine.runner import multimodal
from tests.support.engine.parity import check_parity
from tests.support.models.families import rope
from tests.support.models.gpu_shapes import TOWER_SHAPES
from tests.support.models.towers import Seeing, TowerHarness, make_tower_model, tower_kinds

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
TEXT = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}
GEMMA = TEXT | {"head_dim": 256, "num_key_value_heads": 4, "sliding_window": 48}
GEMMA4 = GEMMA | {"global_head_dim": 512, "rms_norm_eps": 1e-6, "final_logit_softcapping": 30.0}
CASES = {  # the text model's shape, and the operations of a step's piece
    "gemma3": (GEMMA | {"query_pre_attn_scalar": 256}, 3e9),
    "qwen2_5_vl": (TEXT | rope("default", mrope_section=[16, 24, 24]), 3e9),
    "qwen3_vl": (TEXT | rope("default", mrope_section=[24, 20, 20]), 2e13),
    "gemma4 31B": (GEMMA4, 2e13),
    "gemma4 12B": (GEMMA4 | {"sliding_window": 80}, 2e13),
    "ministral": (TEXT, 2e13),
}


@pytest.mark.parametrize("name", CASES)
def test_images_with_adapters_and_base_rows_in_one_batch(tmp_path, monkeypatch, name):
    (text, flops), kinds = CASES[name], tower_kinds(name)
    monkeypatch.setitem(multimodal.STEP_FLOPS, DEVICE, flops)
    with torch.device(DEVICE):
        model = make_tower_model(tmp_path / "model", name, torch.bfloat16, TOWER_SHAPES[name], **text)
    weak = {r"qkv|[qk]_proj(\.linear)?": 8}  # where strength makes chaos
    strong = Seeing(kinds.pop("plain").config | {"lora_alpha": 48, "alpha_pattern": weak})
    check_parity(name, model, strong, kinds, DEVICE, Seeing, 60, TowerHarness, kv_memory=256 << 20)
