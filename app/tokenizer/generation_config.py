"""generation_config.json. Each setting that changes what transformers' `generate` writes is obeyed, or refused."""

import json
import math
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from loramux.app.common.sampling_params import TokenRules
from loramux.base_model.utf8 import decode_utf8
from loramux.lora.peft.files import GENERATION

MAX_PHRASE_TOKENS = 16_384  # in all of `sequence_bias` and the longer `bad_words_ids`, which travel with each prompt
OLD_MAX_LENGTH = 20  # transformers 4 wrote this default into files whose authors had chosen none

Count = Annotated[int, Meta(ge=0)]
Id = Annotated[int, Meta(ge=-1, lt=2**20)]  # -1 stands for no token
Phrase = Annotated[tuple[Annotated[int, Meta(ge=0, lt=2**20)], ...], Meta(min_length=1)]
Stop = Annotated[str, Meta(min_length=1, max_length=1024)]

# What `generate` can do and we cannot, each with the values that leave it off.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "num_return_sequences"), (1,)),
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("token_healing", "is_assistant", "force_bos_token_to_be_generated"), (False,)),
    **dict.fromkeys(("dola_layers", "assistant_ensemble_weight"), ()),
    **dict.fromkeys(("top_h", "max_time", "exponential_decay_length_penalty", "watermarking_config"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints"), ()),
}
# What becomes `stop_strings`, `rules` and the lengths, each with the values that we take.
CONSTRAINTS: dict[str, Any] = {
    "max_length": Count,
    "min_length": Count,
    "min_new_tokens": Count,
    "stop_strings": Stop | Annotated[list[Stop], Meta(max_length=64)],
    "suppress_tokens": list[Id],
    "begin_suppress_tokens": Annotated[list[Id], Meta(max_length=MAX_PHRASE_TOKENS)],
    "bad_words_ids": list[Phrase],
    "sequence_bias": list[tuple[Phrase, float]],
    "no_repeat_ngram_size": Annotated[int, Meta(ge=0, le=64)],
}


class SamplingDefaults(Struct):
    """The settings that are used as the file gives them."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    max_new_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None


class GenerationDefaults(SamplingDefaults):
    """What the file means. Two files that mean the same compare equal."""

    max_length: int | None = None  # this and the next count the prompt too
    min_length: int = 0
    min_new_tokens: int = 0
    stop_strings: tuple[str, ...] = ()
    rules: bytes = b""  # as in `SamplingParams`
    unsupported: tuple[str, ...] = ()  # each setting that is not obeyed, and why

    def check(self) -> None:
        """Raises ValueError if a setting is not obeyed."""
        if self.unsupported:
            names = ", ".join(self.unsupported)
            raise ValueError(f"remove what cannot be obeyed from {GENERATION}, or config.json in its absence: {names}")


def read_generation_config(content: bytes) -> GenerationDefaults:
    """Raises ValueError if the file cannot be read. As in transformers, a key that is not a setting has no effect."""
    try:
        stored = msgspec.convert(json.loads(decode_utf8(content)), dict[str, Any])  # json takes -Infinity
        sampling = msgspec.convert(stored, SamplingDefaults)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{GENERATION} cannot be read ({error})") from error
    stored = {name: value for name, value in stored.items() if value is not None}
    unsupported = [
        f"{name} (not supported)" for name, off in UNSUPPORTED.items() if name in stored and stored[name] not in off
    ]
    given: dict[str, Any] = {}
    for name in sorted(CONSTRAINTS.keys() & stored):
        try:
            given[name] = msgspec.convert(stored[name], CONSTRAINTS[name])
            _check_constraint(name, given[name])
        except ValueError as error:
            given.pop(name, None)
            unsupported.append(f"{name} ({error})")
    stops = given.get("stop_strings", ())
    return GenerationDefaults(
        **msgspec.structs.asdict(sampling),
        max_length=None if given.get("max_length") == OLD_MAX_LENGTH else given.get("max_length"),
        min_length=0 if "min_new_tokens" in given else given.get("min_length", 0),
        min_new_tokens=given.get("min_new_tokens", 0),
        stop_strings=(stops,) if isinstance(stops, str) else tuple(stops),
        rules=_encode_rules(given, sampling.eos_token_id),
        unsupported=tuple(unsupported),
    )


def _check_constraint(name: str, value: Any) -> None:
    if name == "no_repeat_ngram_size" and value == 1:
        raise ValueError("Expected 0, or 2 or more")
    if name == "sequence_bias" and any(math.isnan(bias) for _, bias in value):
        raise ValueError("A bias is not a number")
    if name in ("sequence_bias", "bad_words_ids"):
        phrases = [ids for ids, _ in value] if name == "sequence_bias" else [ids for ids in value if len(ids) > 1]
        if sum(map(len, phrases)) > MAX_PHRASE_TOKENS:
            raise ValueError(f"Expected at most {MAX_PHRASE_TOKENS:,} ids in its sequences")


def _encode_rules(given: dict[str, Any], eos: int | list[int] | None) -> bytes:
    ends = eos if isinstance(eos, list) else [eos]  # transformers does not take these for bad words
    words: list[tuple[int, ...]] = given.get("bad_words_ids", [])
    banned = [word[0] for word in words if len(word) == 1 and word[0] not in ends]
    banned += [id for id in given.get("suppress_tokens", ()) if id >= 0]
    biases = dict(given.get("sequence_bias", ())) | {word: -math.inf for word in words if len(word) > 1}
    rules = TokenRules(
        suppressed=np.packbits(np.bincount(banned) > 0).tobytes() if banned else b"",
        suppressed_first=sorted({id for id in given.get("begin_suppress_tokens", ()) if id >= 0}),
        sequence_bias=sorted(biases.items()),
        no_repeat_ngram_size=given.get("no_repeat_ngram_size", 0),
    )
    return b"" if rules == TokenRules() else msgspec.msgpack.encode(rules)
