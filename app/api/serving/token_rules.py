"""A request's `allowed_token_ids` and `bad_words`, which join the model's own bans and biases."""

import math
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from loramux.app.api.limits import check_ids, check_total
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.request import Options
from loramux.app.common.errors import invalid
from loramux.app.common.sampling_params import SamplingParams, TokenRules
from loramux.app.tokenizer.generation_config import MAX_PHRASE_TOKENS
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

MAX_RULE_IDS = 2**24  # which travel with each prompt: 32,768 for each of 512, or a large vocabulary for each of 64


class JoinedRules(NamedTuple):
    encoded: bytes  # as `SamplingParams.rules`
    ids: int  # that the request has added
    openings: NDArray[np.intp]  # the tokens that may come first


async def add_token_rules(
    sampling: SamplingParams, options: Options, tokenizer: ModelTokenizer, vocab_size: int, prompts: int
) -> SamplingParams:
    """`prompts` are those of the whole batch, for all of which the words are tokenized once."""
    if options.allowed_token_ids is None and not options.bad_words:
        return sampling
    known, key = current_context.get().token_rules, (id(options), tokenizer, vocab_size)
    if key not in known:
        known[key] = await tokenizer.run(partial(_join, options, tokenizer, vocab_size))
    rules: JoinedRules = known[key]
    check_total(rules.ids * prompts, "ids in `allowed_token_ids` and `bad_words`", MAX_RULE_IDS)
    stops = sampling.stop_token_ids
    if sampling.min_new_tokens and len(rules.openings) <= len(stops) and np.isin(rules.openings, stops).all():
        raise invalid(
            "`allowed_token_ids` and `bad_words` leave only stop tokens, which `min_new_tokens` holds back. "
            "Allow another token, or set the minimum to 0."
        )
    return replace(sampling, rules=rules.encoded if sampling.max_new_tokens else b"")


def _join(options: Options, tokenizer: ModelTokenizer, vocab_size: int) -> JoinedRules:
    allowed = sorted(set(options.allowed_token_ids or ()))
    check_ids(allowed, "`allowed_token_ids`", vocab_size)
    words = _spellings(options.bad_words or [], tokenizer, vocab_size)
    own = tokenizer.defaults.rules
    model = msgspec.msgpack.decode(own, type=TokenRules) if own else TokenRules()
    biases = dict(model.sequence_bias) | dict.fromkeys(words, -math.inf)
    rules = replace(model, allowed=allowed, sequence_bias=sorted(biases.items()))
    banned = [
        *np.flatnonzero(np.unpackbits(np.frombuffer(rules.suppressed, np.uint8))).tolist(),
        *rules.suppressed_first,
        *(ids[0] for ids, bias in biases.items() if len(ids) == 1 and bias == -math.inf),
    ]
    candidates = np.array(allowed) if allowed else np.arange(vocab_size)
    if not len(openings := candidates[~np.isin(candidates, banned)]):
        raise invalid(
            "No token is left to choose: `bad_words` and the model's generation_config.json ban all of "
            f"{'`allowed_token_ids`' if allowed else 'the vocabulary'}. Allow more, or ban fewer."
        )
    return JoinedRules(msgspec.msgpack.encode(rules), len(allowed) + sum(map(len, words)), openings)


def _spellings(words: list[str], tokenizer: ModelTokenizer, vocab_size: int) -> set[tuple[int, ...]]:
    """The tokens of each word, both with a space before it and without. Those that cannot be sampled are left out."""
    found: set[tuple[int, ...]] = set()
    total = 0
    for word in dict.fromkeys(words):
        for text in (bare, f" {bare}") if (bare := word.lstrip(" ")) else (word,):
            if not (ids := tokenizer.tokenize(text, special_tokens=False).ids):
                raise invalid(f"`bad_words` has {word!r}, of which this tokenizer makes no token. Remove it.")
            if (total := total + len(ids)) > MAX_PHRASE_TOKENS:
                raise invalid(
                    f"`bad_words` has more than {MAX_PHRASE_TOKENS:,} tokens, with each word counted both after a "
                    "space and without one. Send fewer."
                )
            if max(ids) < vocab_size:
                found.add(tuple(ids))
    return found
