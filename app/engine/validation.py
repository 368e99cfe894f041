"""Refuses requests that the model cannot run."""

from itertools import pairwise

from loramux.app.common.messages import EngineRequest, EngineSettings, Failure
from loramux.app.engine.runner.model_runner import ModelRunner
from loramux.app.engine.span import pages_for, window_reach


def check_request(request: EngineRequest, runner: ModelRunner, settings: EngineSettings) -> Failure | None:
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
    shown = {vision.token} if vision and request.images else set()
    if config.placeholders and (found := config.placeholders.intersection(ids) - shown):
        detail = f"Token {min(found)} stands for an image, audio or video, which the prompt does not carry."
        return Failure("invalid_request", f"{detail} Remove it from the prompt.")
    return _check_two_way(request, runner, settings)


def _check_two_way(request: EngineRequest, runner: ModelRunner, settings: EngineSettings) -> Failure | None:
    """Such an image runs in one step, beside any decoding rows, and holds a window's pages beside its own."""
    if not (tokens := max((image.tokens for image in request.images if image.two_way), default=0)):
        return None
    if (vision := runner.config.vision) and vision.most_tokens and tokens > vision.most_tokens:
        detail = f"An image takes {tokens} tokens, and this model's attention is reproduced for {vision.most_tokens}."
        return Failure("invalid_request", f"{detail} Lower the processor's max_soft_tokens, or --max-image-tokens.")
    budget, needed = runner.budget, tokens + settings.max_running - 1
    pages = min(pages_for(len(request.input_ids)), window_reach(budget.window) + pages_for(tokens))
    if needed > settings.max_step_tokens:
        cure = f"Raise --max-step-tokens to {needed}"
    elif budget.window and pages >= budget.window_pages:
        cure = "Raise --kv-memory"
    else:
        return None
    detail = f"This model reads an image's {tokens} tokens in one step, and the server has no room for that."
    return Failure("invalid_request", f"{detail} {cure}.")
