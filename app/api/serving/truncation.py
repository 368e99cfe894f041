"""Cuts an input to a number of tokens."""

from typing import Literal

from msgspec import Struct

from loramux.app.common.errors import invalid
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

    def encode(self, input: str | list[int], special: bool, tokenizer: ModelTokenizer, max_context: int) -> list[int]:
        """This blocks, for a time that follows `count`."""
        size = min(self.count, max_context + 1) if self.count > 0 else max(1, max_context - self.reserved)
        if isinstance(input, list):
            return self._cut(input, size)
        length = LONGEST_TOKEN * size + 4096
        while True:
            part = input[:length] if self.side == "right" else input[-length:]
            encoding = tokenizer.tokenize(part, special, details=True)
            if len(part) == len(input) or len(encoding.ids) > size + 256:  # the cut changes the word that it splits
                break
            length *= 2
        ids, added = encoding.ids, encoding.special_tokens_mask
        if len(ids) <= size or all(added):
            return list(ids)
        start, end = added.index(0), len(ids) - added[::-1].index(0)
        return [*ids[:start], *self._cut(ids[start:end], max(0, size - sum(added))), *ids[end:]]

    def _cut(self, ids: list[int], size: int) -> list[int]:
        return ids[:size] if self.side == "right" else ids[max(0, len(ids) - size) :]
