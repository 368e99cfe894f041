"""A tokenizer with its chat template, EOS ids and sampling defaults: the base model's, or an adapter's own."""

import asyncio
import inspect
import json
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

from loramux.app.errors import Problem
from loramux.app.text import harmony
from loramux.app.text.files import GenerationDefaults, ModelTokens, TokenizerSettings, read_file
from loramux.app.text.renderer import Job
from loramux.app.text.saved import SavedTokenizer, save_tokenizer


class Chat(Struct):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = {}  # variables for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # leaves the last message open, so no generation prompt follows
    images: dict[str, str] = {}  # the URLs of the messages' images, in order, by their paths in the request


def temporary_files_failed(error: OSError) -> Problem:
    detail = f"The server cannot use its temporary files: {error.strerror}. Retry later, or make room in its TMPDIR."
    return Problem(503, "temporary_files_failed", detail)


def _text_config(folder: Path) -> Any:
    return AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()


class Codec:
    """Any thread may use it."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """Raises ValueError if the folder's files cannot be read."""
        model = read_file(folder / "config.json", ModelTokens)
        generation = folder / "generation_config.json"
        self.defaults = read_file(generation, GenerationDefaults) if generation.exists() else GenerationDefaults()
        # The files decide, as they did for the trainer. Unless told so, transformers warns of Mistral's regex, even
        # for other families, and advises an argument that no user of a server can pass.
        settings = folder / "tokenizer_config.json"
        fix = settings.exists() and bool(read_file(settings, TokenizerSettings).fix_mistral_regex)
        try:
            self._chat: Any = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True, fix_mistral_regex=fix
            )
            self.tokenizer: Tokenizer = self._chat.backend_tokenizer
        except Exception as error:  # tokenizers raises Exception itself
            raise ValueError(f"the tokenizer does not load ({str(error).strip()[:300]})") from error
        self.tokenizer.no_truncation()  # trainers save these two into tokenizer.json
        self.tokenizer.no_padding()
        if chat_template is not None:
            self._chat.chat_template = chat_template
        self.chat_template = self._chat.chat_template
        # transformers takes these as its own arguments. With `chat_template`, a request could run any template.
        arguments = set(inspect.signature(self._chat.apply_chat_template).parameters)
        self._reserved = arguments - {"documents"} | {"self", "messages", "conversations"}
        sizes: Any = model if model.vocab_size and model.hidden_size else _text_config(folder)
        self.model_vocab_size: int = sizes.vocab_size
        self.model_hidden_size: int = sizes.hidden_size
        added = self.tokenizer.get_added_tokens_decoder()
        self.special_ids = {id for id, token in added.items() if token.special}
        self._added_ids = set(added)
        self._token_texts: dict[int, str] = {}
        self._saved: SavedTokenizer | None = None
        self._saving = asyncio.Lock()
        self.eos_ids: set[int] = set()
        for ids in (self.defaults.eos_token_id, model.eos_token_id or sizes.eos_token_id, self._chat.eos_token_id):
            self.eos_ids.update([ids] if isinstance(ids, int) else ids or [])
        self.harmony = harmony.is_harmony(self.chat_template)
        if self.harmony:
            self.eos_ids.update(id for id in map(self.tokenizer.token_to_id, harmony.ENDINGS) if id is not None)

    def token_text(self, id: int) -> str:
        if id not in self._token_texts:
            self._token_texts[id] = self.tokenizer.decode([id], False)
        return self._token_texts[id]

    async def tokenizer_file(self) -> str:
        """The path of a tokenizer.json that has the added tokens too, and stays as long as this codec."""
        async with self._saving:
            if not (self._saved and self._saved.path.exists()):
                try:
                    self._saved = await asyncio.to_thread(save_tokenizer, self.tokenizer)
                except OSError as error:
                    raise temporary_files_failed(error) from error
            return str(self._saved.path)

    def lark_literal(self, text: str) -> str:
        """`text` in a grammar. To llguidance, an added token that is special or looks like <this> is not text."""
        id = self.tokenizer.token_to_id(text)
        if id in self.special_ids or (id in self._added_ids and text.startswith("<") and text.endswith(">")):
            return f"<[{id}]>"
        return json.dumps(text, ensure_ascii=False)

    def encode(self, text: str, limit: int, special_tokens: bool = True) -> list[int]:
        """The text's ids, or only those of its start if these already number more than `limit`.

        Refusing a huge text thus costs no more than taking the longest one that fits.
        """
        length = 8 * limit + 4096
        while True:
            # Unlike `encode`, this releases the GIL.
            ids: list[int] = self.tokenizer.encode_batch_fast([text[:length]], add_special_tokens=special_tokens)[0].ids
            if length >= len(text) or len(ids) > limit + 256:  # the cut can add tokens to the word that it splits
                return ids
            length *= 2

    def template_job(self, chat: Chat) -> Job:
        """What transformers' `apply_chat_template` would render. The text has its own BOS."""
        if not self.chat_template:
            raise Problem(
                400,
                "no_chat_template",
                "This model has no chat template. Send `prompt`, or start the server with --chat-template.",
            )
        if reserved := self._reserved.intersection(chat.template_kwargs):
            detail = f"`{min(reserved)}` is not a variable that a request may give the chat template. Remove it."
            raise Problem(400, "invalid_request", detail)
        if self.harmony:
            chat = replace(chat, messages=harmony.arranged(chat.messages), tools=harmony.described(chat.tools or []))
        try:
            template = self._chat.get_chat_template(None, chat.tools or None)
        except ValueError as error:  # it has several, and none for this chat
            raise Problem(400, "no_chat_template", str(error)[:300]) from None
        return {
            **self._chat.special_tokens_map,
            **chat.template_kwargs,
            "conversations": [chat.messages],
            "tools": chat.tools or None,
            "chat_template": template,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }
