"""The warning for an adapter whose 4-bit base is served in another form."""

import shutil

import pytest

from loramux.app.registry.packer.base_form import BaseForm
from tests.support.models.checkpoints import FORMATS, GPTQ
from tests.support.models.model_files import edit_config

NF4 = FORMATS["nf4"].config
DYNAMIC = NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}
PLAIN, CHOSEN = "unsloth/Tiny-bnb-4bit", "unsloth/Tiny-unsloth-bnb-4bit"


@pytest.mark.parametrize(
    ("trained_on", "served", "stored", "quantize", "says"),
    [
        (PLAIN, "org/Tiny", None, None, "served unquantized. Those are other weights"),
        (PLAIN, "org/Tiny", None, "fp8", "or its 16-bit original with --quantize nf4."),
        ("/cache/models--org--Tiny_NF4/snapshots/0e9", "org/Tiny", GPTQ, None, "served in gptq"),
        (PLAIN, "org/Tiny", None, "nf4", None),
        (PLAIN, "org/Tiny", None, "nf4-single", "served in nf4-single"),  # Unsloth's have double quantization
        ("org/Tiny-4bit", "org/Tiny", None, "nf4-single", None),
        (PLAIN, "/models/mine", NF4, None, None),
        (PLAIN, "/models/mine", NF4 | {"bnb_4bit_quant_type": "fp4"}, None, "served in fp4"),
        (PLAIN, CHOSEN, DYNAMIC, None, "served in dynamic nf4"),
        (CHOSEN, "org/Tiny", None, "nf4", "trained ones. Serve that checkpoint."),
        (CHOSEN, "/models/mine", DYNAMIC, None, None),
        (CHOSEN, "/models/tiny-unsloth-bnb-4bit/", NF4, None, None),  # it happens to leave no layer out
        ("org/Tiny-GPTQ-Int4", "org/Tiny", None, "nf4", "(gptq)"),
        ("org/Tiny-4bit-GPTQ", "/models/mine", GPTQ, None, None),
        *((name, "org/Tiny", None, None, None) for name in (None, "org/Tiny-4B-it", "org/Tiny-4b", "4bit/Tiny-64bit")),
    ],
)
def test_only_another_form_than_the_named_one_is_told(
    model_folder, tmp_path, trained_on, served, stored, quantize, says
):
    shutil.copy(model_folder / "config.json", tmp_path)
    warnings = BaseForm(edit_config(tmp_path, quantization_config=stored), served, quantize).warnings(trained_on)
    assert [says in warning for warning in warnings] == [True] * bool(says), warnings
