"""Refuses requests that the model cannot run."""

from itertools import pairwise

from loramux.app.common.messages import EngineRequest, Failure
from loramux.app.engine.runner.model_runner import ModelRunner


def check_request(request: EngineRequest, runner: ModelRunner) -> Failure | None:
    """The API has checked these too, but an index out of range on the device would end every request."""
    ids, config, max_context = request.input_ids, runner.config, runner.max_context
    logits_of = request.pooling.logits_of if request.pooling else ()
    if config.headless and (logits_of or not request.pooling):
        detail = "This model was saved without a head, so it only gives embeddings. Use /v1/embeddings."
        return Failure("not_supported", detail)
    if not 0 < len(ids) <= max_context - (request.sampling.max_new_tokens > 0):
        detail = f"The prompt has {len(ids)} tokens. With the reply, it must have 1 to {max_context}."
        return Failure("prompt_too_long" if ids else "empty_prompt", detail)
    vocab_size = min(request.vocab_size, runner.max_vocab_size if request.adapter else config.vocab_size)
    if min(ids) < 0 or max([max(ids), *logits_of]) >= vocab_size:
        return Failure("invalid_token", f"Token ids must be from 0 to {vocab_size - 1}.")
    if (vision := config.vision) and not request.images and (vision.token,) * 2 in pairwise(ids):
        detail = "The prompt has an image's tokens, which do not carry the image. Send it in `messages`."
        return Failure("invalid_request", detail)
    if config.placeholders and (found := config.placeholders.intersection(ids)):
        detail = f"Token {min(found)} stands for an image, audio or video, and only this model's text is served."
        return Failure("invalid_request", f"{detail} Remove it from the prompt.")
    return None
