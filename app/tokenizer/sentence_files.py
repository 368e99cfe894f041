"""The files that sentence-transformers saves for any kind of model: its modules, and how texts become its input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from loramux.app.common.files import decode_file

MODULES, MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
OUTPUTS = {  # by the Transformer's task: what it takes from the model, and what it calls that
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}

Positive = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True)
class InputFormat:
    """What is done to texts before they are tokenized, and to how many tokens they are cut."""

    prompts: dict[str, str]
    default_prompt: str
    message_format: Literal["flat", "structured"] | None  # if texts go through the chat template
    add_generation_prompt: bool
    max_length: int | None  # None leaves it to the tokenizer's settings


class SentenceModule(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """A class of the library, in whichever of its packages. Any other is custom code, and keeps its whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class SentenceConfig(Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Positive | None = None
    activation_fn: str | None = None  # a CrossEncoder's


class SentenceFiles(NamedTuple):
    modules: list[SentenceModule]
    task: str  # the Transformer's
    input: InputFormat


class _Output(Struct):
    method: Literal["forward"]
    method_output_name: str


class _Messages(_Output):
    format: Literal["flat", "structured"]


class _Modalities(Struct):
    text: _Output | None = None
    message: _Messages | None = None


class _TemplateOptions(Struct, forbid_unknown_fields=True):
    add_generation_prompt: bool = False


class _Processing(Struct, forbid_unknown_fields=True):
    chat_template: _TemplateOptions | None = None


class _TransformerConfig(Struct, forbid_unknown_fields=True):
    """A setting that is not here may change the result."""

    transformer_task: str = "feature-extraction"
    modality_config: _Modalities | None = None
    module_output_name: str | None = None
    processing_kwargs: _Processing | None = None
    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    unpad_inputs: Any = None  # it changes only the speed
    query_length: Any = None  # this and the next are for `encode_query` and `encode_document`
    document_length: Any = None


def read_sentence_config(files: Mapping[str, bytes]) -> SentenceConfig:
    return decode_file(MODEL_CONFIG, files.get(MODEL_CONFIG, b"{}"), SentenceConfig)


def read_sentence_files(files: Mapping[str, bytes], config: SentenceConfig) -> SentenceFiles:
    """Raises ValueError, which names what is not run."""
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in config.prompts.items()}
    if config.default_prompt_name is not None and config.default_prompt_name not in prompts:
        raise ValueError(f"{MODEL_CONFIG} lacks its default prompt, {config.default_prompt_name!r:.60}")
    modules = decode_file(MODULES, files[MODULES], list[SentenceModule])
    if not modules or modules[0].path or len({module.path for module in modules}) < len(modules):
        raise ValueError(f"{MODULES} must give the Transformer the path '', and each other module a folder of its own")
    transformer = _read_transformer(files)
    messages = transformer.modality_config and transformer.modality_config.message
    template = transformer.processing_kwargs and transformer.processing_kwargs.chat_template
    input = InputFormat(
        prompts=prompts,
        default_prompt="" if config.default_prompt_name is None else prompts[config.default_prompt_name],
        message_format=messages.format if messages else None,
        add_generation_prompt=bool(template and template.add_generation_prompt),
        max_length=transformer.max_seq_length,
    )
    return SentenceFiles(modules, transformer.transformer_task, input)


def _read_transformer(files: Mapping[str, bytes]) -> _TransformerConfig:
    config = decode_file(TRANSFORMER_CONFIG, files.get(TRANSFORMER_CONFIG, b"{}"), _TransformerConfig)
    if config.do_lower_case:
        raise ValueError(f"{TRANSFORMER_CONFIG} sets do_lower_case, which is not run")
    if config.transformer_task not in OUTPUTS:
        raise ValueError(f"{TRANSFORMER_CONFIG} has the task {config.transformer_task!r:.60}, which is not run")
    (taken, given), modalities = OUTPUTS[config.transformer_task], config.modality_config or _Modalities()
    named = [(each.method_output_name, taken) for each in (modalities.text, modalities.message) if each]
    for found, usual in (*named, (config.module_output_name or given, given)):
        if found != usual:
            raise ValueError(f"{TRANSFORMER_CONFIG} names the output {found!r:.60}, and only {usual} is run")
    return config


def module_file(files: Mapping[str, bytes], name: str) -> bytes:
    if name not in files:
        raise ValueError(f"{MODULES} needs {name!r:.100}, which is missing")
    return files[name]
