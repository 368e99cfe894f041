"""On a GPU, gpt-oss at its real widths, with two layers and fewer experts."""

import pytest
import torch

from tests.support.engine.parity import check_parity
from tests.support.models.experts import ATTENTION, ROUTERS, STACKS, Eager, stacked
from tests.support.models.gpt_oss import make_gpt_oss, to_mxfp4
from tests.support.models.gpu_shapes import GPT_OSS_SHAPE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
LENGTH = 300
# Strong, so that a tenth of the effect stands out of rounding; but not on q, k and the router, where that makes chaos.
STRONG = {"lora_alpha": 64, "alpha_pattern": {"(q|k)_proj|weight": 8}}


class Decoded(Eager):
    def base(self, model_folder, dtype, device):
        return super().base(model_folder.with_name("plain"), dtype, device)


@pytest.mark.parametrize("form", ["mxfp4", "bfloat16"])
def test_adapters_and_base_rows_in_one_batch(tmp_path, form):
    with torch.device(DEVICE):
        model = make_gpt_oss(tmp_path / "plain", torch.bfloat16, **GPT_OSS_SHAPE)
    if form == "mxfp4":
        model = to_mxfp4(model, tmp_path / form, DEVICE)
    strong = Decoded(stacked(*STACKS, *ROUTERS, target_modules=ATTENTION, **STRONG))
    check_parity(f"gpt-oss in {form}", model, strong, {}, DEVICE, Decoded, LENGTH)
