"""The steps of an adapter's tokenizer that run outside a sandbox, and so must be quick on any text.

Replies are decoded in the API process, a token at a time. llguidance tokenizes the text that a grammar forces.
"""

from typing import Any

import msgspec
from msgspec import Struct

Step = dict[str, Any]  # as in tokenizer.json

MOST_STEPS = 8
LONGEST_PATTERN = 16
LINEAR_DECODERS = {"BPEDecoder", "ByteFallback", "ByteLevel", "Fuse", "Metaspace", "Strip", "WordPiece"}
SPELLING_STEPS = {"ByteLevel", "Metaspace", "Replace"}  # they turn text into the letters of the vocabulary


class Steps(Struct):
    """A tokenizer.json, less its vocabulary."""

    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    decoder: Step | None = None


def check_decoder(own: Steps, base: Steps) -> None:
    """Raises ValueError unless decoding takes time in proportion to the tokens' length."""
    if own.decoder == base.decoder:
        return
    if len(steps := _flat(own.decoder)) > MOST_STEPS:
        raise ValueError(f"the tokenizer's decoder has {len(steps)} steps, and {MOST_STEPS} is the limit")
    for step in steps:
        if not (_shortens(step) or (step["type"] in LINEAR_DECODERS and step.get("suffix") != "")):
            raise ValueError(
                f"the tokenizer's decoder has a {step['type']} step whose cost has no bound. Only "
                f"{', '.join(sorted(LINEAR_DECODERS))}, and a Replace of a short string by one no longer, are run"
            )


def for_grammars(pipeline: bytes, base: Steps) -> bytes:
    """The same tokens, with only the base's own steps and those that spell a text.

    A text that a grammar forces may then be split into other tokens than the adapter's regexes would give.
    """
    whole = msgspec.json.decode(pipeline)
    whole["normalizer"] = _quick_steps(whole["normalizer"], base.normalizer, "normalizers")
    whole["pre_tokenizer"] = _quick_steps(whole["pre_tokenizer"], base.pre_tokenizer, "pretokenizers")
    whole["post_processor"] = None
    for token in whole["added_tokens"]:
        token.update(lstrip=False, rstrip=False)
    if whole["model"]["type"] == "WordPiece":  # its cost is the cube of a word's length
        whole["model"]["max_input_chars_per_word"] = min(whole["model"]["max_input_chars_per_word"], 100)
    return msgspec.json.encode(whole)


def _quick_steps(own: Step | None, base: Step | None, field: str) -> Step | None:
    if own == base:
        return own
    kept: list[Step] = []
    for step in _flat(own):
        spells = step["type"] in SPELLING_STEPS and (step["type"] != "Replace" or _shortens(step))
        if (spells and all(step["type"] != each["type"] for each in kept)) or (
            step in _flat(base) and step not in kept
        ):
            kept.append(step)
    return {"type": "Sequence", field: kept} if kept else None


def _flat(step: Step | None) -> list[Step]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    inner = step.get("decoders") or step.get("normalizers") or step.get("pretokenizers") or []
    return [each for part in inner for each in _flat(part)]


def _shortens(step: Step) -> bool:
    if step["type"] != "Replace":
        return False
    pattern = step["pattern"].get("String", "")
    return max(1, len(step["content"])) <= len(pattern) <= LONGEST_PATTERN
