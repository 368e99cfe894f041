"""An adapter's own head, as it is saved: a classifier's among its weights, or a value head in a file beside them."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from loramux.base_model.config import ModelConfig
from loramux.lora.adapter import AdapterRejected, quote
from loramux.lora.peft.config import AdapterConfig
from loramux.lora.peft.files import TRL_VALUE_HEAD, VALUE_HEADS, is_whole_model
from loramux.lora.peft.keys import Role, SavedModule
from loramux.lora.peft.shapes import check_fit
from loramux.lora.peft.tensors import read_tensors
from loramux.lora.score_head import MAX_LABELS, SCORE

CLASSIFIER = f"model.{SCORE}"  # as `group_by_module` names it
VALUE = "v_head.summary"
SAVE_THE_HEAD = 'Train it with modules_to_save=["score"], which get_peft_model adds for the task_type SEQ_CLS.'


class SavedHead(NamedTuple):
    """A linear layer on the final norm's output."""

    module: SavedModule
    file: str | None = None  # a value head's, whose model keeps its LM head

    @property
    def weight(self) -> Tensor:
        """[labels, hidden]"""
        return self.module.tensors[Role.WEIGHT]

    @property
    def bias(self) -> Tensor | None:
        return self.module.tensors.get(Role.BIAS)


def take_head(
    modules: dict[str, SavedModule], folder: Path, config: AdapterConfig, base: ModelConfig
) -> SavedHead | None:
    """The checked head, if there is one. A classifier's is removed from `modules`."""
    head = _classifier(modules.pop(CLASSIFIER)) if CLASSIFIER in modules else _value_head(folder)
    if head is None:
        return None
    labels = 1 if head.file else "labels"
    shapes = {Role.WEIGHT: (labels, base.hidden), Role.BIAS: (labels,)}
    check_fit({SCORE: head.module}, {SCORE: shapes}, config, base)
    if len(head.weight) > MAX_LABELS:
        raise AdapterRejected(
            f"The head has {len(head.weight):,} labels, and the limit is {MAX_LABELS:,}. Remove it, register the "
            "rest as FEATURE_EXTRACTION, and apply the head to the adapter's embeddings."
        )
    if config.alora_invocation_tokens:
        raise AdapterRejected("PEFT runs aLoRA only for generation, and this adapter has a head. Train it as LoRA.")
    return head


def _classifier(module: SavedModule) -> SavedHead:
    if Role.WEIGHT not in module.tensors or Role.A in module.tensors:
        raise AdapterRejected(
            f"The adapter has a part of the head {quote(module.path)} or a low-rank update to it, but not its weight, "
            f"which was drawn at random and never saved. {SAVE_THE_HEAD} Leave it out of target_modules."
        )
    module.tensors.pop(Role.UNDERLYING, None)  # the random one that training started from
    return SavedHead(module)


def _value_head(folder: Path) -> SavedHead | None:
    for path in (folder / name for name in VALUE_HEADS):
        if not path.is_file() or is_whole_model(path.name, path.stat().st_size):
            continue
        if path.name == TRL_VALUE_HEAD and VALUE.encode() not in path.read_bytes():  # other tools use that name too
            continue
        tensors, keys = read_tensors(path), {role: f"{VALUE}.{role.value}" for role in (Role.WEIGHT, Role.BIAS)}
        if tensors.keys() != set(keys.values()):
            raise AdapterRejected(
                f"{path.name} holds {quote(sorted(tensors))}, and a value head is {' and '.join(keys.values())}. "
                "Save it again, or remove the file to serve the adapter without it."
            )
        return SavedHead(SavedModule(VALUE, {role: tensors[key] for role, key in keys.items()}, keys), path.name)
    return None
