"""Quantized checkpoints packed by hand, each beside a plain model that holds the same weights dequantized.

A packer takes a module's name and weight, and returns its tensors and their value, or None to leave it in 16 bits.
"""

import json
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from tests.support.models.quantized import FP8, round_blocks, round_rows, round_rows_int8

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FUSED = {
    "q_proj": ("qkv_proj", ["q_proj", "k_proj", "v_proj"]),
    "gate_proj": ("gate_up_proj", ["gate_proj", "up_proj"]),
}


class Format(NamedTuple):
    config: dict
    packer: Callable
    rounding: Callable = lambda module: None  # of a module's inputs


def words(codes, bits):
    """Along the last dimension, lowest bits first."""
    fields = pad(codes.long(), (0, -codes.shape[-1] % (32 // bits))).unflatten(-1, (-1, 32 // bits))
    return (fields << torch.arange(0, 32, bits, device=codes.device)).sum(-1).int()


def peaks(weight, height, width):
    """The largest magnitude in each block."""
    padded = pad(weight.abs(), (0, -weight.shape[1] % width, 0, -len(weight) % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3))


def integers(weight, bits, group, symmetric=False, shuffled=None):
    """Codes, scales of either sign, zero points, each input's group, and the value of it all."""
    inputs, middle, generator = weight.shape[1], 1 << (bits - 1), torch.Generator().manual_seed(shuffled or 0)
    order = (torch.randperm(inputs, generator=generator) if shuffled else torch.arange(inputs)).to(weight.device)
    groups = order // (group or inputs)
    scales = (peaks(weight[:, order.argsort()], 1, group or inputs) / middle).half()
    scales[::3] *= -1
    zeros = torch.full_like(scales, middle, dtype=torch.long)
    if not symmetric:
        zeros += torch.randint(-2, 3, scales.shape, generator=generator).to(zeros.device)
        zeros[0, 0], zeros[1, 0] = 0, 2 * middle - 1  # GPTQ's first version wraps the first around
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2 * middle - 1)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def gptq(name, weight, bits=4, group=128, version=1, shuffled=None):
    codes, scales, zeros, groups, value = integers(weight, bits, group, shuffled=shuffled)
    zeros = (zeros - int(version == 1)) % (1 << bits)
    return {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits), "scales": scales.T, "g_idx": groups}, value


def awq(name, weight):
    def interleaved(codes):
        return words(codes.T.unflatten(1, (-1, 8))[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, scales, zeros, _, value = integers(weight, 4, 64)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, value


def compressed(name, weight, bits=4, group=32, symmetric=False, shuffled=None):
    codes, scales, zeros, groups, value = integers(weight, bits, group, symmetric, shuffled)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": groups} if shuffled else {}), value


def fp8_tensor(name, weight):
    scale = weight.abs().max() / 448
    values = (weight / scale).to(FP8)
    return {"weight": values, "weight_scale": scale, "input_scale": scale * 100}, values.float() * scale


def fp8_block(name, weight, powers=False):
    scales = peaks(weight, 128, 128) / 448
    scales = scales.log2().ceil().exp2() if powers else scales
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(FP8)
    stored = (scales.log2() + 127).byte() if powers else scales
    return {"weight": values, "weight_scale_inv": stored}, values.float() * spread


def int8(name, weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    values = (weight / scales).round().char()
    return {"weight": values, "weight_scale": scales}, values * scales


def nvfp4(name, weight, modelopt=True):
    factor, grid = weight.abs().max() / 6 / 448, weight.new_tensor(FP4)
    scales = (peaks(weight, 1, 16) / 6 / factor).to(FP8)
    spread = scales.float().repeat_interleave(16, 1) * factor
    nearest = torch.bucketize((weight / spread).abs(), (grid[1:] + grid[:-1]) / 2)
    codes = (nearest + 8 * (weight < 0)).byte()
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    own = {"weight": pairs, "weight_scale_2": factor, "input_scale": factor * 2}
    own = own if modelopt else {"weight_packed": pairs, "weight_global_scale": 1 / factor[None]}
    return own | {"weight_scale": scales}, grid[nearest] * weight.sign() * spread


def bitsandbytes(name, weight, **options):
    """By the library itself."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(weight, **{"quant_type": "nf4", "compress_statistics": True} | options)
    tensors = {f"weight.{key}": tensor.clone() for key, tensor in state.as_dict(packed=True).items()}
    return tensors | {"weight": packed}, dequantize_4bit(packed, state)


def overridden(name, weight):
    """Sites whose parts differ in width, in group or in order, or are not all quantized."""
    options = {"k_proj": {"bits": 8}, "v_proj": {"bits": 8, "group": 32}, "gate_proj": {"shuffled": 2}}
    return None if ".0.mlp.up" in name else gptq(name, weight, **options.get(name.rpartition(".")[2], {}))


def mixed(name, weight):
    packers = {"k_proj": compressed, "v_proj": int8, "down_proj": int8, "up_proj": lambda *_: None}
    return packers.get(name.rpartition(".")[2], fp8_tensor)(name, weight)


def mixed_rounding(name):
    rounded = dict.fromkeys(["q_proj", "gate_proj"], round_rows) | {"v_proj": round_rows_int8}
    return rounded.get(name.rpartition(".")[2])


def scheme(layout, kind, bits, targets=("Linear",), inputs=False, **weights):
    side = {"type": kind, "num_bits": bits}
    return {"format": layout, "targets": targets, "weights": side | weights, "input_activations": inputs and side}


def schemes(*groups):
    return {"quant_method": "compressed-tensors", "config_groups": {f"group_{n}": g for n, g in enumerate(groups)}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FOUR_BITS = {"quant_method": "bitsandbytes", "load_in_4bit": True}
FORMATS = {
    "gptq": Format(GPTQ, gptq),
    "gptq_v2_8_bits": Format(
        GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        partial(gptq, bits=8, group=None, version=2),
    ),
    "gptq_desc_act": Format(GPTQ | {"group_size": 32, "desc_act": True}, partial(gptq, group=32, shuffled=1)),
    "gptq_overrides": Format(GPTQ | {"dynamic": {"-:.*0.mlp.up": {}, "+:.*(k|v)_proj": {"bits": 8}}}, overridden),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, awq),
    "w4a16_actorder": Format(schemes(scheme("pack-quantized", "int", 4)), partial(compressed, shuffled=1)),
    "w8a16": Format(
        schemes(scheme("pack-quantized", "int", 8)), partial(compressed, bits=8, group=None, symmetric=True)
    ),
    "w8a8": Format(schemes(scheme("int-quantized", "int", 8, inputs=True)), int8, lambda _: round_rows_int8),
    "fp8_tensor": Format({"quant_method": "fp8", "activation_scheme": "static"}, fp8_tensor, lambda _: round_rows),
    "fp8_block": Format({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8_block),
    "fp8_ue8m0": Format({"quant_method": "fp8", "weight_block_size": [128, 128]}, partial(fp8_block, powers=True)),
    "nvfp4_modelopt": Format({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4),
    "nvfp4_compressed": Format(
        schemes(scheme("nvfp4-pack-quantized", "float", 4, group_size=16)), partial(nvfp4, modelopt=False)
    ),
    "nf4": Format(FOUR_BITS | {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, bitsandbytes),
    "mixed": Format(
        schemes(
            scheme("float-quantized", "float", 8, inputs=True),
            scheme("float-quantized", "float", 8, ["re:.*o_proj"]),
            scheme("pack-quantized", "int", 4, ["re:.*k_proj"]),
            scheme("int-quantized", "int", 8, ["re:.*v_proj"], inputs=True),
            scheme("int-quantized", "int", 8, ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]),
        ),
        mixed,
        mixed_rounding,
    ),
}
# For a model with widths that are multiples of 128.
WHOLE_BLOCKS = FORMATS["fp8_block"]._replace(rounding=lambda name: None if "kv_b" in name else round_blocks)


def write_quantized(source, root, form, fused=False, head=False, device="cpu"):
    """Returns the quantized model's folder, and the plain one's."""
    plain = load_file(source / "model.safetensors", device)
    stored = dict(plain)
    endings = ("_proj.weight", "_mqa.weight", *["lm_head.weight"] * head)
    for key in [key for key in plain if key.endswith(endings)]:
        parent, _, part = key.removesuffix(".weight").rpartition(".")
        name, parts = FUSED[part] if fused and part in FUSED else (part, [part])
        name, parts = f"{parent}.{name}".lstrip("."), [f"{parent}.{each}".lstrip(".") for each in parts]
        if fused and part in ("k_proj", "v_proj", "up_proj"):
            continue
        weight = torch.cat([stored.pop(f"{each}.weight") for each in parts])
        tensors, value = form.packer(name, weight.float()) or ({"weight": weight}, weight)
        if f"{parts[0]}.bias" in stored:
            tensors["bias"] = torch.cat([stored.pop(f"{each}.bias") for each in parts])
        stored |= {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}
        shares = value.split([len(plain[f"{each}.weight"]) for each in parts])
        plain |= {f"{each}.weight": share.clone() for each, share in zip(parts, shares, strict=True)}
    return _save(source, root / "quantized", stored, form.config), _save(source, root / "dequantized", plain, None)


def _save(source, folder, tensors, quantization):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    if quantization:
        config = json.loads((source / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder
