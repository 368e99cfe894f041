"""The tokenizer of an adapter that brings text files. What is a tenant's program in them runs in a sandbox."""

from collections.abc import Callable
from typing import TypeVar

from loramux.app.tokenizer.encoding import Encoding, TextOrPair, TokenizerSettings
from loramux.app.tokenizer.generation_config import read_generation_config
from loramux.app.tokenizer.image_processor import read_image_scaling
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer
from loramux.app.tokenizer.own_tokenizer import OwnTokenizer
from loramux.app.tokenizer.sandbox import Sandbox
from loramux.app.tokenizer.sentence_model import read_sentence_model
from loramux.app.tokenizer.templates import Job, read_templates, render_confined
from loramux.lora.peft.files import GENERATION

T = TypeVar("T")


class AdapterTokenizer(ModelTokenizer):
    """What the adapter's files leave out is the base's. With `own`, its `backend` only names and decodes tokens."""

    def __init__(
        self,
        base: ModelTokenizer,
        files: dict[str, bytes],
        has_template: bool,
        own: OwnTokenizer | None,
        settings: TokenizerSettings,
        sandbox: Sandbox,
    ) -> None:
        """With `has_template`, the adapter was saved with the base's template. Raises ValueError."""
        self._base, self._own, self._sandbox, self.settings = base, own, sandbox, settings
        self.has_own_tokenizer = own is not None
        self.backend, self.added_tokens = (
            (own.vocabulary, own.added_tokens) if own else (base.backend, base.added_tokens)
        )
        self.model_vocab_size, self.model_hidden_size = base.model_vocab_size, base.model_hidden_size
        self.model_eos = base.model_eos
        self.chat_template = read_templates(files, base.saved_template)
        if self.chat_template is None:
            self.chat_template = base.saved_template if has_template else base.chat_template
        self._confines_template = self.chat_template not in (base.chat_template, base.saved_template)
        self.defaults = read_generation_config(files[GENERATION]) if GENERATION in files else base.defaults
        self.sentence_model = read_sentence_model(files, base.model_hidden_size) or base.sentence_model
        self.image_scaling = read_image_scaling(files, base.folder)
        self._start_caches()

    async def run(self, function: Callable[[], T], renders: bool = False) -> T:
        confined = self._own or (renders and self._confines_template)
        return await (self._sandbox.run(function) if confined else super().run(function))

    async def tokenizer_file(self) -> str:
        return await (super().tokenizer_file() if self._own else self._base.tokenizer_file())

    def _for_grammars(self) -> bytes:
        assert self._own
        return self._own.for_grammars(self._sandbox)

    def tokenize(self, text: TextOrPair, special_tokens: bool = True, details: bool = False) -> Encoding:
        if self._own:
            return self._own.tokenize(self._sandbox, text, special_tokens, details)
        return super().tokenize(text, special_tokens, details)

    def _render(self, job: Job) -> str:
        return render_confined(job, self._sandbox) if self._confines_template else super()._render(job)
