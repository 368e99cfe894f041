"""The tokens of a text to embed, and its pooling with the model's defaults filled in.

A model that sentence-transformers saved gets what its `encode()` does. Any other gets its last token's state.
"""

import math
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from loramux.app.api.serving.pooling import PoolingParams
from loramux.app.api.serving.truncation import Truncation
from loramux.app.common.errors import invalid, not_supported
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from loramux.app.tokenizer.sentence_model import SentenceModel

FILLERS = "0", "1 2 3 4"  # what a template writes after both is what it writes after any text


def prepare_embedding(
    input: str | list[int], asked: PoolingParams, special_tokens: bool, tokenizer: ModelTokenizer, max_context: int
) -> tuple[list[int], PoolingParams]:
    """This blocks. Token ids are taken as they are, with no prompt or template."""
    model = _sentence_model(tokenizer, asked)
    width = model.width if model else tokenizer.model_hidden_size
    if asked.dimensions is not None and not 0 < asked.dimensions <= width:
        raise invalid(
            f"`dimensions` is {asked.dimensions}, and this model's embeddings have {width}. Give 1 to {width}."
        )
    prompt = _prompt(model, asked.prompt_name)
    count, side = asked.max_tokens, asked.truncation_side
    if model and isinstance(input, str):
        saved = model.max_length or tokenizer.settings.max_length
        count = min(saved, max_context if count == -1 else saved if count is None else count)
        side = side or tokenizer.settings.truncation_side

    def tokenize(text: str | list[int], special: bool) -> list[int]:
        if count is None:
            return text if isinstance(text, list) else tokenizer.encode(text, max_context, special)
        return Truncation(count, "left" if side == "left" else "right").encode(text, special, tokenizer, max_context)

    start = 0
    if isinstance(input, list):
        ids = tokenize(input, special_tokens)
    elif model and model.message_format:
        ids = tokenize(_as_chat(input, prompt, model, tokenizer), False)
        if len(ids) == count:  # it was cut, and still ends as the template ends
            ending = _ending(
                lambda text: tokenizer.encode(_as_chat(text, prompt, model, tokenizer), max_context, False)
            )
            ids = (ids[: max(0, len(ids) - len(ending))] + ending)[-len(ids) :]
    else:
        ids = tokenize(prompt + input, special_tokens)
        if model and prompt and not model.include_prompt and (own := tokenize(prompt, special_tokens)):
            start = len(own) - (own[-1] in tokenizer.settings.special_token_ids)
            if start >= len(ids):
                raise invalid("The text adds no token to the model's prompt, which its pooling leaves out. Send more.")
    if model is None:
        return ids, replace(asked, method=asked.method or "last", normalize=asked.normalize is not False)
    return ids, _with_defaults(asked, model, start, len(ids))


def _sentence_model(tokenizer: ModelTokenizer, asked: PoolingParams) -> SentenceModel | None:
    if not isinstance(tokenizer.sentence_model, ValueError):
        return tokenizer.sentence_model
    if asked.method is None:
        detail = f"The base's sentence-transformers modules cannot be run: {tokenizer.sentence_model}."
        raise not_supported(f"{detail} Give `pooling` on /v1/embeddings to do without them.")
    return None


def _prompt(model: SentenceModel | None, name: str | None) -> str:
    if name is None:
        return model.default_prompt if model else ""
    if model is None or name not in model.prompts:
        names = f"{sorted(model.prompts)!r:.300}" if model else "none"
        raise invalid(f"`prompt_name` must name one of this model's saved prompts, and it has {names}.")
    return model.prompts[name]


def _as_chat(text: str, prompt: str, model: SentenceModel, tokenizer: ModelTokenizer) -> str:
    def message(role: str, content: str) -> dict[str, Any]:
        flat = model.message_format == "flat"
        return {"role": role, "content": content if flat else [{"type": "text", "text": content}]}

    messages = [message("system", prompt)] * bool(prompt) + [message("user", text)]
    return tokenizer.render(Chat(messages, add_generation_prompt=model.add_generation_prompt))


def _ending(chat_ids: Callable[[str], list[int]]) -> list[int]:
    short, long = map(chat_ids, FILLERS)
    shared = [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(short[::-1], long[::-1], strict=False))]
    return shared[::-1] if len(shared) < min(len(short), len(long)) else []


def _with_defaults(asked: PoolingParams, model: SentenceModel, start: int, length: int) -> PoolingParams:
    """The saved `truncate_dim` cuts a vector after its Normalize module, so the result is shorter than 1."""
    by_root = asked.method is None and model.pooling_mode == "mean_sqrt_len_tokens"
    return replace(
        asked,
        method=asked.method or ("last" if model.pooling_mode == "lasttoken" else "mean"),
        normalize=model.normalizes if asked.normalize is None else asked.normalize,
        dimensions=asked.dimensions or (model.truncate_dim if asked.normalize else None),
        start=start,
        scale=math.sqrt(length - start) if by_root else 1.0,
        layers=model.layers,
        truncate_dim=None if asked.dimensions else model.truncate_dim,
    )
