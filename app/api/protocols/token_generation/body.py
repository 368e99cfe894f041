"""The request of POST /inference/v1/generate."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from loramux.app.api.limits import check_total
from loramux.app.api.protocols.openai.models import Named
from loramux.app.api.protocols.openai.sampling import Sampled, StreamOptions
from loramux.app.api.protocols.shared.fields import UNTIL_FULL, Ignored, Salt, Unsupported, refuse_unsupported
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.prompts import MAX_PROMPT_LOGPROBS
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.errors import invalid, not_supported
from loramux.app.common.settings import Settings

PADDING = -1  # in `prompt_logprob_token_ids`


class VLLMSamplingParams(Sampled, kw_only=True):
    """vLLM's SamplingParams. Those that are left out have its defaults, and not the model's."""

    max_completion_tokens: fields.Count | None = None
    logprobs: fields.Count | None = None
    prompt_logprob_start: fields.Count | None = None
    prompt_logprob_token_ids: list[fields.NamedIds] | None = None
    return_sampling_mask: bool | None = None
    routed_experts_format: Literal["npy", "raw"] | None = None

    detokenize: Ignored = None  # `output_mode` says whether the reply has text
    output_kind: Ignored = None
    flat_logprobs: Ignored = None
    skip_clone: Ignored = None
    extra_args: Unsupported = None
    repetition_detection: Unsupported = None
    skip_reading_prefix_cache: Unsupported = False
    thinking_token_budget: Unsupported = None
    trace_decode_token_ids: Unsupported = None
    watermarking: Unsupported = False

    # These belong beside `sampling_params`.
    model: Unsupported = None
    lora_path: Unsupported = None
    user: Unsupported = None
    stream: Unsupported = False
    stream_options: Unsupported = None


class TokensBody(Named, kw_only=True):
    token_ids: Annotated[list[int], Meta(min_length=1)]
    sampling_params: VLLMSamplingParams
    request_id: Annotated[str, Meta(max_length=256)] | None = None  # every event repeats it
    output_mode: Literal["tokens", "text", "derender"] | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: Salt | None = None
    priority: fields.Priority | None = None

    token_offsets: Ignored = None
    parse_context: Ignored = None  # only "derender" reads it
    reasoning_parser_kwargs: Ignored = None
    reasoning_ended: Unsupported = True  # a grammar holds from the first token
    features: Unsupported = None
    content_parts: Unsupported = None
    mm_processor_kwargs: Unsupported = None
    media_io_kwargs: Unsupported = None
    encode_media_fragment: Unsupported = None
    return_prompt_features: Unsupported = False
    kv_transfer_params: Unsupported = None
    ec_transfer_params: Unsupported = None


def translate(body: TokensBody, settings: Settings) -> GenerationRequest:
    params = body.sampling_params
    refuse_unsupported(body)
    refuse_unsupported(params, "sampling_params.")
    if body.output_mode == "derender":
        raise not_supported("`output_mode` 'derender' is not supported. Use 'text', or /v1/chat/completions.")
    if body.cache_salt is not None:
        params = replace(params, cache_salt=body.cache_salt)
    max_tokens = params.max_completion_tokens if params.max_tokens is None else params.max_tokens
    options = params.options(max_tokens, 0 if params.logprob_token_ids else params.logprobs, settings)
    options.priority = params.priority if body.priority is None else body.priority
    options.prompt_logprob_token_ids = _prompt_rows(body)
    filtered = (params.top_k or 0) > 0 or params.top_p not in (None, 1) or bool(params.min_p)
    asked = params.return_sampling_mask
    options.sampling_mask = settings.return_sampling_mask and filtered if asked is None else asked
    return GenerationRequest(
        input=body.token_ids,
        **body.target(settings.served_model_name),
        id=body.request_id,
        options=options,
        default_new_tokens=UNTIL_FULL,
        ends_with_context=True,
        model_defaults=False,
        samples_by_default=True,
    )


def _prompt_rows(body: TokensBody) -> list[list[int]] | None:
    params, length = body.sampling_params, len(body.token_ids)
    start, rows = params.prompt_logprob_start, params.prompt_logprob_token_ids
    if start is not None and rows is None and params.prompt_logprobs is None:
        raise invalid("`prompt_logprob_start` needs `prompt_logprobs` or `prompt_logprob_token_ids`. Give one.")
    if rows is None:
        return None
    if len(rows) != (scored := max(length - 1 - (start or 0), 0)):
        raise invalid(
            f"`prompt_logprob_token_ids` has {len(rows)} rows. Send {scored}: one for each of the prompt's tokens "
            "after the one at `prompt_logprob_start`."
        )
    padded = len(rows) * max(map(len, rows), default=0)
    check_total(
        padded, "places in `prompt_logprob_token_ids`, with each row padded to the longest", MAX_PROMPT_LOGPROBS
    )
    return [[id for id in row if id != PADDING] for row in rows]
