"""A tiny model of each multimodal type but Qwen3.5, with transformers' processor and model as the oracle for images."""

from dataclasses import dataclass

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from tests.support.adapters.kinds import Kind
from tests.support.models import gemma
from tests.support.models.families import GEMMA, rope
from tests.support.models.images import END, IMAGE, START, SeeingHarness, pictures_for
from tests.support.models.listed_families import GROWING
from tests.support.models.tiny import TINY, VOCAB, make_tokenizer, shake_vectors

MARKS = {"boi_token": "<|vision_start|>", "image_token": "<|image_pad|>", "eoi_token": "<|vision_end|>"}
MARKS |= {"break_token": "[IMG_BREAK]", "last_token": "[IMG_END]"}
SPECIAL = range(VOCAB, VOCAB + 6)  # those, and then three line breaks
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ '\\n' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'WRITTEN' }}{% endfor %}{% endfor %}[assistant]"
)
VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
QWEN = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "patch_size": 4}
QWEN3 = QWEN | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25}
QWEN3_TEXT = {"head_dim": 16, "num_hidden_layers": 3} | rope("default", mrope_section=[4, 2, 2])
GEMMA4 = VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64, "pooling_kernel_size": 2}
MODELS = {  # the type, its text model's fields and its tower's
    "qwen3_vl": ("qwen3_vl", QWEN3_TEXT, QWEN3),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        QWEN3_TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
        QWEN3,
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        rope("default", mrope_section=[2, 3, 3]),
        QWEN | {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "gemma3": ("gemma3", GEMMA | {"head_dim": 16}, VIT | {"image_size": 48, "vision_use_head": False}),
    "gemma4 E2B": ("gemma4", gemma.COMMON | gemma.LAYOUTS["E2B"], GEMMA4 | {"use_clipped_linears": True}),
    "gemma4 31B": ("gemma4", gemma.COMMON | gemma.KEYS_AS_VALUES, GEMMA4 | {"standardize": True}),
    "gemma4 12B": (
        "gemma4_unified",
        gemma.COMMON | gemma.KEYS_AS_VALUES | {"sliding_window": 70},
        {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 70},
    ),
    "mistral small": ("mistral3", {"model_type": "mistral", "sliding_window": None}, VIT | {"head_dim": 16}),
    "ministral": ("mistral3", GROWING | {"model_type": "ministral3", "head_dim": 16}, VIT | {"head_dim": 16}),
}


def tower_config(name, vision=None, **text):
    model_type, own_text, own_vision = MODELS[name]
    text = TINY | {"pad_token_id": 0} | own_text | {"vocab_size": SPECIAL.stop} | text
    vision, whole = own_vision | (vision or {}), {"image_token_id": IMAGE}
    if model_type.startswith("qwen"):
        vision["out_hidden_size"] = text["hidden_size"]
        whole |= {"vision_start_token_id": START, "vision_end_token_id": END}
    elif model_type == "gemma3":
        whole = {
            "image_token_index": IMAGE,
            "boi_token_index": START,
            "eoi_token_index": END,
            "mm_tokens_per_image": 36,
        }
    elif model_type == "mistral3":
        whole = {"image_token_index": IMAGE, "tie_word_embeddings": name == "ministral"}
    else:
        text["vocab_size_per_layer_input"] = SPECIAL.stop
        whole |= {"boi_token_id": START, "eoi_token_id": END}
    return AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **whole)


def image_processor(config):
    vision = config.vision_config
    match config.model_type:
        case "gemma3":
            return transformers.Gemma3ImageProcessorPil(size=dict.fromkeys(("height", "width"), vision.image_size))
        case "mistral3":
            side = 2 * vision.patch_size
            return transformers.PixtralImageProcessorPil(size={"longest_edge": 8 * side}, patch_size=side)
        case "gemma4" | "gemma4_unified":
            unified = config.model_type == "gemma4_unified"
            kind = transformers.Gemma4UnifiedImageProcessor if unified else transformers.Gemma4ImageProcessorPil
            return kind(
                patch_size=vision.patch_size, pooling_kernel_size=vision.pooling_kernel_size, max_soft_tokens=70
            )
    area = (2 * vision.patch_size) ** 2
    size = {"shortest_edge": 2 * area, "longest_edge": 64 * area}
    return transformers.Qwen2VLImageProcessorPil(size=size, patch_size=vision.patch_size)


@torch.no_grad()
def make_tower_model(folder, name, dtype=torch.float32, vision=None, **text):
    """Every weight shows in the logprobs, and so do Gemma 4's clipping and standardizing."""
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config := tower_config(name, vision, **text))
    shake_vectors(model)
    for key, tensor in model.state_dict().items():
        if "pos" in key and tensor.ndim > 1:
            tensor.normal_(std=0.3)
        elif tensor.ndim > 1:
            tensor.normal_(std=(tensor[0].numel() if tensor.ndim > 3 else tensor.shape[-1]) ** -0.5)
        elif key.endswith(("put_min", "put_max")):
            tensor.fill_(2 if key.endswith("max") else -1.5)
        elif key.endswith(("std_bias", "std_scale", "layer_scalar")):
            tensor.uniform_(0.4, 0.9)
        elif key.endswith("k_norm.weight") and name.startswith("gemma4"):  # whose scores are not divided
            tensor *= len(tensor) ** -0.5
    model.to(dtype).save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(MARKS.values())})
    tokenizer.add_tokens(["\n\n\n"])
    written = {"gemma3": ["boi_token"], "qwen": ["boi_token", "image_token", "eoi_token"]}
    parts = next((each for start, each in written.items() if name.startswith(start)), ["image_token"])
    tokenizer.chat_template = TEMPLATE.replace("WRITTEN", "".join(MARKS[part] for part in parts))
    tokenizer.save_pretrained(folder)
    image_processor(config).save_pretrained(folder)
    return folder


class TowerHarness(SeeingHarness):
    banned = SPECIAL


def _image_inputs(config, ids):
    vision, processor = config.vision_config, image_processor(config)
    side = vision.image_size // 6 if config.model_type == "gemma3" else 2 * vision.patch_size
    if config.model_type.startswith("gemma4"):
        side = vision.patch_size * vision.pooling_kernel_size
    pictures = pictures_for(ids[0].tolist(), side)
    if config.model_type == "gemma4_unified":  # which has no Pillow processor
        sizes = (get_aspect_ratio_preserving_size(each.height, each.width, side, 70, 1) for each in pictures)
        pictures = [each.resize(size[::-1], processor.resample) for each, size in zip(pictures, sizes, strict=True)]
        inputs = processor(pictures, do_resize=False, return_tensors="pt")
    else:
        inputs = processor(pictures, input_data_format="channels_last", return_tensors="pt")
    inputs = {name: torch.as_tensor(x, device=ids.device) for name, x in inputs.items() if not name.startswith("num_")}
    types = {"gemma3": "token_type_ids", "mistral3": None}.get(config.model_type, "mm_token_type_ids")
    return inputs | ({types: (ids == IMAGE).int()} if types else {})


@dataclass(frozen=True)
class Seeing(Kind):
    """Trained on the model with its tower. Unless it is given pixels, its oracle sees what `TowerHarness` shows."""

    def base(self, model_folder, dtype, device):
        model = AutoModelForImageTextToText.from_pretrained(model_folder, dtype=dtype, device_map=device)

        def show(_, args, kwargs):
            if kwargs.get("pixel_values") is None and IMAGE in kwargs["input_ids"]:
                return args, kwargs | _image_inputs(model.config, kwargs["input_ids"])
            return None

        model.model.register_forward_pre_hook(show, with_kwargs=True)
        return model


TOWER_LINEARS = {  # by the start of the model's name, with its patches' convolution and its projector
    "qwen3": r".*visual.*(qkv|proj|fc\d)",
    "qwen2": r".*visual.*(qkv|proj|mlp\.[02])",
    "gemma3": r".*vision_tower.*(_proj|fc\d|patch_embedding)",
    "gemma4 12B": r".*embed_vision.*(dense|projection)",
    "gemma4": r".*(vision_tower.*(\.linear|input_proj)|embedding_projection)",
    "mi": r".*(vision_tower.*(_proj|patch_conv)|projector.*(layer|linear_\d))",
}
REPLACED = {  # an embedding to put a pair on, and the modules to save whole
    "qwen3": ("pos_embed", ["deepstack_merger_list.1", "norm1"]),
    "qwen2": ("embed_tokens", ["merger", "norm1"]),
    "gemma3": ("position_embedding", ["multi_modal_projector", "layer_norm1"]),
    "gemma4 12B": ("embed_tokens", ["embed_vision"]),
    "gemma4": ("embed_tokens", ["patch_embedder", "embed_vision", "q_norm"]),
    "mi": ("embed_tokens", ["multi_modal_projector", "ln_pre"]),
}


def tower_kinds(name):
    start = next(start for start in TOWER_LINEARS if name.startswith(start))
    linears, (embedding, whole) = TOWER_LINEARS[start], REPLACED[start]
    return {
        "plain": Seeing({"target_modules": rf"{linears}|.*language_model.*\.[qo]_proj"}),
        "tower only": Seeing({"target_modules": linears, "use_dora": True}),
        "whole": Seeing({"target_modules": [embedding], "modules_to_save": whole}),
    }
