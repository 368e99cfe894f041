"""The steps of an adapter's tokenizer that run outside a sandbox, and so must be quick on any text.

Replies are decoded in the API process, a token at a time. llguidance reads the vocabulary, and never encodes.
"""

from typing import Any

import msgspec
from msgspec import Struct

Step = dict[str, Any]  # as in tokenizer.json

MOST_STEPS = 8
LONGEST_PATTERN = 16
LINEAR_DECODERS = {"BPEDecoder", "ByteFallback", "ByteLevel", "Fuse", "Metaspace", "Strip", "WordPiece"}


class _Pipeline(Struct):
    decoder: Step | None = None


def decoder_of(pipeline: bytes) -> Step | None:
    """Of a tokenizer.json, whose vocabulary is skipped."""
    return msgspec.json.decode(pipeline, type=_Pipeline).decoder


def check_decoder(own: Step | None, base: Step | None) -> None:
    """Raises ValueError unless decoding takes time in proportion to the tokens' length."""
    if own == base:
        return
    if len(steps := _flat(own)) > MOST_STEPS:
        raise ValueError(f"the tokenizer's decoder has {len(steps)} steps, and {MOST_STEPS} is the limit")
    for step in steps:
        if not (_shortens(step) or (step["type"] in LINEAR_DECODERS and step.get("suffix") != "")):
            raise ValueError(
                f"the tokenizer's decoder has a {step['type']} step whose cost has no bound. Only "
                f"{', '.join(sorted(LINEAR_DECODERS))}, and a Replace of a short string by one no longer, are run"
            )


def for_grammars(pipeline: bytes) -> bytes:
    """The vocabulary and the decoder alone, for a grammar that forces no tokens."""
    steps = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor"))
    return msgspec.json.encode(msgspec.json.decode(pipeline) | steps)


def _flat(step: Step | None) -> list[Step]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [each for part in step["decoders"] for each in _flat(part)]


def _shortens(step: Step) -> bool:
    if step["type"] != "Replace":
        return False
    pattern = step["pattern"].get("String", "")
    return max(1, len(step["content"])) <= len(pattern) <= LONGEST_PATTERN
