"""Single tokens, as logprobs show them. Decoding one alone would lose its leading space or its part of a character."""

import math
import re
from weakref import WeakKeyDictionary

from loramux.app.api.protocols.shared.arrays import named_logprobs
from loramux.app.api.serving.choice import Choice, Prompt
from loramux.app.common.messages import Logprob
from loramux.app.tokenizer.detokenizer import INCOMPLETE
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

# Byte-level BPE writes printable Latin-1 bytes as themselves, and the others as the characters from 256 on.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
OTHERS = [byte for byte in range(256) if byte not in PRINTABLE]
BYTES = {chr(byte): byte for byte in PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(OTHERS)}
BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")

_known: WeakKeyDictionary[ModelTokenizer, dict[int, bytes]] = WeakKeyDictionary()


def token_bytes(tokenizer: ModelTokenizer, id: int) -> bytes:
    known = _known.setdefault(tokenizer, {})
    if id not in known:
        known[id] = _spell(tokenizer, id)
    return known[id]


def _spell(tokenizer: ModelTokenizer, id: int) -> bytes:
    piece, alone = tokenizer.backend.id_to_token(id) or "", tokenizer.token_text(id)
    if fallback := BYTE_FALLBACK.fullmatch(piece):
        return bytes.fromhex(fallback[1])
    if INCOMPLETE in alone and all(char in BYTES for char in piece):
        return bytes(BYTES[char] for char in piece)
    twice: str = tokenizer.backend.decode([id, id], False)  # only the first loses its space
    return twice[len(alone) :].encode()


def token_text(tokenizer: ModelTokenizer, id: int) -> str:
    return token_bytes(tokenizer, id).decode(errors="replace")


def token_name(tokenizer: ModelTokenizer, id: int) -> str:
    """Its text, or OpenAI's notation for bytes that are none."""
    spelt = token_bytes(tokenizer, id)
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


def stop_text(choice: Choice) -> str:
    """What the text leaves out at its end, for callers that want it."""
    matched, prompt = choice.matched, choice.prompt
    if not isinstance(matched, int):
        return choice.matched_text
    skipped = matched in prompt.tokenizer.special_ids and prompt.request.options.skip_special_tokens is not False
    return "" if skipped else token_text(prompt.tokenizer, matched)


def likeliest(score: Logprob, count: int | None) -> list[tuple[int, float]]:
    """Processed logprobs can leave fewer possible tokens than were asked for."""
    return [(id, logprob) for id, logprob in score.top[: count or 0] if logprob > -math.inf]


def listed(token: int, score: Logprob, prompt: Prompt, count: int | None) -> list[tuple[int, float]]:
    """What vLLM lists at a sampled token: the `count` likeliest, or else itself and the `logprob_token_ids`."""
    if not (ids := prompt.sampling.logprob_token_ids):
        return likeliest(score, count)
    return list(({token: score.logprob} | dict(zip(ids, named_logprobs(score), strict=True))).items())
