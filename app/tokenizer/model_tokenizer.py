"""A tokenizer with its chat template, EOS ids and sampling defaults: the base model's, or an adapter's own."""

import asyncio
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from tokenizers import Tokenizer
from transformers import AutoConfig, PreTrainedTokenizerBase

from loramux.app.common.errors import Problem
from loramux.app.common.files import ModelTokens, read_file, read_side_files
from loramux.app.tokenizer import harmony
from loramux.app.tokenizer.encoding import Encoding, TokenizerSettings, tokenize
from loramux.app.tokenizer.generation_config import GenerationDefaults, read_generation_config
from loramux.app.tokenizer.image_processor import read_image_scaling
from loramux.app.tokenizer.own_tokenizer import OwnTokenizer
from loramux.app.tokenizer.sandbox import Sandbox
from loramux.app.tokenizer.saved import SavedTokenizer, save_tokenizer
from loramux.app.tokenizer.sentence_model import MODULES, SentenceModel, read_sentence_model
from loramux.app.tokenizer.templates import (
    Job,
    Templates,
    by_name,
    choose_template,
    read_templates,
    render,
    render_confined,
)
from loramux.app.tokenizer.tokenizer_files import laid_over, load_tokenizer
from loramux.lora.peft.files import GENERATION

T = TypeVar("T")

# transformers takes these as its own arguments, so they cannot be a template's variables.
RESERVED = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"documents"}
RESERVED |= {"messages", "conversations"}


class Chat(Struct):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = {}  # variables for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # leaves the last message open, so no generation prompt follows
    images: dict[str, str] = {}  # the URLs of the messages' images, in order, by their paths in the request
    may_call: bool = False  # the reply may hold calls, so the model must see tools that its template has no place for


def temporary_files_failed(error: OSError) -> Problem:
    detail = f"The server cannot use its temporary files: {error.strerror}. Retry later, or make room in its TMPDIR."
    return Problem("temporary_files_failed", detail)


class AdapterText(NamedTuple):
    """What an adapter brings to its tokenizer."""

    base: "ModelTokenizer"
    files: dict[str, bytes]
    tokenizer: OwnTokenizer | None  # None if it is the base's
    settings: TokenizerSettings
    sandbox: Sandbox


class ModelTokenizer:
    """Any thread may use it, but what encodes or renders can block, and so goes through `run`."""

    def __init__(
        self, folder: Path, chat_template: Templates | None = None, adapter: AdapterText | None = None
    ) -> None:
        """`chat_template` replaces the base's. Raises ValueError if the files cannot be used."""
        self._adapter = adapter
        self._own = adapter.tokenizer if adapter else None
        self.backend: Tokenizer  # names tokens and decodes them. An adapter's own encodes only through `tokenize`
        self.saved_template: Templates | None  # the one in the base's files
        self.sentence_model: SentenceModel | ValueError | None  # an error if the base's has a part that is not run
        self._model: ModelTokens
        if adapter:
            files, base = adapter.files, adapter.base
            self._model, self.saved_template, self.settings = base._model, base.saved_template, adapter.settings
            self.backend = self._own.vocabulary if self._own else base.backend
        else:
            files, self._model = read_side_files(folder), _read_model(folder)
            self.saved_template = read_templates(files)
            with laid_over(folder, {}) as staged:
                self.backend, self.settings = load_tokenizer(staged)
        assert self._model.vocab_size and self._model.hidden_size
        self.model_vocab_size, self.model_hidden_size = self._model.vocab_size, self._model.hidden_size
        self.chat_template = self.saved_template if chat_template is None else chat_template
        self._confines_template = bool(adapter and self.chat_template not in (base.chat_template, base.saved_template))

        self.defaults: GenerationDefaults
        if adapter and GENERATION not in files:
            self.defaults = base.defaults
        else:
            self.defaults = read_generation_config(
                files[GENERATION] if GENERATION in files else (folder / "config.json").read_bytes()  # as transformers
            )
        if adapter and MODULES not in files:
            self.sentence_model = base.sentence_model
        else:
            try:
                self.sentence_model = read_sentence_model(files, self.model_hidden_size)
            except ValueError as error:
                if adapter:
                    raise
                self.sentence_model = error.with_traceback(None)  # the base can still generate

        self.image_scaling = read_image_scaling(files, folder) if adapter else None

        if self._own:
            self.special_ids, self._added_ids = self._own.special_ids, self._own.added_ids
        else:
            added = self.backend.get_added_tokens_decoder()
            self.special_ids, self._added_ids = {id for id, token in added.items() if token.special}, set(added)
        self._token_texts: dict[int, str] = {}
        self._saved: SavedTokenizer | None = None
        self._saving = asyncio.Lock()
        self.eos_ids: set[int] = set()
        for ids in (self.defaults.eos_token_id, self._model.eos_token_id, self.settings.eos_id):
            self.eos_ids.update([ids] if isinstance(ids, int) else ids or [])
        self.harmony = any(map(harmony.is_harmony, by_name(self.chat_template).values()))
        if self.harmony:
            self.eos_ids.update(id for id in map(self.backend.token_to_id, harmony.ENDINGS) if id is not None)

    @property
    def has_own_tokenizer(self) -> bool:
        return self._own is not None

    async def run(self, function: Callable[[], T], renders: bool = False) -> T:
        """Run a function that encodes, and perhaps `renders`, away from the event loop."""
        if self._adapter and (self._own or (renders and self._confines_template)):
            return await self._adapter.sandbox.run(function)
        return await asyncio.to_thread(function)

    def token_text(self, id: int) -> str:
        if id not in self._token_texts:
            self._token_texts[id] = self.backend.decode([id], False)
        return self._token_texts[id]

    async def tokenizer_file(self) -> str:
        """The path of a tokenizer.json that has the added tokens too, and stays as long as this tokenizer."""
        if self._adapter and not self._own:
            return await self._adapter.base.tokenizer_file()
        async with self._saving:
            if not (self._saved and self._saved.path.exists()):
                try:
                    self._saved = await self.run(lambda: save_tokenizer(self._for_grammars()))
                except OSError as error:
                    raise temporary_files_failed(error) from error
            return str(self._saved.path)

    def _for_grammars(self) -> bytes:
        if self._adapter and self._own:
            return self._own.for_grammars(self._adapter.sandbox)
        return self.backend.to_str().encode()

    def lark_literal(self, text: str) -> str:
        """`text` in a grammar. To llguidance, an added token that is special or looks like <this> is not text."""
        id = self.backend.token_to_id(text)
        if id in self.special_ids or (id in self._added_ids and text.startswith("<") and text.endswith(">")):
            return f"<[{id}]>"
        return json.dumps(text, ensure_ascii=False)

    def tokenize(self, text: str, special_tokens: bool = True, details: bool = False) -> Encoding:
        if self._adapter and self._own:
            return self._own.tokenize(self._adapter.sandbox, text, special_tokens, details)
        return tokenize(self.backend, text, special_tokens, details)

    def encode(self, text: str, limit: int, special_tokens: bool = True) -> list[int]:
        """The text's ids, or only those of its start if these already number more than `limit`.

        Refusing a huge text thus costs no more than taking the longest one that fits.
        """
        length = 8 * limit + 4096
        while True:
            ids = self.tokenize(text[:length], special_tokens).ids
            if length >= len(text) or len(ids) > limit + 256:  # the cut can add tokens to the word that it splits
                return ids
            length *= 2

    def render(self, chat: Chat) -> str:
        if self._adapter and self._confines_template:
            return render_confined(self.template_job(chat), self._adapter.sandbox)
        return render(self.template_job(chat))

    def template_job(self, chat: Chat) -> Job:
        """What transformers' `apply_chat_template` would render. The text has its own BOS."""
        if not self.chat_template:
            raise Problem(
                "no_chat_template",
                "This model has no chat template. Send `prompt`, or start the server with --chat-template.",
            )
        variables = dict(chat.template_kwargs)
        template = choose_template(self.chat_template, bool(chat.tools), variables.pop("chat_template", None))
        if reserved := RESERVED.intersection(variables):
            detail = f"`{min(reserved)}` is not a variable that a request may give the chat template. Remove it."
            raise Problem("invalid_request", detail)
        if harmony.is_harmony(template):
            chat = replace(chat, messages=harmony.arranged(chat.messages), tools=harmony.described(chat.tools or []))
        return {
            **self.settings.special_tokens,
            **variables,
            "conversations": [chat.messages],
            "tools": chat.tools or None,
            "chat_template": template,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }


def _read_model(folder: Path) -> ModelTokens:
    model = read_file(folder / "config.json", ModelTokens)
    if model.vocab_size and model.hidden_size:
        return model
    with laid_over(folder, {}) as staged:
        text: Any = AutoConfig.from_pretrained(staged, trust_remote_code=False).get_text_config()
    return ModelTokens(text.vocab_size, text.hidden_size, model.eos_token_id or text.eos_token_id)
