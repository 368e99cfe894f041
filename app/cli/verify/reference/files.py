"""The user's base and adapter, before any weights are loaded: their configs, their tokenizer and their template."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import AutoConfig, AutoTokenizer

from loramux.app.cli.verify.examples import Example
from loramux.app.cli.verify.trials import Quantize
from loramux.app.common.errors import Problem, invalid

VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json"
HEADS = {"SEQ_CLS": "sequence", "SequenceClassification": "sequence"}
HEADS |= {"TOKEN_CLS": "token", "TokenClassification": "token"}


class EvaluatedFiles:
    """A base and an adapter's folder. No code in either is run."""

    def __init__(
        self, adapter: Path, base: str | None, revision: str | None, quantize: Quantize | None, template: str | None
    ) -> None:
        """Without a `base`, it is the one that the adapter's config names."""
        if not (adapter / "adapter_config.json").is_file():
            raise invalid(f"{adapter} has no adapter_config.json. Give --adapter the folder that PEFT saved.")
        self.adapter, self.quantize, self._template = adapter, quantize, template
        self.peft_config: Any = PeftConfig.from_pretrained(str(adapter))
        self.base: str = base or self.peft_config.base_model_name_or_path or ""
        self.revision: str | None = revision or (None if base else self.peft_config.revision)
        try:
            self.config: Any = AutoConfig.from_pretrained(self.base, revision=self.revision, trust_remote_code=False)
        except (OSError, ValueError) as error:
            whose = "" if base else ", which the adapter's config names"
            raise invalid(f"Cannot open the base {self.base!r}{whose}: {error} Name it with --base.") from error
        self.stored_quantization: dict[str, Any] = getattr(self.config, "quantization_config", None) or {}
        if quantize and self.stored_quantization:
            raise invalid(f"{self.base} is quantized already. Leave --quantize out.")
        wrapped = (self.peft_config.auto_mapping or {}).get("base_model_class", "")
        task = self.peft_config.task_type or wrapped.rpartition("For")[2]
        if task == "FEATURE_EXTRACTION" or (not self.peft_config.task_type and wrapped.endswith("Model")):
            raise Problem("not_supported", "This adapter was trained for embeddings, which are not compared.")
        self.head = HEADS.get(task)  # None for a model that generates

    @property
    def method(self) -> str | None:
        """By which its checkpoint is quantized."""
        stored = self.stored_quantization
        method: str | None = stored.get("quant_method") or stored.get("producer", {}).get("name")
        return method

    @property
    def quantization(self) -> str | None:
        return f"--quantize {self.quantize}" if self.quantize else self.method

    @cached_property
    def tokenizer(self) -> Any:
        """The adapter's if it was saved with one, and otherwise the base's."""
        if any((self.adapter / name).exists() for name in VOCABULARIES):
            tokenizer: Any = AutoTokenizer.from_pretrained(self.adapter, config=self.config, trust_remote_code=False)
            own = tokenizer.chat_template
            inherited = None if own or self._template else self._base_tokenizer().chat_template
        else:
            tokenizer, file = self._base_tokenizer(), self.adapter / "chat_template.jinja"
            own = file.read_text("utf-8") if file.exists() else self._saved("tokenizer_config.json", "chat_template")
            inherited = tokenizer.chat_template
        tokenizer.chat_template = own or self._template or inherited
        return tokenizer

    @cached_property
    def pad(self) -> int | None:
        """What a classifier skips. Trainers give the model their tokenizer's, and save only the tokenizer."""
        of_base = getattr(self.config.get_text_config(), "pad_token_id", None)
        given = self._saved("config.json", "pad_token_id"), self.tokenizer.pad_token_id, of_base
        return next((id for id in given if id is not None), None)

    def tokenize(self, example: Example, opens_reply: bool) -> list[int]:
        if not (chat := example.chat):
            return list(self.tokenizer(example.text)["input_ids"])
        options = {"tools": chat.get("tools"), "add_generation_prompt": opens_reply}
        options |= chat.get("chat_template_kwargs", {})
        return list(self.tokenizer.apply_chat_template(chat["messages"], **options)["input_ids"])

    def _base_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.base, revision=self.revision, trust_remote_code=False)

    def _saved(self, file: str, field: str) -> Any:
        path = self.adapter / file
        return json.loads(path.read_bytes()).get(field) if path.exists() else None
