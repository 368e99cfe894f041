"""On a GPU, each family: our error against float32 PEFT is at most twice that of PEFT in bfloat16."""

import pytest
import torch

from tests.support.engine.parity import check_parity
from tests.support.models.families import GEMMA, GRANITE, KINDS, longrope, make_family, rope
from tests.support.models.gpu_shapes import DENSE_SHAPE, STRONG_DENSE, WINDOW

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
# Those from "mistral" on make FlashInfer build more kernels: one for windows, and one for the FP8 cache.
CASES = {
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "phi3": ("phi3", longrope(48, partial_rotary_factor=0.75)),
    "phi3 narrow heads": ("phi3", {"hidden_size": 1536}),
    "granite": ("granite", GRANITE),
    "glm4": ("glm4", {}),
    "mistral": ("mistral", WINDOW),
    "gemma3": ("gemma3_text", GEMMA | WINDOW | {"head_dim": 128, "query_pre_attn_scalar": 168}),
    "fp8 cache": ("llama", {}),
}
OTHERS = {"dora": KINDS["dora"], "norms": KINDS["norms"]}


@pytest.mark.parametrize("case", CASES)
def test_adapters_and_base_rows_in_one_batch(tmp_path, case):
    family, overrides = CASES[case]
    with torch.device(DEVICE):
        model = make_family(tmp_path / "model", family, torch.bfloat16, **DENSE_SHAPE | overrides)
    check_parity(case, model, STRONG_DENSE, OTHERS, DEVICE, kv_dtype="fp8" if "fp8 cache" in case else "auto")
