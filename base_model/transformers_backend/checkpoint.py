"""The checkpoint of a model that transformers runs. Its weights are read as any other's, by our names."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from loramux.base_model.config import ModelRejected, MoEConfig
from loramux.base_model.loader.checkpoint import Checkpoint, Source
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.loader.names import stored_names
from loramux.base_model.loader.tensor_files import TensorFiles
from loramux.base_model.loader.transformers_config import refusal
from loramux.base_model.quantization.config import NF4_FORMS
from loramux.base_model.quantization.reader import FLOATS
from loramux.base_model.quantization.stored import StoredModule
from loramux.base_model.specs.linear import HEAD
from loramux.base_model.transformers_backend.refusals import refusing
from loramux.base_model.transformers_backend.skeleton import build_skeleton, describe_model, parts
from loramux.base_model.transformers_backend.spec import ModuleNames, TransformersSpec

PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # of experts, as Mixtral named them
NUMBERED_PROJECTION = re.compile(r"(\.experts\.\d+\.)(w[123])\b")
OLD_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".causal_mask", ".position_ids")  # now derived


class _RenamedFiles(TensorFiles):
    """Renames tensors as `from_pretrained` would, and then to our names."""

    def __init__(self, folder: Path, model: Any, names: ModuleNames) -> None:
        super().__init__(folder)
        self._model, self._names = model, names

    def our_names(self, stored: list[str]) -> list[str]:
        model, state = self._model, self._model.state_dict()
        conversions = get_model_conversion_mapping(model)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter) and not _stacks_experts(each)]
        ours = {}
        for key in sorted(stored, key=dot_natural_key):  # some renamings depend on those before
            path, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if path not in state and key in state:
                path = key
            elif converted and path in state:
                raise refusal(model.config.model_type, f"transformers rearranges the values of {key} as it loads them")
            ours[key] = NUMBERED_PROJECTION.sub(lambda found: found[1] + PROJECTIONS[found[2]], self._names.of(path))
        return [ours[key] for key in stored]


def _stacks_experts(converter: WeightConverter) -> bool:
    """Whether it only does what our loader does with experts that are stored one by one."""
    projections = [re.search(r"experts\W+(\w+)\W+weight\W*$", source) for source in converter.source_patterns]
    order = [found and PROJECTIONS.get(found[1], found[1]) for found in projections]
    plain = all(type(each) in (MergeModulelist, Concatenate) for each in converter.operations)
    return plain and order in (["gate_proj", "up_proj"], ["down_proj"])


class TransformersCheckpoint(Checkpoint):
    """Its linear specs come from transformers' model, which is built with no weights."""

    def __init__(self, folder: Path, quantize: str | None = None) -> None:
        outline = read_config(folder, "transformers")
        with refusing(outline.model_type, "building it from its config"):
            model = build_skeleton(outline.stated, torch.float32)
            self._spec = spec = describe_model(model)
        if not (outline.layers and outline.max_positions > 0):
            missing = "max_position_embeddings" if outline.layers else "num_hidden_layers"
            raise refusal(outline.model_type, f"its config states no {missing}")
        if quantize in NF4_FORMS and spec.transposed:
            raise ModelRejected(
                f"--quantize {quantize} does not round the Conv1D layers of a {outline.model_type} model. "
                "Serve it without the flag, or with fp8 or int8."
            )
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
        tied, names = head.weight is table, stored_names(folder)
        whole = any(spec.names.of(name).startswith(HEAD) or name.startswith(f"{spec.names.prefix}.") for name in names)
        headless = bool(names) and not (tied or whole)  # as `AutoModel` saves a decoder
        config = replace(
            outline,
            vocab_size=len(table),
            hidden=table.shape[1],
            tied=tied or headless,
            headless=headless,
            head_bias=head.bias is not None and not headless,
            experts=_experts(spec, outline.stated),
            describe_layer=lambda _, layer: () if layer else (spec,),
        )
        super().__init__(folder, quantize, config, _RenamedFiles(folder, model, spec.names))
        self._ignored = model._keys_to_ignore_on_load_unexpected or ()
        spared = model._keep_in_fp32_modules or ()  # bitsandbytes leaves these alone, and all that is no `nn.Linear`
        self._in_nf4 -= {
            spec.names.of(path) for path, _, part in parts(model) if part != "linear" or any(x in path for x in spared)
        }

    def _stored(self, module: str, source: Source, device: torch.device) -> StoredModule:
        stored = super()._stored(module, source, device)
        weight = stored.peek("weight") if module in self._spec.transposed and stored.has("weight") else None
        plain = weight is not None and weight.dtype in FLOATS and weight.shape == (stored.inputs, stored.outputs)
        return replace(stored, transposed=plain)

    def unread(self) -> list[str]:
        def ignored(stored: str) -> bool:
            return stored.endswith(OLD_BUFFERS) or any(re.search(pattern, stored) for pattern in self._ignored)

        return [name for name in super().unread() if not ignored(self._files.stored_name(name))]


def _experts(spec: TransformersSpec, stated: Any) -> MoEConfig | None:
    """Only the sizes, by which memory is planned. The routing is the model's own."""
    downs = [each for each in spec.linears if each.experts and each.kind == "down"]
    if not downs:
        return None
    number, top = max(each.experts for each in downs), getattr(stated, "num_experts_per_tok", None)
    return MoEConfig(number, top if isinstance(top, int) else number, max(each.inputs for each in downs), ())
