"""adapter_config.json: the fields that change inference, and a refusal for each that cannot be served."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from loramux.lora.adapter import AdapterRejected, quote
from loramux.lora.peft.files import CONFIG, MLX, refuse_lfs_pointer

MAX_CONFIG_BYTES = 4 << 20
MAX_SCALE = 1e9

Alpha = Annotated[float, msgspec.Meta(ge=-MAX_SCALE, le=MAX_SCALE)]
Rank = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]
Tokens = list[Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]]


class AdapterConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of PEFT's `LoraConfig` that change what an adapter computes."""

    r: Rank
    lora_alpha: Alpha
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    modules_to_save: list[str] = []
    trainable_token_indices: Tokens | dict[str, Tokens] = []
    alora_invocation_tokens: Tokens = []
    target_parameters: list[str] = []
    ensure_weight_tying: bool = False
    base_model_name_or_path: str = ""
    peft_version: str = ""
    task_type: Any = ""
    auto_mapping: Any = None  # without a task_type, it names the class of the model that was trained

    @property
    def task(self) -> str:
        return str(self.task_type).strip().upper()

    def scale(self, alpha: float, rank: int) -> float:
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


# These steer training, or say what the tensors' names and shapes say too.
HARMLESS = frozenset(
    {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "bias"}
    | {"lora_dropout", "inference_mode", "revision", "runtime_config"}
    | {"megatron_core", "qalora_group_size", "merge_weights", "velora_config", "monteclora_config"}
    | {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"}
    | {"peft_type", "init_lora_weights"}  # checked by themselves
)
# What trainers and their users add: how the run went, and who made it.
NOTE = re.compile(
    r"(?:.*_)?(?:training_(?:method|args|config|data|steps)|load_in_[48]bit|gradient_(?:checkpointing|accumulation_steps)"
    r"|lr(?:_ratio|_embedding|_scheduler_type)?|learning_rate|weight_decay|warmup_(?:steps|ratio)|optimizer|epochs?"
    r"|batch_size|max_steps|global_step|max_seq_length|loss|datasets?|dtype"
    r"|(?:transformers|torch|trl|unsloth|axolotl|swift)_version|notes?|comments?|description|author|license|created_at)"
)
# A true encoder's tensors fit no base that we serve.
TASKS = ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS", "TOKEN_CLS", "SEQ_2_SEQ_LM", "")
MERGE = "Merge it into its base with merge_and_unload() and serve the result as a base model, or train it as LoRA."
VARIANTS = {
    "use_qalora": f"QA-LoRA pools the inputs of each update. {MERGE}",
    "layer_replication": "It adds layers to the base. Save the enlarged model, merged, and serve it as a base model.",
    "use_bdlora": f"BD-LoRA stores block-diagonal factors. {MERGE}",
    "arrow_config": "Arrow routes each token among several adapters. Register those adapters one by one.",
    "kasa_config": f"KaSA rewrites the base's weights. {MERGE}",
    "megatron_config": "Its tensors are Megatron's shards. Export the adapter for the transformers model.",
    "enable_lora": "That is the MergedLinear layout of PEFT 0.2 and older. Train the adapter with a current PEFT.",
}
PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
CONVERTIBLE_INITS = {"pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA", "astra": "Astra", "lora_ga": "LoRA-GA"}


def read_adapter_config(folder: Path) -> AdapterConfig:
    stored = {key: value for key, value in _read_json(folder / CONFIG).items() if value is not None}
    _refuse_other_methods(stored)
    _refuse_changed_base(stored.get("init_lora_weights"))
    known = HARMLESS.union(AdapterConfig.__struct_fields__)
    if unknown := sorted(key for key in stored.keys() - known if stored[key] and not NOTE.fullmatch(key)):
        raise AdapterRejected(
            f"{CONFIG} sets {quote(unknown)}, which this server does not know, and which may change what the adapter "
            "computes. Upgrade loramux, or remove the setting if it only concerns training."
        )
    try:
        return msgspec.convert({key: stored[key] for key in stored.keys() & known}, AdapterConfig)
    except (ValueError, OverflowError) as error:
        raise AdapterRejected(
            f"{CONFIG} is not a LoRA config: {quote(str(error))}. Correct it, or restore the file that PEFT saved."
        ) from error


def wrong_base(config: AdapterConfig, evidence: str) -> AdapterRejected:
    base = quote(config.base_model_name_or_path) if config.base_model_name_or_path else "the one that it was trained on"
    return AdapterRejected(f"The adapter was trained on another base model: {evidence}. Serve it on {base}.")


def _read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    refuse_lfs_pointer(CONFIG, data)
    cure = "Correct it, or restore the file that PEFT saved."
    if len(data) > MAX_CONFIG_BYTES:
        raise AdapterRejected(f"{CONFIG} is larger than the limit of {MAX_CONFIG_BYTES >> 20} MiB. {cure}")
    try:
        stored = json.loads(data, parse_float=_number)  # given bytes, it takes UTF-8, -16 and a byte-order mark
    except (ValueError, RecursionError) as error:
        raise AdapterRejected(f"{CONFIG} is not valid JSON: {error}. {cure}") from error
    if not isinstance(stored, dict):
        raise AdapterRejected(f"{CONFIG} does not hold a JSON object. {cure}")
    return stored


def _number(text: str) -> float:
    """Some JSON writers turn 8 into 8.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _refuse_other_methods(stored: dict[str, Any]) -> None:
    if "lora_parameters" in stored:
        raise AdapterRejected(MLX)
    if str(method := stored.get("peft_type", "")).strip().upper() not in ("LORA", ""):
        raise AdapterRejected(
            f"The adapter's peft_type is {quote(method)}, and only LORA is served. Train it as LoRA or, if the method "
            "allows, convert it with peft.save_as_lora() or merge it into its base with merge_and_unload()."
        )
    if str(task := stored.get("task_type", "")).strip().upper() not in TASKS:
        raise AdapterRejected(
            f"The adapter's task_type is {quote(task)}, and this server gives text, embeddings and scores. "
            "Use an adapter trained with task_type CAUSAL_LM, FEATURE_EXTRACTION, SEQ_CLS or TOKEN_CLS."
        )
    for key, reason in VARIANTS.items():
        if stored.get(key):
            raise AdapterRejected(f"The adapter sets {key}, which cannot be served. {reason}")


def _refuse_changed_base(init: object) -> None:
    if init is None or isinstance(init, bool) or (name := str(init).lower()) in PLAIN_INITS:
        return
    if method := CONVERTIBLE_INITS.get(name.partition("_niter_")[0]):
        raise AdapterRejected(
            f"The adapter was initialized with {method} (init_lora_weights is {quote(init)}), which changes the base's "
            "weights, so it is wrong on the original base. Save it with save_pretrained(..., "
            "path_initial_model_for_weight_conversion=...), which gives plain LoRA of twice the rank."
        )
    if name == "loftq":
        raise AdapterRejected(
            "The adapter was initialized with LoftQ, so it is right only on the requantized base that LoftQ made. "
            "Save that base in 16 bits, serve it, and set init_lora_weights to true."
        )
    raise AdapterRejected(
        f"init_lora_weights is {quote(init)}, which this server does not know, and which may have changed the base's "
        "weights. If it left them alone, set it to true."
    )
