"""What a model's config says of its quantization. Needs no torch, as it is checked before the weights download.

Bits, group sizes and skip lists are only checked here. Each module is read by the tensors that it has.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from loramux.base_model.config import ModelRejected
from loramux.base_model.utf8 import decode_utf8

SUPPORTED = (
    "16-bit weights; fp8; gptq in 4 or 8 bits; awq in 4 bits (gemm); modelopt FP8 or NVFP4; gpt-oss's mxfp4; "
    "bitsandbytes in 4 bits; and compressed-tensors FP8, INT8, W4A16, W8A16 or NVFP4"
)
NF4_FORMS = ("nf4", "nf4-single")  # of `--quantize`: with double quantization, and without
MODELOPT_FILE = "hf_quant_config.json"
MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized")
SMALLEST_GROUP = 16


@dataclass(frozen=True)
class QuantConfig:
    """What `quantization_config` says that the tensors themselves do not."""

    method: str | None = None
    zeros_less_one: bool = False  # as GPTQ's first version stores them
    weight_only: tuple[tuple[str, bool], ...] = ()  # for each target of compressed-tensors, the most specific first
    activations: Literal["fp8", "int8"] | None = None  # what any module rounds its inputs to, where a device can
    bitsandbytes_form: str | None = None  # as in NF4_FORMS, or with fp4. "dynamic" leads if it leaves chosen layers out

    def rounds_inputs(self, module: str) -> bool:
        """Whether an 8-bit weight was made to take 8-bit inputs."""
        for target, weight_only in self.weight_only:
            if re.match(target[3:], module) if target.startswith("re:") else target in (module, "Linear"):
                return not weight_only
        return True


def read_quant_config(folder: Path, quantization: dict[str, Any] | None) -> QuantConfig:
    try:
        return _read(folder, quantization)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, re.error) as error:
        raise ModelRejected(
            f"Cannot read how the model in {folder} is quantized: {error!r}. Download its config files again."
        ) from error


def _read(folder: Path, config: dict[str, Any] | None) -> QuantConfig:
    if not config and (folder / MODELOPT_FILE).exists():
        config = msgspec.json.decode(decode_utf8((folder / MODELOPT_FILE).read_bytes())) | {"quant_method": "modelopt"}
    if not config:
        return QuantConfig()
    method = config.get("quant_method") or config.get("producer", {}).get("name")
    if method == "bitsandbytes" or config.get("load_in_4bit") or config.get("load_in_8bit"):
        return _bitsandbytes(config)
    _expect("quantization method", method, ("fp8", "gptq", "awq", "modelopt", "compressed-tensors", "mxfp4"))
    if method == "gptq":
        return _gptq(config)
    if method == "compressed-tensors":
        return _compressed(config)
    if method == "awq":
        _expect("AWQ version", str(config.get("version") or config.get("format") or "gemm").lower(), ("gemm",))
        _expect("AWQ bit width", config.get("bits", 4), (4,))
        _check_group(config.get("group_size"))
    elif method == "fp8":
        _expect("FP8 type", config.get("fmt") or "e4m3", ("e4m3",))
        _check_block(config.get("weight_block_size"))
    elif method == "modelopt":
        algorithm = config.get("quantization", config).get("quant_algo")
        _expect("ModelOpt algorithm", algorithm, MODELOPT_ALGORITHMS)
        return QuantConfig(method, activations="fp8" if algorithm.startswith("FP8") else None)
    return QuantConfig(method, activations="fp8" if method == "fp8" else None)


def _bitsandbytes(config: dict[str, Any]) -> QuantConfig:
    if not (config.get("load_in_4bit") or config.get("_load_in_4bit")):
        raise ModelRejected(
            "This is a bitsandbytes checkpoint in 8 bits (LLM.int8), which cannot be served exactly: it chooses the "
            "inputs that it leaves in 16 bits from a whole batch, so a token's result depends on the others. Serve the "
            "16-bit original that it was made from, with --quantize int8 to save memory."
        )
    kind = config.get("bnb_4bit_quant_type") or "fp4"
    _expect("bitsandbytes type", kind, ("nf4", "fp4"))
    form = kind if config.get("bnb_4bit_use_double_quant") else f"{kind}-single"
    selective = any(re.search(r"layers\.\d", name) for name in config.get("llm_int8_skip_modules") or ())
    return QuantConfig("bitsandbytes", bitsandbytes_form=f"dynamic {form}" if selective else form)


def _gptq(config: dict[str, Any]) -> QuantConfig:
    layout = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    _expect("GPTQ layout", layout or "gptq", ("gptq", "gptq_v2"))
    _expect("GPTQ word type", config.get("pack_dtype") or "int32", ("int32",))
    overrides = [each for pattern, each in (config.get("dynamic") or {}).items() if not pattern.startswith("-:")]
    for each in (config, *overrides):
        if each is config or each.get("bits") != 16:
            _expect("GPTQ bit width", each.get("bits", config.get("bits")), (4, 8))
            _check_group(each.get("group_size"))
    return QuantConfig("gptq", zeros_less_one=layout != "gptq_v2")


def _compressed(config: dict[str, Any]) -> QuantConfig:
    _expect("sparse layout", (config.get("sparsity_config") or {}).get("format", "dense"), ("dense",))
    if config.get("transform_config"):
        _refuse("Rotating weights and activations (transform_config)")
    targets: dict[str, bool] = {}
    rounding = set()  # the kinds of weight that take rounded inputs
    for name, group in (config.get("config_groups") or {}).items():
        if not (weights := group.get("weights")):
            continue
        _expect("compressed-tensors format", group.get("format") or config.get("format"), COMPRESSED_FORMATS)
        kind = weights.get("type", "int"), weights.get("num_bits", 8)
        nvfp4 = kind == ("float", 4) and weights.get("group_size") == 16
        if not nvfp4 and kind not in (("float", 8), ("int", 8), ("int", 4)):
            _refuse(f"The quantization scheme {name!r}, with {kind[1]}-bit {kind[0]} weights,")
        _check_group(weights.get("group_size"))
        _check_block(weights.get("block_structure"))
        targets |= dict.fromkeys(group["targets"], not group.get("input_activations"))
        if group.get("input_activations"):
            rounding.add(kind)
    for target in targets:
        re.compile(target[3:] if target.startswith("re:") else "")
    ordered = sorted(targets.items(), key=lambda item: (item[0] == "Linear", item[0].startswith("re:"), item[0]))
    return QuantConfig(
        "compressed-tensors",
        weight_only=tuple(ordered),
        activations="fp8" if ("float", 8) in rounding else "int8" if ("int", 8) in rounding else None,
    )


def _check_group(size: int | None) -> None:
    if size not in (None, -1) and (size < SMALLEST_GROUP or size & (size - 1)):
        raise ModelRejected(
            f"Scales for groups of {size} weights are not supported. Quantize the model with a group size of -1, "
            f"or a power of two from {SMALLEST_GROUP} up."
        )


def _check_block(sizes: list[int] | None) -> None:
    for size in sizes or ():
        if size != 1:
            _check_group(size)


def _expect(what: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        _refuse(f"The {what} {value!r}")


def _refuse(what: str) -> None:
    raise ModelRejected(f"{what} is not supported. Supported: {SUPPORTED}.")
