"""A tokenizer with its chat template, EOS ids and sampling defaults, as a request needs them."""

import asyncio
import inspect
import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from transformers import AutoConfig, PreTrainedTokenizerBase

from loramux.app.common.errors import Problem
from loramux.app.common.files import ModelTokens, read_model_config, read_side_files
from loramux.app.tokenizer import harmony
from loramux.app.tokenizer.cross_encoder import CrossEncoder
from loramux.app.tokenizer.encoding import Encoding, TextOrPair, added_tokens, tokenize
from loramux.app.tokenizer.generation_config import read_generation_config
from loramux.app.tokenizer.saved import SavedTokenizer, save_tokenizer
from loramux.app.tokenizer.sentence_model import SentenceModel, read_sentence_model
from loramux.app.tokenizer.templates import (
    Job,
    Templates,
    by_name,
    choose_template,
    read_templates,
    render,
)
from loramux.app.tokenizer.tokenizer_files import laid_over, load_tokenizer
from loramux.base_model.vision.processor import ImageScaling
from loramux.lora.peft.files import GENERATION

T = TypeVar("T")

# transformers takes these as its own arguments, so they cannot be a template's variables.
RESERVED = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"documents"}
RESERVED |= {"messages", "conversations"}


class Chat(Struct):
    """What a chat template is given."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = {}  # variables for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # leaves the last message open, so no generation prompt follows
    images: dict[str, str] = {}  # the URLs of the messages' images, in order, by their paths in the request
    may_call: bool = False  # the reply may hold calls, so the model must see tools that its template has no place for
    image_text: tuple[str, str] | None = None  # what the template writes for an image, and the processor in its place


def temporary_files_failed(error: OSError) -> Problem:
    detail = f"The server cannot use its temporary files: {error.strerror}. Retry later, or make room in its TMPDIR."
    return Problem("temporary_files_failed", detail)


class ModelTokenizer:
    """The base model's. Any thread may use it, but what encodes or renders can block, and so goes through `run`."""

    has_own_tokenizer = False  # whether it is an adapter's that splits text otherwise than the base's
    image_scaling: ImageScaling | None = None  # an adapter's, if it differs from the base's

    def __init__(self, folder: Path, chat_template: Templates | None = None) -> None:
        """`chat_template` replaces the one in the base's files. Raises ValueError if those cannot be used."""
        files = read_side_files(folder)
        self.folder = folder
        self.model_vocab_size, self.model_hidden_size, self.model_eos = _read_model(folder)
        self.saved_template = read_templates(files)
        self.chat_template = self.saved_template if chat_template is None else chat_template
        with laid_over(folder, {}) as staged:
            self.backend, self.settings = load_tokenizer(staged)
        self.added_tokens = added_tokens(self.backend)
        self.defaults = read_generation_config(
            files[GENERATION] if GENERATION in files else (folder / "config.json").read_bytes()  # as transformers
        )
        self.sentence_model: SentenceModel | CrossEncoder | ValueError | None
        try:
            self.sentence_model = read_sentence_model(files, self.model_hidden_size)
        except ValueError as error:  # it has a part that is not run, and can still generate
            self.sentence_model = error.with_traceback(None)
        self._start_caches()

    def _start_caches(self) -> None:
        self._token_texts: dict[int, str] = {}
        self._saved: SavedTokenizer | None = None
        self._saving = asyncio.Lock()

    @cached_property
    def special_ids(self) -> set[int]:
        return {id for id, special in self.added_tokens.items() if special}

    @cached_property
    def eos_ids(self) -> set[int]:
        found: set[int] = set()
        for ids in self.defaults.eos_token_id, self.model_eos, self.settings.eos_id:
            found.update([ids] if isinstance(ids, int) else ids or [])
        if any(map(harmony.is_harmony, by_name(self.chat_template).values())):
            found.update(id for id in map(self.backend.token_to_id, harmony.ENDINGS) if id is not None)
        return found

    async def run(self, function: Callable[[], T], renders: bool = False) -> T:
        """Run a function that encodes, and perhaps `renders`, away from the event loop."""
        return await asyncio.to_thread(function)

    def token_text(self, id: int) -> str:
        if id not in self._token_texts:
            self._token_texts[id] = self.backend.decode([id], False)
        return self._token_texts[id]

    async def tokenizer_file(self) -> str:
        """The path of a tokenizer.json that has the added tokens too, and stays as long as this tokenizer."""
        async with self._saving:
            if not (self._saved and self._saved.path.exists()):
                try:
                    self._saved = await self.run(lambda: save_tokenizer(self._for_grammars()))
                except OSError as error:
                    raise temporary_files_failed(error) from error
            return str(self._saved.path)

    def _for_grammars(self) -> bytes:
        return self.backend.to_str().encode()

    def lark_literal(self, text: str) -> str:
        """`text` in a grammar. To llguidance, an added token that is special or looks like <this> is not text."""
        id = self.backend.token_to_id(text)
        if id in self.special_ids or (id in self.added_tokens and text.startswith("<") and text.endswith(">")):
            return f"<[{id}]>"
        return json.dumps(text, ensure_ascii=False)

    def tokenize(self, text: TextOrPair, special_tokens: bool = True, details: bool = False) -> Encoding:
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
        text = self._render(self._template_job(chat))
        return text.replace(*chat.image_text) if chat.image_text else text

    def _render(self, job: Job) -> str:
        return render(job)

    def _template_job(self, chat: Chat) -> Job:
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


def _read_model(folder: Path) -> tuple[int, int, int | list[int] | None]:
    """The vocabulary's size, the hidden size and the EOS ids in config.json."""
    model = read_model_config(folder, ModelTokens)
    if model.vocab_size and model.hidden_size:
        return model.vocab_size, model.hidden_size, model.eos_token_id
    with laid_over(folder, {}) as staged:
        text: Any = AutoConfig.from_pretrained(staged, trust_remote_code=False).get_text_config()
    return text.vocab_size, text.hidden_size, model.eos_token_id or getattr(text, "eos_token_id", None)
