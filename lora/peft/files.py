"""Which files of a trainer's output folder are the adapter. Importing this does not import torch."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from loramux.lora.adapter import AdapterRejected, quote

CONFIG = "adapter_config.json"
SAFETENSORS = "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
GENERATION = "generation_config.json"
MODEL_CONFIG = "config.json"  # a classifier's, with the names of its labels
TRL_VALUE_HEAD = "pytorch_model.bin"
VALUE_HEADS = "value_head.safetensors", "value_head.bin", TRL_VALUE_HEAD  # the first two are LLaMA-Factory's
HEAD_FILES = MODEL_CONFIG, *VALUE_HEADS
MAX_VALUE_HEAD_BYTES = 1 << 20

# Side files say what is done to text and images. Each kind is a pattern of paths, which JavaScript reads too.
VOCABULARY = r"tokenizer(\.\d[\d.]{0,20})?\.json|(tokenizer|tiktoken)\.model|tekken\.json|vocab\.json|merges\.txt"
TOKENIZER_SETTINGS = r"(tokenizer_config|special_tokens_map|added_tokens)\.json"
TEMPLATES = r"chat_template\.(jinja|json)|additional_chat_templates/[^/\\]{1,100}\.jinja"
IMAGE_PROCESSOR = r"(pre)?processor_config\.json"
MODULE_FOLDER = r"\d{1,2}_[A-Za-z]{1,40}"  # as sentence-transformers names them
SENTENCE_MODULES = (
    r"(modules|config_sentence_transformers|sentence_bert_config)\.json|"
    rf"{MODULE_FOLDER}/(config\.json|model\.safetensors)"
)
SIDE_FILE = re.compile(
    "|".join((VOCABULARY, TOKENIZER_SETTINGS, TEMPLATES, re.escape(GENERATION), IMAGE_PROCESSOR, SENTENCE_MODULES))
)
SIDE_FOLDER = re.compile(f"additional_chat_templates|{MODULE_FOLDER}")
MAX_SIDE_FILES = 64

MLX = (
    "This adapter was saved by MLX, whose tensors and scale differ from PEFT's. Convert it to PEFT's format: "
    "transpose lora_a and lora_b into lora_A.weight and lora_B.weight, and set lora_alpha to scale times rank."
)


def list_folder(folder: Path) -> list[str]:
    """The names in a folder, and as FOLDER/NAME those in its subfolders that can hold side files."""
    names = os.listdir(folder)
    inner = [name for name in names if SIDE_FOLDER.fullmatch(name) and (folder / name).is_dir()]
    return names + [f"{name}/{file}" for name in inner for file in os.listdir(folder / name)]


def side_files(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if SIDE_FILE.fullmatch(name) and name.isprintable())


def adapter_files(names: Iterable[str]) -> list[str]:
    """Of names such as `list_folder` gives: the config, the weights, then any side files and a head's."""
    present = set(names)
    weights = next((name for name in (SAFETENSORS, PICKLE) if name in present), None)
    if weights is None or CONFIG not in present:
        raise AdapterRejected(_explain(present, weights))
    if len(side := side_files(present)) > MAX_SIDE_FILES:
        raise AdapterRejected(
            f"The folder has {len(side)} tokenizer, template and module files, and {MAX_SIDE_FILES} is the limit. "
            "Remove those that the adapter does not use."
        )
    return [CONFIG, weights, *side, *(name for name in HEAD_FILES if name in present)]


def is_whole_model(name: str, size: int) -> bool:
    """Older trainers saved all of the base beside an adapter, under the name that TRL gives a value head."""
    return name == TRL_VALUE_HEAD and size > MAX_VALUE_HEAD_BYTES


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
