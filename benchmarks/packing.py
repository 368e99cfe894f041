"""How long the packer takes over adapters of Llama 3.1 8B's shapes, alone and beside a DoRA adapter.

python benchmarks/packing.py [--layers 32] [--base bfloat16|fp8|quantize]

The base, stored in bfloat16 or FP8 or quantized while loading, is written first and so is read from the page cache.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from loramux.app.common.host_arena import create_arena
from loramux.app.common.messages import EngineSettings
from loramux.app.registry.packer.client import Packer
from loramux.base_model.loader.checkpoint import Checkpoint

LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
RANK, RUNS = 16, 5


def write_base(folder, layers, fp8):
    """Every layer's shard is written from the same random tensors."""
    (folder / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": layers}))
    shapes = {name: (width, spec.inputs) for spec in Checkpoint(folder).linear_specs for name, width in spec.slices}
    first = {}
    for name, shape in shapes.items():
        if name.startswith("model.layers.0."):
            first[f"{name}.weight"] = torch.rand(shape).to(torch.float8_e4m3fn if fp8 else torch.bfloat16)
            first |= {f"{name}.weight_scale": torch.ones(shape[0], 1)} if fp8 else {}
    index = {}
    for layer in range(layers):
        tensors = {key.replace(".0.", f".{layer}."): tensor for key, tensor in first.items()}
        save_file(tensors, folder / f"{layer}.safetensors")
        index |= dict.fromkeys(tensors, f"{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return shapes


def write_adapter(folder, shapes, dtype, dora=False):
    folder.mkdir()
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = torch.rand(RANK, inputs, dtype=dtype)
        tensors[f"base_model.model.{name}.lora_B.weight"] = torch.rand(outputs, RANK, dtype=dtype)
        if dora:
            tensors[f"base_model.model.{name}.lora_magnitude_vector"] = torch.rand(outputs, dtype=dtype)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 32, "use_dora": dora}))
    return folder


async def timed(job):
    start = time.perf_counter()
    await job
    return (time.perf_counter() - start) * 1000


async def median(job):
    return f"{statistics.median([await timed(job(run)) for run in range(RUNS)]):.0f} ms"


async def report(packer, label, folder, fresh):
    parts = [(folder, 1.0)]
    size = await packer.measure(parts)
    print(f"{label}, {size / 1e6:.0f} MB packed")
    print("  inspect", await median(lambda _: packer.inspect(folder)))
    print("  measure", await median(lambda _: packer.measure(parts)))
    print("  pack into new memory", await median(lambda run: packer.pack(parts, fresh + run * size, size)))
    print("  pack into used memory", await median(lambda _: packer.pack(parts, fresh, size)))


async def main(root, layers, base):
    shapes = write_base(root, layers, base == "fp8")
    quantize = "fp8" if base == "quantize" else None
    settings = EngineSettings(model_folder=str(root), dtype="bfloat16", quantize=quantize)
    packer = Packer(settings, "base", create_arena(3 << 30))
    await packer.start()
    plain = write_adapter(root / "bfloat16", shapes, torch.bfloat16)
    await report(packer, "bfloat16 file", plain, 0)
    await report(packer, "float32 file", write_adapter(root / "float32", shapes, torch.float32), 1 << 30)
    dora = [(write_adapter(root / "dora", shapes, torch.bfloat16, dora=True), 1.0)]
    size = await packer.measure(dora)
    slow = asyncio.create_task(timed(packer.pack(dora, 2 << 30, size)))
    print("bfloat16 file, packed beside DoRA", await median(lambda _: packer.pack([(plain, 1.0)], 0, size)))
    print(f"DoRA {await slow / 1000:.1f} s")
    await packer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--base", choices=["bfloat16", "fp8", "quantize"], default="fp8")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), options.layers, options.base))
