"""The tensor names of checkpoints and adapters: where a checkpoint lists them, and ours for them. Needs no torch."""

import re
from pathlib import Path

import msgspec
from huggingface_hub.constants import SAFETENSORS_SINGLE_FILE
from safetensors import SafetensorError, safe_open

from loramux.base_model.utf8 import decode_utf8

INDEX = "model.safetensors.index.json"
TOWERS = re.compile(  # the parts of a multimodal model that text never passes through
    r"(?:model\.)?(?:visual|(?:vision|audio)_tower|multi_modal_projector|embed_(?:vision|audio)|vision_embedder)\."
)
_TEXT_MODEL = re.compile(r"^(?:language_model\.model\.|model\.language_model\.)")
_UNPREFIXED = re.compile(r"^(?=layers\.|embed_tokens|norm\.|per_layer_)")  # as `AutoModel` saves an embedding model
_BACKBONE = re.compile(r"^(?:model\.)?backbone\.")  # Nemotron-H's, as is the next
_EMBEDDINGS = re.compile(r"^model\.embeddings(?=$|\.weight)")
_EXPERT_NAMES = {  # Mixtral's and Granite's
    re.compile(r"\.block_sparse_moe\."): ".mlp.",
    re.compile(r"(?<=\d\.)w1\b"): "gate_proj",
    re.compile(r"(?<=\d\.)w3\b"): "up_proj",
    re.compile(r"(?<=\d\.)w2\b"): "down_proj",
    re.compile(r"\.mlp\.router(?:\.layer)?\b"): ".mlp.gate",
    re.compile(r"\.mlp\.input_linear\b"): ".mlp.experts.gate_up_proj",
    re.compile(r"\.mlp\.output_linear\b"): ".mlp.experts.down_proj",
}
_STATE = r"\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)$"  # bitsandbytes' tensors follow their weight's name
# transformers 5 holds a stack as a bare parameter, and what goes with it as others beside that.
_BARE_STACK = re.compile(rf"(\.experts\.(?:gate_up|up|down)_proj)(?:_(bias|blocks|scales)$|$|(?={_STATE}))")


def decoder_name(stored: str) -> str:
    """Our name for a stored tensor. A checkpoint with a vision tower nests them deeper."""
    name = _TEXT_MODEL.sub("model.", with_usual_root(stored)).removeprefix("language_model.")
    name = module_name(_UNPREFIXED.sub("model.", name))
    name = name.replace(".mlp.router.linear.", ".mlp.router.")  # Unsloth's gpt-oss
    return _BARE_STACK.sub(lambda found: f"{found[1]}.{found[2] or 'weight'}", name)


def with_usual_root(stored: str) -> str:
    """With the decoder and its embedding named as in Llama."""
    return _EMBEDDINGS.sub("model.embed_tokens", _BACKBONE.sub("model.", stored))


def tower_name(stored: str) -> str:
    """Our name for a tower's stored tensor or module, which transformers' versions nest in several ways."""
    name = f"model.{stored.removeprefix('model.')}".replace("model.vision_embedder.", "model.embed_vision.")
    return name.replace(".vision_model.", ".").replace(".multimodal_embedder.", ".")


def module_of(tensor: str) -> str:
    return re.sub(_STATE, "", tensor).rpartition(".")[0]


def module_name(stored: str) -> str:
    """With the parts of a mixture of experts named as in Qwen's checkpoints."""
    if ".block_sparse_moe." in stored:
        for pattern, name in _EXPERT_NAMES.items():
            stored = pattern.sub(name, stored)
    return stored


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_index(folder: Path) -> dict[str, str]:
    """Each stored tensor's file."""
    return msgspec.json.decode(decode_utf8((folder / INDEX).read_bytes()), type=_Index).weight_map


def stored_names(folder: Path) -> list[str]:
    """Empty if the weights are not downloaded yet, or are broken, which loading them reports."""
    try:
        if (folder / INDEX).exists():
            return list(read_index(folder))
        with safe_open(folder / SAFETENSORS_SINGLE_FILE, "numpy") as file:
            return list(file.keys())
    except (OSError, ValueError, SafetensorError):
        return []
