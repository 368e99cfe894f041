"""On a GPU, Gemma 4 at the widths of E2B and of 26B-A4B, with fewer layers and experts."""

import pytest
import torch

from tests.support.adapters.kinds import Kind
from tests.support.engine.parity import check_parity
from tests.support.models.experts import STACKS, Eager
from tests.support.models.gemma import KINDS, text_config, write_gemma
from tests.support.models.gpu_shapes import GEMMA4_HEADS, GEMMA4_SHAPES, STRONG_GEMMA4

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"


@pytest.mark.parametrize("case", GEMMA4_SHAPES)
def test_adapters_and_base_rows_in_one_batch(tmp_path, case):
    with torch.device(DEVICE):
        model = write_gemma(tmp_path / "model", text_config(case, **GEMMA4_HEADS | GEMMA4_SHAPES[case]), torch.bfloat16)
    mixture = "num_experts" in GEMMA4_SHAPES[case]
    strong = Kind(STRONG_GEMMA4 | {"target_parameters": STACKS if mixture else None})
    others = {"dora": KINDS["dora"], "norms": KINDS["norms"]}
    check_parity(case, model, strong, others, DEVICE, Eager if mixture else Kind, 400 if mixture else 180)
