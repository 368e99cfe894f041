"""Loads the base with transformers, in the dtype that it is stored in, and puts the adapter on it with PEFT."""

import re
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from peft import PeftModel
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.modeling_layers import GradientCheckpointingLayer

from loramux.app.cli.verify.reference.files import EvaluatedFiles
from loramux.app.cli.verify.reference.four_bits import decoded_tensors
from loramux.app.cli.verify.reference.unpacking import dequantized_tensors
from loramux.app.common.errors import Problem, invalid

# The adapter's tensors that have a row, or for the second a column, for each token.
BY_TOKEN = re.compile(r"\.(?:embed_tokens|model\.embeddings|lm_head)\.(?:\w+\.)?(?<!lora_A\.)weight$")
COLUMN_BY_TOKEN = re.compile(r"\.(?:embed_tokens|model\.embeddings)\.lora_embedding_A$")


def load_base(files: EvaluatedFiles, saved: dict[str, Tensor]) -> Any:
    """The model that an adapter with the `saved` tensors was trained on, or with none the one that generates."""
    config, stored = deepcopy(files.config), files.stored_quantization
    loader: Any = transformers.AutoModelForCausalLM
    if saved and files.head:
        loader = getattr(transformers, f"AutoModelFor{files.head.capitalize()}Classification")
        weight = next(tensor for key, tensor in saved.items() if re.search(r"\.score\.(?:base_layer\.)?weight$", key))
        config.num_labels = len(weight)
    elif any(".language_model." in key for key in saved) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        loader = transformers.AutoModelForImageTextToText
    options: dict[str, Any] = {"config": config, "dtype": torch.bfloat16 if stored else "auto"}
    four_bits = stored.get("load_in_4bit") or stored.get("_load_in_4bit")

    if files.method in ("compressed-tensors", "mxfp4") or (files.method == "fp8" and stored.get("weight_block_size")):
        config.quantization_config["dequantize"] = True
    elif files.method in ("gptq", "awq", "modelopt", "fp8") or four_bits:
        del config.quantization_config
        local = Path(files.base).is_dir()
        folder = (
            files.base if local else snapshot_download(files.base, revision=files.revision, allow_patterns="model*")
        )
        shards, dtype = Path(folder).glob("model*.safetensors"), torch.bfloat16
        tensors = decoded_tensors(shards, dtype) if four_bits else dequantized_tensors(shards, stored, dtype)
        return type(skeleton(loader, config)).from_pretrained(None, state_dict=tensors, **options)
    elif stored:
        detail = f"{files.base} is in a form of {files.method} that no server takes. Give --base its 16-bit original."
        raise Problem("not_supported", detail)
    return loader.from_pretrained(files.base, revision=files.revision, trust_remote_code=False, **options)


def skeleton(loader: Any, config: Any) -> Any:
    with torch.device("meta"):
        return loader.from_config(deepcopy(config), trust_remote_code=False)


def add_adapter(model: Any, files: EvaluatedFiles, saved: dict[str, Tensor]) -> Any:
    """A tensor that PEFT has no place for, or misses, is an error."""
    size = model.get_input_embeddings().num_embeddings
    if (wanted := vocabulary_size(files, saved, size)) != size:
        model.resize_token_embeddings(wanted, mean_resizing=False)
    # PEFT loads what replaces a base's tensor in that tensor's dtype, which must not round it.
    replaces_matrices = any(tensor.ndim > 1 and "lora_" not in key for key, tensor in saved.items())
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    for weight in model.parameters():
        if weight.ndim == 1 or (replaces_matrices and weight not in in_layers):
            weight.data = weight.data.float()
    options: dict[str, Any] = {"torch_device": "cpu", "strict_adapter_check": "ignore"}
    model = PeftModel.from_pretrained(model, files.adapter, **options)
    loaded = model.load_adapter(str(files.adapter), "default", **options)  # again, as only this tells what was left out
    # With a resized embedding, PEFT saves a second copy of `modules_to_save`, which it does not read.
    if left_out := [key for key in (*loaded.missing_keys, *loaded.unexpected_keys) if ".modules_to_save." not in key]:
        raise invalid(f"PEFT finds no match for {len(left_out)} tensors, such as {left_out[0]}. Check --base.")
    return model


def vocabulary_size(files: EvaluatedFiles, saved: dict[str, Tensor], of_base: int) -> int:
    """What the trainer resized it to."""
    for key, tensor in saved.items():
        if BY_TOKEN.search(key) or COLUMN_BY_TOKEN.search(key):
            return tensor.shape[0 if BY_TOKEN.search(key) else 1]
    trained = files.peft_config.trainable_token_indices or []
    ids = [id for each in trained.values() for id in each] if isinstance(trained, dict) else trained
    return int(max([of_base - 1, *ids])) + 1
