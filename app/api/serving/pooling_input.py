"""The tokens of an input to embed or to score: a text, a chat, or a query with a document.

A model that sentence-transformers saved gets what its `encode()` or `predict()` does. Any other gets what its
tokenizer does in transformers, and is cut only if the request asks.
"""

from itertools import takewhile
from typing import Any, Literal

from msgspec.structs import replace

from loramux.app.api.serving.pooling import PoolingParams, Query
from loramux.app.api.serving.scoring import PAIR_ROLES, names_pair_roles
from loramux.app.api.serving.truncation import Truncation, text_start
from loramux.app.api.tool_parsers.history import fitted
from loramux.app.common.errors import invalid
from loramux.app.tokenizer.cross_encoder import CrossEncoder
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from loramux.app.tokenizer.sentence_files import InputFormat

FILLERS = "0", "1 2 3 4"  # what a template writes after both is what it writes after any text
Text = str | list[int]


class InputEncoder:
    """Tokenizes as the request and the model's saved format say. Its methods block."""

    def __init__(
        self, asked: PoolingParams, saved: InputFormat | None, special: bool, tokenizer: ModelTokenizer, context: int
    ) -> None:
        """With `special`, a text gets the tokenizer's special tokens. A template always writes its own."""
        self._saved, self._special, self._tokenizer, self._context = saved, special, tokenizer, context
        self.prompt = _prompt(saved, asked.prompt_name)
        count, side = asked.max_tokens, asked.truncation_side
        self._cut_ids = self._cut_text = _truncation(count, side)
        if saved:
            most = saved.max_length or tokenizer.settings.max_length
            count = min(most, context if count == -1 else most if count is None else count)
            self._cut_text = _truncation(count, side or tokenizer.settings.truncation_side)

    def text(self, text: Text) -> list[int]:
        """With no prompt or template."""
        return self._encode(text, self._special, self._cut_ids if isinstance(text, list) else self._cut_text)

    def chat(self, chat: Chat) -> list[int]:
        chat = fitted(chat, self._tokenizer)
        if self._saved:
            return self._in_template(chat, self.prompt)
        return self._encode(self._tokenizer.render(chat), False, self._cut_text)

    def pair(self, query: Query, document: Text) -> list[int]:
        texts = [self._start(query.text, query.max_tokens), self._start(document, query.max_document_tokens)]
        prompt = self.prompt if query.instruction is None else query.instruction
        if self._saved.message_format if self._saved else names_pair_roles(self._tokenizer):
            if not all(isinstance(text, str) for text in texts):
                raise invalid("This model's template takes texts. Send those, or the whole prompt's ids to /classify.")
            messages = [{"role": role, "content": text} for role, text in zip(PAIR_ROLES, texts, strict=True)]
            named = {} if query.instruction is None else {"instruction": query.instruction}
            chat = Chat(messages, template_kwargs=named | query.template_kwargs, add_generation_prompt=False)
            return self._in_template(chat, prompt if self._saved or not prompt else self._system_text(chat, prompt))
        if query.template_kwargs or (query.instruction is not None and not (self._saved and isinstance(texts[0], str))):
            raise invalid("This input has no place for `instruction` or `chat_template_kwargs`. Put it in the query.")
        return self._joined(prompt + texts[0] if isinstance(texts[0], str) else texts[0], texts[1])

    def _system_text(self, pair: Chat, instruction: str) -> str:
        """The instruction if the template reads it only from a system message, and nothing if it reads the variable."""
        blank = [message | {"content": ""} for message in pair.messages]
        for text in "", instruction:
            if instruction.strip() in self._tokenizer.render(replace(pair, messages=_after_system(text, blank))):
                return text
        raise invalid("This model's chat template has no place for `instruction`. Put it in the query.")

    def _encode(self, text: Text, special: bool, cut: Truncation | None) -> list[int]:
        if cut:
            return cut.encode(text, special, self._tokenizer, self._context)
        return text if isinstance(text, list) else self._tokenizer.encode(text, self._context, special)

    def _start(self, text: Text, tokens: int | None) -> Text:
        """Its first so many tokens, if that is not None or 0."""
        if not tokens:
            return text
        if isinstance(text, list):
            return text[:tokens]
        return text_start(text, min(tokens, self._context + 1), self._tokenizer)

    def _in_template(self, chat: Chat, prompt: str) -> list[int]:
        """If it is cut, it still ends as the template ends."""
        saved = self._saved

        def render(messages: list[dict[str, Any]]) -> str:
            messages = _after_system(prompt, messages)
            if saved and saved.message_format == "structured":
                messages = [each | {"content": _as_parts(each["content"])} for each in messages]
            opened = chat.add_generation_prompt or bool(saved and saved.add_generation_prompt)
            return self._tokenizer.render(replace(chat, messages=messages, add_generation_prompt=opened))

        def filled(filler: str) -> list[int]:
            messages = [each if each["role"] == "system" else each | {"content": filler} for each in chat.messages]
            return self._encode(render(messages), False, None)

        ids = self._encode(render(chat.messages), False, self._cut_text)
        if self._cut_text and len(ids) == self._cut_text.size(self._context):
            ending = _shared_ending(*map(filled, FILLERS))
            ids = (ids[: max(0, len(ids) - len(ending))] + ending)[-len(ids) :]
        return ids

    def _joined(self, query: Text, document: Text) -> list[int]:
        """As `tokenizer(query, document, truncation="longest_first")`."""
        before, between, after = self._frame()
        cut = self._cut_text
        whole = cut and Truncation(self._context + 1, cut.side)  # so that a huge text costs no more than a long one
        first, second = (self._encode(text, False, whole) for text in (query, document))
        if cut:
            room = max(0, cut.size(self._context) - len(before + between + after))
            shorter = min(len(first), len(second), room // 2)
            sizes = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
            first, second = cut.keep(first, sizes[0]), cut.keep(second, sizes[1])
        return [*before, *first, *between, *second, *after]

    def _frame(self) -> tuple[list[int], list[int], list[int]]:
        """The tokens that the tokenizer adds before a pair, within it and after it."""
        ids, added, _ = self._tokenizer.tokenize(("a", "b"), self._special, details=True)
        own = [n for n, is_added in enumerate(added) if not is_added] or [len(ids)]
        between = [ids[n] for n in range(own[0], own[-1]) if added[n]]
        return ids[: own[0]], between, ids[own[-1] + 1 :]


def prepare_scoring(
    input: Text | Chat, asked: PoolingParams, special_tokens: bool, tokenizer: ModelTokenizer, max_context: int
) -> tuple[list[int], PoolingParams]:
    """This blocks. A CrossEncoder's format is for pairs, and a base's does not hold for an adapter's own head."""
    assert asked.head
    model, saved = tokenizer.sentence_model, None
    if asked.query and isinstance(model, CrossEncoder) and model.token_ids == asked.head.token_ids:
        saved = model.input
    encoder = InputEncoder(asked, saved, special_tokens, tokenizer, max_context)
    if isinstance(input, Chat):
        return encoder.chat(input), asked
    return encoder.pair(asked.query, input) if asked.query else encoder.text(input), asked


def _truncation(count: int | None, side: Literal["left", "right"] | None) -> Truncation | None:
    return None if count is None else Truncation(count, side or "right")


def _prompt(saved: InputFormat | None, name: str | None) -> str:
    if name is None:
        return saved.default_prompt if saved else ""
    if saved is None or name not in saved.prompts:
        names = f"{sorted(saved.prompts)!r:.300}" if saved else "none"
        raise invalid(f"`prompt_name` must name one of this model's saved prompts, and it has {names}.")
    return saved.prompts[name]


def _after_system(text: str, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "system", "content": text}, *messages] if text else messages


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _shared_ending(short: list[int], long: list[int]) -> list[int]:
    shared = [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(short[::-1], long[::-1], strict=False))]
    return shared[::-1] if len(shared) < min(len(short), len(long)) else []
