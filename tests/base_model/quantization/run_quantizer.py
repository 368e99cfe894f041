"""Runs in a quantizer's own environment: run_quantizer.py TOOL MODEL OUT CASE...

Writes each case's checkpoint to OUT/CASE, and to OUT/CASE.safetensors the weights that the tool itself takes that
checkpoint to hold.
"""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

ROUNDED = {
    "gptq": ("auto_gptq", {"scheme": "W4A16"}),
    "gptq_64": ("auto_gptq", {"scheme": "W4A16", "group_size": 64}),
    "gptq_8": ("auto_gptq", {"scheme": "W8A16"}),
    "gptq_asymmetric_32": ("auto_gptq", {"scheme": "W4A16", "sym": False, "group_size": 32}),
    "gptq_whole_rows": ("auto_gptq", {"scheme": "W4A16", "group_size": -1}),
    "gptq_overrides": (
        "auto_gptq",
        {"scheme": "W4A16", "layer_config": {"k_proj": {"bits": 8, "group_size": 64}, "up_proj": {"bits": 16}}},
    ),
    "awq": ("auto_awq", {"scheme": "W4A16", "sym": False}),
    "fp8_block": ("fp8", {"scheme": "FP8_BLOCK"}),
}


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def samples():
    return torch.randint(2, 258, (4, 1, 32), generator=torch.Generator().manual_seed(0))


def auto_round(source, out, case):
    from auto_round import AutoRound

    layout, options = ROUNDED[case]

    def save(layout, folder):
        tool = AutoRound(source, iters=0, disable_opt_rtn=True, device_map="cpu", **options)
        tool.quantize_and_save(str(folder), format=layout)
        return next(folder.rglob("config.json")).parent

    save(layout, out.with_suffix(".packed")).rename(out)
    rounded = save("fake", out.with_suffix(".rounded"))
    (rounded / "config.json").write_bytes((Path(source) / "config.json").read_bytes())
    return {name: module.weight for name, module in projections(AutoModelForCausalLM.from_pretrained(rounded)).items()}


def llmcompressor(source, out, case):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import CompressedTensorsConfig

    skipped = "o_proj" if case.startswith("NVFP4") else "v_proj"  # NVFP4 gives q, k and v one global scale
    recipe = QuantizationModifier(targets="Linear", scheme=case, ignore=["lm_head", f"re:.*1.self_attn.{skipped}"])
    data = torch.utils.data.DataLoader([{"input_ids": ids[0]} for ids in samples()])
    oneshot(model=source, recipe=recipe, output_dir=str(out), dataset=data if case in ("FP8", "NVFP4") else None)
    model = AutoModelForCausalLM.from_pretrained(out, quantization_config=CompressedTensorsConfig(dequantize=True))
    return {name: module.weight for name, module in projections(model).items()}


def modelopt(source, out, case):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, getattr(mtq, f"{case}_DEFAULT_CFG"), lambda model: [model(ids) for ids in samples()])
    rounded = {name: m.weight_quantizer(m.weight) for name, m in projections(model).items()} if case == "FP8" else {}
    export_hf_checkpoint(model, export_dir=out)
    for name, module in projections(model).items() if case == "NVFP4" else ():
        packed = NVFP4QTensor((len(module.weight), 2 * module.weight.shape[1]), torch.float32, module.weight.data)
        scales = {"scale": module.weight_scale, "double_scale": module.weight_scale_2}
        rounded[name] = packed.dequantize(torch.float32, block_sizes={-1: 16}, **scales)
    return rounded


if __name__ == "__main__":
    tool, source, root, *cases = sys.argv[1:]
    for case in cases:
        weights = globals()[tool](source, Path(root) / case, case)
        save_file({name: w.detach().float().contiguous() for name, w in weights.items()}, f"{root}/{case}.safetensors")
        for path in Path(source).glob("tokenizer*"):
            shutil.copyfile(path, Path(root) / case / path.name)
