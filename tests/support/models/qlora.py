"""Models in 4 bits as transformers and bitsandbytes make them, and those libraries with PEFT as the oracle."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import bitsandbytes
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.adapters.kinds import Kind

QLORA = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@contextmanager
def scales_as_on_a_gpu():
    """On a GPU, and in its portable kernel, double quantization takes the nearest code. Its CPU kernel only nearly."""
    operator = torch.ops.bitsandbytes.quantize_blockwise
    portable = torch.library.get_kernel(operator.default, "Lazy")  # a device that has no kernel of its own
    with patch.object(operator, "default", partial(portable.call_boxed, torch.DispatchKeySet(torch.DispatchKey.CPU))):
        yield


def load_in_4_bits(folder, dtype=torch.float32, device="cpu", loader=AutoModelForCausalLM, **options):
    """With `options`, it quantizes a 16-bit checkpoint."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **options)
    quantizing = {"quantization_config": config} if options else {}
    model = loader.from_pretrained(folder, dtype=dtype, device_map=device, **quantizing)
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.compute_dtype = dtype
            module.support_avx512bf16_for_cpu = False  # that kernel computes in bfloat16, whatever the model does
    return model


def save_in_4_bits(source, folder, dtype=torch.float32, **options):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    with scales_as_on_a_gpu():
        load_in_4_bits(source, dtype, **QLORA | options).save_pretrained(folder)
    return folder


@dataclass(frozen=True)
class InFourBits(Kind):
    """Trained on a bitsandbytes checkpoint."""

    def base(self, model_folder, dtype, device):
        return load_in_4_bits(model_folder, dtype, device)
