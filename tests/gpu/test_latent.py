"""On a GPU, latent attention: our error against float32 PEFT is at most twice that of PEFT in bfloat16."""

import pytest
import torch

from tests.support.engine.parity import check_parity
from tests.support.models.checkpoints import FORMATS, WHOLE_BLOCKS, Format, write_quantized
from tests.support.models.experts import PROJECTIONS, Apart
from tests.support.models.gpu_shapes import LATENT_ALPHAS, LATENT_SHAPE
from tests.support.models.latent import ATTENTION, KINDS, make_mla
from tests.support.models.quantized import round_activations

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
FEW, MANY = ({"num_attention_heads": n, "num_key_value_heads": n} for n in (16, 128))  # FlashInfer has a grid for each
FP8 = FORMATS["fp8_tensor"]
CASES = {
    "lite": ("lite", FEW, None),
    "lite-fp8": ("lite", FEW, Format(*FP8[:2], lambda name: None if "kv_b" in name else FP8.rounding(name))),
    "v3-block_fp8": ("v3", MANY | {"q_lora_rank": 1536}, WHOLE_BLOCKS),
}
STRONG = Apart({"target_modules": ATTENTION + PROJECTIONS} | LATENT_ALPHAS)
OTHERS = {name: Apart(KINDS[name].config) for name in ("dora", "lora_bias")}


@pytest.mark.parametrize("case", CASES)
def test_adapters_and_base_rows_in_one_batch(tmp_path, case):
    name, overrides, form = CASES[case]
    with torch.device(DEVICE):
        served = plain = make_mla(tmp_path / "model", name, torch.bfloat16, **LATENT_SHAPE | overrides)
    if form:
        served, plain = write_quantized(plain, tmp_path, form, device=DEVICE)

    class Rounding(Apart):
        def base(self, *arguments):
            return round_activations(super().base(*arguments), lambda name: form and form.rounding(name))

    check_parity(
        case, plain, STRONG, OTHERS, DEVICE, Rounding, length=300, model_folder=str(served), max_step_tokens=320
    )
