"""An adapter's own tokenizer. It is a tenant's program, so it is loaded and encodes only in a sandbox."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, models

from loramux.app.tokenizer.encoding import (
    Encoding,
    TextOrPair,
    TokenizerSettings,
    added_tokens,
    keep_tokenizer,
    tokenize_with_kept,
)
from loramux.app.tokenizer.pipeline import Step, check_decoder, decoder_of, for_grammars
from loramux.app.tokenizer.sandbox import Limits, Sandbox
from loramux.app.tokenizer.tokenizer_files import digest_of, laid_over, load_tokenizer

MEMORY = 2 << 30
LOADING = Limits("tokenizer", 60, MEMORY, "The adapter's own tokenizer takes over 60 s or 2 GiB to load. Replace it.")
SECONDS, CHARACTERS_A_SECOND = 2, 100_000  # ordinary tokenizers are ten times as fast
LONGEST_TOKEN = 256  # characters, unless the base has a longer one
MOST_EXTRA_TOKENS = 1 << 16


class BaseTokenizer(NamedTuple):
    """What an adapter's tokenizer is compared with."""

    digest: bytes
    decoder: Step | None
    size: int
    longest_token: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "BaseTokenizer":
        pipeline, tokens = tokenizer.to_str().encode(), tokenizer.get_vocab()
        return cls(digest_of(tokenizer, pipeline), decoder_of(pipeline), len(tokens), max(map(len, tokens)))


class OwnTokenizer(NamedTuple):
    """A tokenizer that differs from the base's. Its methods block until the sandbox has answered."""

    digest: bytes
    pipeline: bytes  # its tokenizer.json
    splits_special_tokens: bool
    vocabulary: Tokenizer  # only names tokens and decodes them
    added_tokens: dict[int, bool]

    def tokenize(self, sandbox: Sandbox, text: TextOrPair, special_tokens: bool, details: bool) -> Encoding:
        seconds = SECONDS + len(text) // CHARACTERS_A_SECOND
        detail = f"The adapter's own tokenizer takes over {seconds} s or 2 GiB on this text. Shorten it, or register"
        limits = Limits("tokenizer", seconds, MEMORY, f"{detail} the adapter with a simpler tokenizer.")
        with sandbox.lock:
            tokens = sandbox.call(limits, tokenize_with_kept, self.digest, text, special_tokens, details)
            if tokens is None:
                sandbox.call(LOADING, keep_tokenizer, self.digest, self.pipeline, self.splits_special_tokens)
                tokens = sandbox.call(limits, tokenize_with_kept, self.digest, text, special_tokens, details)
        if tokens is None:  # it alone fills the process, which was therefore replaced
            raise LOADING.exceeded()
        return tokens

    def for_grammars(self, sandbox: Sandbox) -> bytes:
        return sandbox.call(LOADING, for_grammars, self.pipeline)


def load_own_tokenizer(
    sandbox: Sandbox, folder: Path, files: Mapping[str, bytes], base: BaseTokenizer
) -> tuple[OwnTokenizer | None, TokenizerSettings]:
    """None if the files, laid over the base's, give the base's pipeline. Raises ValueError or Problem."""
    with laid_over(folder, files) as staged:
        return sandbox.call(LOADING, _load, staged, base)


def _load(folder: Path, base: BaseTokenizer) -> tuple[OwnTokenizer | None, TokenizerSettings]:
    tokenizer, settings = load_tokenizer(folder)
    pipeline = tokenizer.to_str().encode()
    if (digest := digest_of(tokenizer, pipeline)) == base.digest:
        return None, settings
    check_decoder(decoder_of(pipeline), base.decoder)
    added, vocabulary = added_tokens(tokenizer), _vocabulary(tokenizer, base)
    vocabulary.add_special_tokens([tokenizer.id_to_token(id) for id, special in added.items() if special])
    return OwnTokenizer(digest, pipeline, tokenizer.encode_special_tokens, vocabulary, added), settings


def _vocabulary(tokenizer: Tokenizer, base: BaseTokenizer) -> Tokenizer:
    ids, most = set(tokenizer.get_vocab().values()), base.size + MOST_EXTRA_TOKENS
    if max(ids) >= most:
        raise ValueError(f"the tokenizer has the id {max(ids):,}, and on this base its ids must be below {most:,}")
    tokens = {tokenizer.id_to_token(id) or "": id for id in sorted(ids)}
    if (longest := max(map(len, tokens))) > (limit := max(LONGEST_TOKEN, base.longest_token)):
        raise ValueError(f"the tokenizer has a token of {longest:,} characters, and {limit:,} is the limit")
    if len(tokens) < len(ids):
        raise ValueError("the tokenizer has two ids for one token")
    vocabulary = Tokenizer(models.WordLevel(tokens, unk_token=""))
    vocabulary.decoder = tokenizer.decoder
    return vocabulary
