"""A small gpt-oss, in bfloat16's layout or in MXFP4."""

import shutil

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.models.experts import STACKS, edit_weights
from tests.support.models.families import make_family, rope
from tests.support.models.model_files import edit_config

YARN = rope("yarn", factor=8.0, original_max_position_embeddings=64, truncate=False)
# As in the published ones, the experts are as wide as the model, and that is no multiple of 128.
SMALL = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 16, "num_local_experts": 5, "sliding_window": 9}


def make_gpt_oss(folder, dtype=torch.float32, **overrides):
    def fill(tensors):
        for key, tensor in tensors.items():
            if key.endswith("gate_up_proj_bias"):  # some activations pass the clamps, on either side
                tensor.normal_()[:, ::7] *= 6
            elif key.endswith("sinks"):  # from no effect to most of the weight, among a few hundred keys
                tensor.normal_(2, 3)
            elif key.endswith("down_proj_bias"):
                tensor.normal_(0, 0.3)
            elif key.endswith("down_proj"):
                tensor /= 6
        return tensors

    return edit_weights(make_family(folder, "gpt_oss", dtype, **SMALL | YARN | overrides), fill)


def to_mxfp4(plain, folder, device="cpu"):
    """A copy with random codes for experts. The original then holds those as transformers decodes them."""
    packed = {}

    def decode(tensors):
        for key in [key for key in tensors if key.endswith(tuple(STACKS))]:
            (experts, inputs, outputs), usual = tensors[key].shape, (tensors[key][0].float().std() / 3).log2().round()
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(3, blocks.shape[:3], dtype=torch.uint8) + (126 + int(usual))
            packed[key] = {f"{key}_blocks": blocks, f"{key}_scales": scales}
            tensors[key] = convert_moe_packed_tensors(
                blocks.to(device), scales.to(device), dtype=tensors[key].dtype
            ).cpu()
        return tensors

    shutil.copytree(edit_weights(plain, decode), folder)
    edit_weights(folder, lambda old: {k: v for key in old for k, v in packed.get(key, {key: old[key]}).items()})
    return edit_config(folder, quantization_config={"quant_method": "mxfp4"})
