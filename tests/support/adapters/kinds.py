"""Every kind of adapter that is served, written by PEFT for any Llama folder, with PEFT as its oracle.

for name, kind in kinds_for(model_folder).items():
    folder = kind.write(model_folder, root / name)
    oracle = kind.oracle(model_folder, folder, torch.float32, "cuda")
    ids = kind.prompt(model_folder, 40)  # holds the tokens that this kind adds, trains or is invoked by
    start = kind.adapter_start(ids)
"""

import json
import random
import shutil
import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.models.tiny import PROJECTIONS, generating_class, perturb

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WEIGHTS = "adapter_model.safetensors"
CLEAN = "checkpoint-10"  # where a kind that rewrites PEFT's files keeps them as PEFT wrote them
TRAINED = [9, 4, 200]  # not in order, as PEFT keeps its rows in the order of the list
INVOCATION = [17, 18, 19]
NORMS = ["input_layernorm", "post_attention_layernorm", "norm"]
ENDS = ["embed_tokens", "lm_head"]


def model_config(model_folder):
    config = json.loads((model_folder / "config.json").read_text())
    return config.get("text_config", {}) | config


@dataclass(frozen=True)
class Kind:
    config: dict | Callable[[int], dict] = field(default_factory=dict)  # of LoraConfig, or made from the base's vocab
    added: int = 0  # how the vocabulary is resized before training
    fused: bool = False
    rewrite: Callable | None = None
    needs: str | None = None  # a field of the base's config that must be true
    save: dict = field(default_factory=dict)  # for save_pretrained

    def write(self, model_folder, folder, seed=0):
        config = self.config(model_config(model_folder)["vocab_size"]) if callable(self.config) else self.config
        config = {"r": 8, "lora_alpha": 16, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"} | config
        with warnings.catch_warnings(action="ignore"):
            torch.manual_seed(seed)
            model = get_peft_model(self.base(model_folder, torch.float32, DEVICE), LoraConfig(**_copy(config)))
            perturb(model, seed)
            model.save_pretrained(folder, **self.save)
        if self.rewrite:
            (folder / CLEAN).mkdir()
            for name in (WEIGHTS, "adapter_config.json"):
                shutil.copy(folder / name, folder / CLEAN)
            self.rewrite(folder)
        return folder

    def oracle(self, model_folder, folder, dtype=torch.float32, device="cpu"):
        with warnings.catch_warnings(action="ignore"):
            base = self.base(model_folder, dtype, device)
            return PeftModel.from_pretrained(base, folder / CLEAN if self.rewrite else folder).eval()

    def vocab_size(self, model_folder):
        return model_config(model_folder)["vocab_size"] + self.added

    def prompt(self, model_folder, length=24, seed=0):
        size = self.vocab_size(model_folder)
        ids = random.Random(seed).choices(range(20, size), k=length)
        special = [*INVOCATION, *TRAINED, size - 1, size - 2, *INVOCATION]
        start = (length - len(special)) // 2
        assert start >= 1, "the prompt is too short"
        ids[start : start + len(special)] = special
        return ids

    def adapter_start(self, ids):
        """Only for a prompt from `prompt`, which always invokes aLoRA."""
        if callable(self.config) or "alora_invocation_tokens" not in self.config:
            return 0
        return max(n for n in range(len(ids)) if ids[n : n + len(INVOCATION)] == INVOCATION)

    def base(self, model_folder, dtype, device):
        model = deepcopy(_load(model_folder, dtype, device))
        if self.added:
            model.resize_token_embeddings(self.vocab_size(model_folder), mean_resizing=False)
        if self.fused:
            for layer in model.model.layers:
                _fuse(layer.self_attn, "qkv_proj", ["q_proj", "k_proj", "v_proj"])
                _fuse(layer.mlp, "gate_up_proj", ["gate_proj", "up_proj"])
        return model


@lru_cache(maxsize=2)
def _load(model_folder, dtype, device):
    loader = generating_class(AutoConfig.from_pretrained(model_folder))
    return loader.from_pretrained(model_folder, dtype=dtype, device_map=device)


def _copy(config):
    return json.loads(json.dumps(config))  # PEFT edits the lists that it is given


class _Columns(torch.nn.Module):
    """Stands where a split projection stood, and takes its columns of the fused one, as Phi-3 does."""

    def __init__(self, find_fused, start, width):
        super().__init__()
        self.find_fused, self.start, self.width = find_fused, start, width

    def forward(self, x):
        return self.find_fused()(x).narrow(-1, self.start, self.width)


def _fuse(parent, fused_name, names):
    parts = [getattr(parent, name) for name in names]
    fused = torch.nn.Linear(parts[0].in_features, sum(p.out_features for p in parts), parts[0].bias is not None, "meta")
    for name, _ in list(fused.named_parameters()):
        setattr(fused, name, torch.nn.Parameter(torch.cat([getattr(part, name) for part in parts])))
    setattr(parent, fused_name, fused)
    start = 0
    for name, part in zip(names, parts, strict=True):
        setattr(parent, name, _Columns(lambda: getattr(parent, fused_name), start, part.out_features))
        start += part.out_features


def edit_tensors(folder, edit):
    """`edit` maps the dict of tensors to the one to save."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    save_file({key: tensor.contiguous() for key, tensor in edit(tensors).items()}, folder / WEIGHTS)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def misscaled(folder, copy, factor=1.1):
    """A copy of an adapter with every scale multiplied, which a parity test must tell from the original."""
    copy.mkdir()
    for path in folder.glob("adapter_model.*"):
        (copy / path.name).symlink_to(path)
    shutil.copy(folder / "adapter_config.json", copy)
    config = json.loads((folder / "adapter_config.json").read_text())
    pattern = {key: alpha * factor for key, alpha in config["alpha_pattern"].items()}
    edit_config(copy, lora_alpha=config["lora_alpha"] * factor, alpha_pattern=pattern)
    return copy


def _stored_as(dtype):
    def rewrite(folder):
        for place in (folder, folder / CLEAN):
            edit_tensors(place, lambda tensors: {key: tensor.to(dtype) for key, tensor in tensors.items()})

    return rewrite


def _as_a_trainer_leaves_it(folder):
    def rename(key):
        key = key.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn.").replace(".weight", ".default.weight")
        return "_orig_mod." + key.replace(".mlp.", "._fsdp_wrapped_module.mlp.")

    edit_tensors(folder, lambda tensors: {rename(key): tensor for key, tensor in tensors.items()})
    for name in ("optimizer.pt", "training_args.bin", "adapter_model.bin"):
        torch.save({"step": 10}, folder / name)


FUSED = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
KINDS = {
    "plain": Kind(),
    "rank_1": Kind({"r": 1, "lora_alpha": 1}),
    "rank_7": Kind({"r": 7, "lora_alpha": 3.5}),
    "rank_33": Kind({"r": 33, "lora_alpha": 40}),
    "rank_200": Kind({"r": 200, "lora_alpha": 100}),
    "only_k": Kind({"target_modules": ["k_proj"]}),
    "one_layer": Kind({"layers_to_transform": [1], "target_modules": ["v_proj", "up_proj"]}),
    "rslora": Kind({"r": 16, "lora_alpha": 6, "use_rslora": True}),
    "patterns": Kind(
        {
            "use_rslora": True,
            "lora_alpha": 4,
            # In sorted order, which is how PEFT before 0.22 saves them whatever order it trained with.
            "rank_pattern": {"(q|o)_proj": 3, "^model.layers.0.mlp.up_proj": 20, r"layers\.1\..*_proj": 12, "proj": 5},
            "alpha_pattern": {"(k|v)_proj": 9, "0.mlp.down_proj": 0, "_proj": 50, "k_proj": 1},
        }
    ),
    "parameters": Kind(
        {"target_modules": ["q_proj"], "target_parameters": ["v_proj.weight"], "alpha_pattern": {"v_proj.weight": 5}}
    ),
    "dora": Kind({"use_dora": True}),
    "dora_some": Kind({"use_dora": True, "use_rslora": True, "lora_alpha": 4, "target_modules": ["k_proj", "up_proj"]}),
    "dora_ends": Kind({"use_dora": True, "target_modules": [*ENDS, "q_proj"]}),
    "lora_bias": Kind({"lora_bias": True, "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "lm_head"]}),
    "biases_all": Kind({"bias": "all", "target_modules": ["v_proj"]}, needs="attention_bias"),
    "biases_dora": Kind({"bias": "lora_only", "use_dora": True}, needs="attention_bias"),
    "biases_both": Kind({"bias": "lora_only", "lora_bias": True}, needs="attention_bias"),
    "embedding": Kind({"target_modules": ["embed_tokens"]}),
    "head": Kind({"target_modules": ["lm_head"]}),
    "ends_tied": Kind({"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
    "saved_norms": Kind({"target_modules": ["v_proj"], "modules_to_save": NORMS}),
    "saved_embedding": Kind({"modules_to_save": ["embed_tokens"]}),
    "saved_head": Kind({"modules_to_save": ["lm_head"]}),
    "saved_tied": Kind({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": Kind({"trainable_token_indices": TRAINED}),
    "tokens_each_end": Kind({"trainable_token_indices": {"embed_tokens": TRAINED, "lm_head": [200, 7]}}),
    "tokens_head": Kind({"trainable_token_indices": {"lm_head": TRAINED}}),
    "tokens_head_lora": Kind({"trainable_token_indices": TRAINED, "target_modules": ["lm_head", "q_proj"]}),
    "added_untrained": Kind(added=3),
    "added_saved": Kind({"modules_to_save": ENDS}, added=5),
    "added_saved_head": Kind({"modules_to_save": ["lm_head"]}, added=5),
    "added_lora": Kind({"target_modules": [*ENDS, "q_proj"]}, added=3),
    "added_dora": Kind({"target_modules": ENDS, "use_dora": True}, added=3),
    "added_tokens": Kind(lambda vocab: {"trainable_token_indices": [vocab + 2, 9, vocab + 1]}, added=3),
    "added_tokens_only": Kind(
        lambda vocab: {"trainable_token_indices": {end: [vocab + 1, vocab] for end in ENDS}},
        added=2,
        save={"save_embedding_layers": False},
    ),
    "padding_cut": Kind(added=-4),
    "alora": Kind({"alora_invocation_tokens": INVOCATION, "target_modules": [*PROJECTIONS, "lm_head"]}),
    "fused": Kind({"target_modules": FUSED, "alpha_pattern": {"qkv_proj": 24}}, fused=True),
    "fused_dora": Kind({"target_modules": FUSED, "use_dora": True}, fused=True),
    "bfloat16": Kind(rewrite=_stored_as(torch.bfloat16)),
    "float16": Kind({"use_dora": True}, rewrite=_stored_as(torch.float16)),
    "pickle": Kind(save={"safe_serialization": False}),
    "trainer_folder": Kind(rewrite=_as_a_trainer_leaves_it),
}


def kinds_for(model_folder):
    """The kinds that PEFT can train on this base."""
    config = model_config(model_folder)
    return {name: kind for name, kind in KINDS.items() if not kind.needs or config.get(kind.needs)}
