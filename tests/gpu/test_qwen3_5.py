"""On a GPU, Qwen3.5 at the widths of 4B and of 35B-A3B, with fewer layers and experts."""

import pytest
import torch

from tests.support.adapters.kinds import Kind
from tests.support.engine.parity import check_parity
from tests.support.models.experts import STACKS, Eager
from tests.support.models.gpu_shapes import HYBRID_DENSE, HYBRID_SPARSE, STRONG_HYBRID
from tests.support.models.hybrids import KINDS, SHARED, SPARSE_KINDS, TARGETS, Rounded, make_hybrid

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
MEMORY = 256 << 20


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_dense(tmp_path, quantize):
    with torch.device(DEVICE):
        model = make_hybrid(tmp_path / "model", False, torch.bfloat16, **HYBRID_DENSE)
    strong = Kind(STRONG_HYBRID | {"target_modules": TARGETS} | ({"lora_alpha": 96} if quantize else {}))
    others, loader = {"dora": KINDS["dora"], "norms": KINDS["norms"]}, Rounded if quantize else Kind
    check_parity(f"4B, {quantize}", model, strong, others, DEVICE, loader, quantize=quantize, kv_memory=MEMORY)


def test_sparse(tmp_path):
    with torch.device(DEVICE):
        model = make_hybrid(tmp_path / "model", True, torch.bfloat16, **HYBRID_SPARSE)
    strong = Kind(STRONG_HYBRID | {"target_modules": SHARED, "target_parameters": STACKS})
    others = {name: SPARSE_KINDS[name] for name in ("dora", "norms")}
    check_parity("35B-A3B", model, strong, others, DEVICE, Eager, 400, kv_memory=MEMORY)
