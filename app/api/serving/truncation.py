"""Cuts an input to a number of tokens."""

from typing import Literal

from msgspec import Struct

from loramux.app.common.errors import invalid
from loramux.app.tokenizer.encoding import Encoding
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

LONGEST_TOKEN = 16  # characters, on average over a text that is about to be cut


class Truncation(Struct, frozen=True):
    """At most `count` tokens stay, with those that the tokenizer adds to a text, such as BOS."""

    count: int  # -1: as many as leave room for `reserved` new ones
    side: Literal["left", "right"]  # where tokens are cut off
    reserved: int = 0

    def __post_init__(self) -> None:
        if not self.count:
            raise invalid("`truncate_prompt_tokens` is 0. Give the tokens to keep, or -1 for as many as fit.")

    def size(self, max_context: int) -> int:
        """One more than the context is as good as any larger count."""
        return min(self.count, max_context + 1) if self.count > 0 else max(1, max_context - self.reserved)

    def encode(self, input: str | list[int], special: bool, tokenizer: ModelTokenizer, max_context: int) -> list[int]:
        """This blocks, for a time that follows `count`."""
        size = self.size(max_context)
        if isinstance(input, list):
            return self.keep(input, size)
        ids, added, _ = _tokenize(input, size, self.side, special, tokenizer)
        if len(ids) <= size or all(added):
            return list(ids)
        start, end = added.index(0), len(ids) - added[::-1].index(0)
        return [*ids[:start], *self.keep(ids[start:end], max(0, size - sum(added))), *ids[end:]]

    def keep(self, ids: list[int], size: int) -> list[int]:
        return ids[:size] if self.side == "right" else ids[max(0, len(ids) - size) :]


def text_start(text: str, tokens: int, tokenizer: ModelTokenizer) -> str:
    """As much of it as its first so many tokens spell. This blocks."""
    offsets = _tokenize(text, tokens, "right", False, tokenizer).offsets
    return text[: offsets[tokens][0]] if len(offsets) > tokens else text


def _tokenize(text: str, size: int, side: str, special: bool, tokenizer: ModelTokenizer) -> Encoding:
    """The whole text, or enough of it to leave `size` tokens once that side is cut."""
    length = LONGEST_TOKEN * size + 4096
    while True:
        part = text[:length] if side == "right" else text[-length:]
        encoding = tokenizer.tokenize(part, special, details=True)
        if len(part) == len(text) or len(encoding.ids) > size + 256:  # the cut changes the word that it splits
            return encoding
        length *= 2
