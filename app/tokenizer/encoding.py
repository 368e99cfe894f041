"""Tokenizing, in whichever process the tokenizer runs. Importing this does not import transformers."""

from typing import Literal, NamedTuple

from cachetools import LRUCache
from tokenizers import Tokenizer

from loramux.app.common.errors import Problem

KEPT = 16  # a large vocabulary takes about 100 MB
TOKENS_PER_CHARACTER = 8  # twice the bytes of the longest

TextOrPair = str | tuple[str, str]


class Encoding(NamedTuple):
    """A tokenized text. Only `ids` is filled in, unless details were asked for."""

    ids: list[int]
    special_tokens_mask: list[int]  # 1 for those that the tokenizer added, such as BOS
    offsets: list[tuple[int, int]]


class TokenizerSettings(NamedTuple):
    """What transformers keeps beside a tokenizer's pipeline."""

    special_tokens: dict[str, str]  # by the names under which templates get them, such as bos_token
    special_token_ids: set[int]
    eos_id: int | None
    pad_id: int | None
    max_length: int
    truncation_side: Literal["left", "right"]


def tokenize(tokenizer: Tokenizer, text: TextOrPair, special_tokens: bool, details: bool) -> Encoding:
    """Unlike the library's `encode`, this releases the GIL."""
    if not details:
        return Encoding(tokenizer.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids, [], [])
    encoding = tokenizer.encode_batch([text], add_special_tokens=special_tokens)[0]
    return Encoding(encoding.ids, encoding.special_tokens_mask, encoding.offsets)


def added_tokens(tokenizer: Tokenizer) -> dict[int, bool]:
    """The ids of the tokens that were added to the vocabulary, and whether each is special."""
    return {id: token.special for id, token in tokenizer.get_added_tokens_decoder().items()}


_kept: LRUCache[bytes, Tokenizer] = LRUCache(KEPT)  # in a sandbox's process, by digest


def keep_tokenizer(digest: bytes, pipeline: bytes, splits_special_tokens: bool) -> None:
    _kept[digest] = Tokenizer.from_buffer(pipeline)
    _kept[digest].encode_special_tokens = splits_special_tokens


def tokenize_with_kept(digest: bytes, text: TextOrPair, special_tokens: bool, details: bool) -> Encoding | None:
    """None if this process does not have that tokenizer."""
    if digest not in _kept:
        return None
    try:
        tokens = tokenize(_kept[digest], text, special_tokens, details)
    except MemoryError:
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        detail = f"The adapter's own tokenizer fails on this text: {str(error)[:300]}. Change the text or the adapter."
        raise Problem("tokenizer_failed", detail) from None
    if len(tokens.ids) > TOKENS_PER_CHARACTER * len(text) + 4096:
        detail = f"The adapter's own tokenizer makes over {TOKENS_PER_CHARACTER} tokens of a character. Replace it."
        raise Problem("tokenizer_too_costly", detail)
    return tokens
