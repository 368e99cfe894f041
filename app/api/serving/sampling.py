"""From a request's options to the engine's SamplingParams, with the model's defaults and a length that fits."""

import random
from typing import TypeVar

from loramux.app.api.limits import check_ids
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.errors import Problem, invalid
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.common.settings import Settings
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

T = TypeVar("T")

GREEDY_BELOW = 1e-5  # logits divided by less can overflow


def fit_context(request: GenerationRequest, prompt_tokens: int, tokenizer: ModelTokenizer, max_context: int) -> int:
    """The most tokens to generate."""
    if not prompt_tokens:
        raise invalid("The prompt has no tokens. Send at least one.")
    asked, room = 0 if request.pooling else request.options.max_new_tokens, max_context - prompt_tokens
    if asked and request.ends_with_context:
        asked = min(asked, max(room, request.options.min_new_tokens or 1))
    needed = asked if asked is not None else request.options.min_new_tokens or 1
    if needed > room:
        field = "max_new_tokens" if asked is not None else "min_new_tokens"
        # LiteLLM and LangChain know an overflow by these words.
        detail = f"The prompt is too long: this model's maximum context length is {max_context} tokens"
        if room >= 0:  # a longer prompt is not tokenized to its end
            detail += f", so the prompt's {prompt_tokens} leave room for {room} new ones, not {needed}"
        remedy = f"Shorten the prompt, or lower `{field}`." if room > 0 else "Shorten the prompt."
        raise Problem("prompt_too_long", f"{detail}. {remedy}")
    if asked is not None:
        return asked
    return max(needed, min(room, _default_length(request, prompt_tokens, tokenizer)))


def _default_length(request: GenerationRequest, prompt_tokens: int, tokenizer: ModelTokenizer) -> int:
    defaults = request.defaults(tokenizer)
    if defaults.max_new_tokens:
        return defaults.max_new_tokens
    length = max(request.default_new_tokens, _least_length(request, prompt_tokens, tokenizer))
    left = (defaults.max_length or 0) - prompt_tokens
    return min(length, left) if left > 0 else length


def _least_length(request: GenerationRequest, prompt_tokens: int, tokenizer: ModelTokenizer) -> int:
    model = max(tokenizer.defaults.min_new_tokens, tokenizer.defaults.min_length - prompt_tokens)
    return first(request.options.min_new_tokens, None, model)


def resolve_sampling(
    request: GenerationRequest,
    prompt_tokens: int,
    max_new_tokens: int,
    tokenizer: ModelTokenizer,
    vocab_size: int,
    settings: Settings,
) -> SamplingParams:
    options, defaults = request.options, request.defaults(tokenizer)
    if (asked := options.min_new_tokens or 0) > max_new_tokens:
        raise invalid(f"`min_new_tokens` ({asked}) is above `max_new_tokens` ({max_new_tokens}). Lower it.")
    min_new_tokens = min(_least_length(request, prompt_tokens, tokenizer), max_new_tokens)
    logit_bias = options.logit_bias or {}
    check_ids(list(logit_bias), "`logit_bias`", vocab_size)
    check_ids(options.stop_token_ids or [], "`stop_token_ids`", vocab_size)
    named, rows = options.logprob_token_ids or [], options.prompt_logprob_token_ids or []
    check_ids(named, "`logprob_token_ids`", vocab_size)
    check_ids([id for row in rows for id in row], "`prompt_logprob_token_ids`", vocab_size)
    if len(rows) >= prompt_tokens:
        scored = f"the prompt has {prompt_tokens - 1} tokens after its first"
        raise invalid(f"`prompt_logprob_token_ids` has {len(rows)} rows, and {scored}. Send at most one for each.")
    stop_ids = set(options.stop_token_ids or [])
    if not options.ignore_eos:
        stop_ids.update(id for id in tokenizer.eos_ids if 0 <= id < vocab_size)
    if min_new_tokens and len(stop_ids) == vocab_size:
        raise invalid("`stop_token_ids` leaves no token to reach `min_new_tokens` with. Name fewer.")
    samples = defaults.do_sample or request.samples_by_default
    temperature = first(options.temperature, defaults.temperature if samples else 0.0, 1.0)
    top_k = first(options.top_k, defaults.top_k, 0)
    top_logprobs = min(options.top_logprobs or 0, vocab_size)
    return SamplingParams(
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        temperature=temperature if temperature >= GREEDY_BELOW else 0.0,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=max(first(options.top_p, defaults.top_p, 1.0), 1e-9),  # still above zero in float32
        min_p=first(options.min_p, defaults.min_p, 0.0),
        repetition_penalty=first(options.repetition_penalty, defaults.repetition_penalty, 1.0),
        presence_penalty=options.presence_penalty or 0.0,
        frequency_penalty=options.frequency_penalty or 0.0,
        logit_bias=logit_bias,
        rules=tokenizer.defaults.rules if max_new_tokens else b"",
        seed=random.getrandbits(63) if options.seed is None else options.seed % 2**63,
        stop_token_ids=sorted(stop_ids),
        logprobs=bool(options.logprobs or top_logprobs or named or options.sampling_mask),
        prompt_logprobs=bool(options.prompt_logprobs or rows),
        top_logprobs=top_logprobs,
        processed_logprobs=(options.logprobs_mode or settings.logprobs_mode) == "processed",
        logprob_token_ids=named,
        prompt_logprob_token_ids=rows,
        sampling_mask=bool(options.sampling_mask),
    )


def first(given: T | None, model: T | None, otherwise: T) -> T:
    return given if given is not None else model if model is not None else otherwise
