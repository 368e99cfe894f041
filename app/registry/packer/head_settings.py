"""What an adapter's folder says of its head: the kind, the labels, the activation and the pad token.

PEFT saves only the head's weights. The rest comes from a config.json, a tokenizer or a CrossEncoder's files beside
them, and what those leave out is as transformers would load it.
"""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from loramux.app.common.files import read_file
from loramux.app.common.heads import Activation, Head, default_labels
from loramux.app.registry.packer.text_changes import TextChanges
from loramux.base_model.config import ModelConfig
from loramux.lora.adapter import AdapterRejected, quote
from loramux.lora.peft.config import AdapterConfig
from loramux.lora.peft.files import CONFIG, MODEL_CONFIG
from loramux.lora.peft.heads import SAVE_THE_HEAD
from loramux.lora.peft.saved import SavedAdapter

Kind = Literal["sequence", "token"]
TASKS: dict[str, Kind] = {"SEQ_CLS": "sequence", "TOKEN_CLS": "token"}
CLASSES: dict[str, Kind] = {"ForSequenceClassification": "sequence", "ForTokenClassification": "token"}
BY_PROBLEM: dict[str | None, Activation] = {"regression": "none", "multi_label_classification": "sigmoid"}
Label = Annotated[str, Meta(max_length=200)]
NO_PAD = (
    "The folder does not say which token was the pad token, so a text is scored at its very last token. If training "
    "padded with the EOS, a text that ends in one was scored before it. Then save the tokenizer into the folder."
)


class HeadSettings(NamedTuple):
    head: Head | None = None
    files: tuple[str, ...] = ()  # that it was read from, and that the store must keep
    warnings: tuple[str, ...] = ()


class _PadToken(Struct):
    pad_token_id: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None


class _ClassifierConfig(_PadToken):
    """The fields of a classifier's config.json that are used."""

    text_config: _PadToken | None = None
    id2label: dict[int, Label] | None = None
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None

    @property
    def pad(self) -> int | None:
        return (self.text_config or self).pad_token_id


def read_head_settings(folder: Path, saved: SavedAdapter, text: TextChanges, base: ModelConfig) -> HeadSettings:
    """Raises AdapterRejected if the folder lacks a head that it was trained with, or does not say what its head is."""
    head, encoder = saved.head, text.cross_encoder
    if encoder and encoder.token_ids:
        return _yes_no(saved, encoder.head(), base)
    kind = "sequence" if encoder else _declared_kind(saved.config)
    if kind and (head is None or head.file):
        raise AdapterRejected(
            f"The adapter was trained for {kind} classification, but its head, `score`, was never saved, so each "
            f"load would draw a new one at random. {SAVE_THE_HEAD}"
        )
    if head is None:
        return HeadSettings()
    if head.file:
        return HeadSettings(Head(kind="value", labels=("value",), activation="none"), (head.file,))
    if kind is None:
        raise AdapterRejected(
            f"The adapter holds a classifier's head, {quote(head.module.path)}, and nothing says whether it scores a "
            f"text or each token. Set task_type in {CONFIG} to SEQ_CLS or TOKEN_CLS. Remove the head if it is unused."
        )

    files = (MODEL_CONFIG,) if (folder / MODEL_CONFIG).is_file() else ()
    config, count = _read_config(folder) if files else _ClassifierConfig(), len(head.weight)
    labels = _labels(config, count)
    activation = BY_PROBLEM.get(config.problem_type, "softmax" if count > 1 else "sigmoid")
    if encoder:
        activation = encoder.activation or ("none" if count > 1 else "sigmoid")
    if kind == "token":
        return HeadSettings(Head(kind=kind, labels=labels, activation=activation), files)
    # transformers' Trainer and TRL's give the model the tokenizer's pad token, and then save only the tokenizer.
    pads = config.pad, text.pad_id, base.stated.pad_token_id
    pad = next((id for id in pads if id is not None), None)
    return HeadSettings(
        Head(kind=kind, labels=labels, activation=activation, pad_token_id=pad),
        (*files, *(text.tokenizer_files if config.pad is None else ())),
        (NO_PAD,) if pad is None and not text.tokenizer_files else (),
    )


def _declared_kind(config: AdapterConfig) -> Kind | None:
    """Without a task_type, PEFT notes the class of the model that it wrapped."""
    model = str(config.auto_mapping.get("base_model_class")) if isinstance(config.auto_mapping, dict) else ""
    if config.task:
        return TASKS.get(config.task)
    return next((kind for end, kind in CLASSES.items() if model.endswith(end)), None)


def _yes_no(saved: SavedAdapter, head: Head, base: ModelConfig) -> HeadSettings:
    if base.headless or not saved.has_lm_head:
        raise AdapterRejected(
            "The CrossEncoder's LogitScore reads the LM head, which this model lacks. "
            "Serve it on the base that it was trained on, with the files of one save_pretrained call."
        )
    if max(head.token_ids) >= saved.vocab_size:
        raise AdapterRejected(
            f"The CrossEncoder's LogitScore reads token {max(head.token_ids)}, and the vocabulary has only "
            f"{saved.vocab_size} tokens. Serve it on the base that it was trained on."
        )
    return HeadSettings(head, (saved.head.file,) if saved.head and saved.head.file else ())


def _read_config(folder: Path) -> _ClassifierConfig:
    try:
        return read_file(folder / MODEL_CONFIG, _ClassifierConfig)
    except ValueError as error:
        raise AdapterRejected(
            f"The classifier's {quote(str(error), 300)}. Correct it, or remove it to do without the labels' names."
        ) from error


def _labels(config: _ClassifierConfig, count: int) -> tuple[str, ...]:
    names = config.id2label
    if not names or names == dict(enumerate(default_labels(len(names)))):  # a copy of the base's has two of those
        return default_labels(count)
    if names.keys() != set(range(count)):
        raise AdapterRejected(
            f"The head has {count} labels, but id2label in {MODEL_CONFIG} does not name exactly 0 to {count - 1}. "
            "Save the classifier's own with model.config.save_pretrained, or remove it."
        )
    return tuple(names[n] for n in range(count))
