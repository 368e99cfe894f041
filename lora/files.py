"""Which files of a trainer's output folder are the adapter. Importing this does not import torch."""

import re
from collections.abc import Iterable

from loramux.lora.adapter import AdapterRejected, quote

CONFIG = "adapter_config.json"
SAFETENSORS = "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
TEMPLATE = "chat_template.jinja"
GENERATION = "generation_config.json"
TEXT_FILES = (*TOKENIZER_FILES, TEMPLATE, GENERATION)

MLX = (
    "This adapter was saved by MLX, whose tensors and scale differ from PEFT's. Convert it to PEFT's format: "
    "transpose lora_a and lora_b into lora_A.weight and lora_B.weight, and set lora_alpha to scale times rank."
)


def adapter_files(names: Iterable[str]) -> list[str]:
    """Of a folder's top-level names: the config, the weights, then any tokenizer, template and generation files."""
    present = set(names)
    weights = next((name for name in (SAFETENSORS, PICKLE) if name in present), None)
    if weights is None or CONFIG not in present:
        raise AdapterRejected(_explain(present, weights))
    return [CONFIG, weights, *(name for name in TEXT_FILES if name in present)]


def refuse_lfs_pointer(name: str, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise AdapterRejected(
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in the adapter's repository, "
            "or download it with `hf download`."
        )


def _explain(present: set[str], weights: str | None) -> str:
    def found(pattern: str) -> list[str]:
        return sorted((name for name in present if re.fullmatch(pattern, name)), key=lambda name: (len(name), name))

    if weights:
        return f"The folder has {weights} but no {CONFIG}, which gives its scale. Add the one that PEFT saved with it."
    if found(r"adapters\.(safetensors|npz)"):
        return MLX
    if found(r"adapter_model(-\d+-of-\d+\.\w+|\.\w+\.index\.json)"):
        return f"The adapter's weights are split into shards, which PEFT does not read. Join them into {SAFETENSORS}."
    if checkpoints := found(r"checkpoint-\d+/?"):
        return (
            "The folder holds a trainer's checkpoints but no final adapter. "
            f"Name one of them, such as its subfolder {quote(checkpoints[-1])}."
        )
    if CONFIG in present:
        return f"The folder has {CONFIG} but neither {SAFETENSORS} nor {PICKLE}. Add the weights, under that name."
    if found(r".*\.gguf"):
        return "The folder holds GGUF files, which are for llama.cpp. Use the PEFT adapter that they were made from."
    if found(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)"):
        return (
            "The folder holds a whole model, not an adapter. Serve it as a base model, or save the adapter "
            "with PeftModel.save_pretrained before merging it."
        )
    contents = f"holds {quote(sorted(present)[:8])}" if present else "is empty"
    return (
        f"The folder is not a PEFT adapter: it has no {CONFIG}, and {contents}. "
        "Name the folder that PeftModel.save_pretrained wrote."
    )
