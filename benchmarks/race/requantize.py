"""Write synth.py's FP8 model in another format: python -m benchmarks.race.requantize DIR/model OUT gptq."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from loramux.base_model.loader.names import INDEX
from tests.support.models.checkpoints import FORMATS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def requantize(tensors, packer):
    for module in [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        values, scales = (tensors.pop(f"{module}.{name}").to(DEVICE) for name in ("weight", "weight_scale"))
        packed, _ = packer(module, values.float() * scales)
        tensors |= {f"{module}.{name}": tensor.contiguous() for name, tensor in packed.items()}
    return tensors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("format", choices=["gptq", "awq", "w8a8", "fp8_block", "nvfp4_modelopt", "nf4"])
    args = parser.parse_args()
    form, index = FORMATS[args.format], {}
    shutil.copytree(args.model, args.out, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in sorted(args.model.glob("*.safetensors")):
        tensors = requantize(load_file(file), form.packer)
        save_file(tensors, args.out / file.name, {"format": "pt"})
        index |= dict.fromkeys(tensors, file.name)
    (args.out / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))
    config = json.loads((args.model / "config.json").read_text())
    (args.out / "config.json").write_text(json.dumps(config | {"quantization_config": form.config}))


if __name__ == "__main__":
    main()
