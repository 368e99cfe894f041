"""The tokens of an input to embed, and its pooling with the model's defaults filled in.

A model that sentence-transformers saved gets what its `encode()` does. Any other gets its last token's state.
"""

from msgspec.structs import replace

from loramux.app.api.serving.pooling import PoolingParams
from loramux.app.api.serving.pooling_input import InputEncoder
from loramux.app.common.errors import invalid, not_supported
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from loramux.app.tokenizer.sentence_model import SentenceModel


def prepare_embedding(
    input: str | list[int] | Chat, asked: PoolingParams, special: bool, tokenizer: ModelTokenizer, max_context: int
) -> tuple[list[int], PoolingParams]:
    """This blocks. Token ids are taken as they are, with no prompt or template."""
    model = _sentence_model(tokenizer, asked)
    width = model.width if model else tokenizer.model_hidden_size
    if asked.dimensions is not None and not 0 < asked.dimensions <= width:
        raise invalid(
            f"`dimensions` is {asked.dimensions}, and this model's embeddings have {width}. Give 1 to {width}."
        )
    encoder = InputEncoder(asked, model.input if model else None, special, tokenizer, max_context)
    start = 0
    if isinstance(input, list):
        ids = encoder.text(input)
    elif isinstance(input, Chat):
        if model and not model.input.message_format:
            raise invalid("sentence-transformers saved this model to take plain texts. Send `input`.")
        ids = encoder.chat(input)
    elif model and model.input.message_format:
        ids = encoder.chat(Chat([{"role": "user", "content": input}], add_generation_prompt=False))
    else:
        ids = encoder.text(encoder.prompt + input)
        if model and encoder.prompt and not model.include_prompt and (own := encoder.text(encoder.prompt)):
            start = len(own) - (own[-1] in tokenizer.settings.special_token_ids)
            if start >= len(ids):
                raise invalid("The text adds no token to the model's prompt, which its pooling leaves out. Send more.")
    if model is None:
        return ids, replace(asked, method=asked.method or "last", use_activation=asked.use_activation is not False)
    return ids, _with_defaults(asked, model, start)


def _sentence_model(tokenizer: ModelTokenizer, asked: PoolingParams) -> SentenceModel | None:
    model = tokenizer.sentence_model
    if isinstance(model, ValueError) and asked.method is None:
        detail = f"The base's sentence-transformers modules cannot be run: {model}."
        raise not_supported(f"{detail} Give `pooling` on /v1/embeddings to do without them.")
    return model if isinstance(model, SentenceModel) else None


def _with_defaults(asked: PoolingParams, model: SentenceModel, start: int) -> PoolingParams:
    """The saved `truncate_dim` cuts a vector after its Normalize module, so the result is shorter than 1."""
    return replace(
        asked,
        method=asked.method or ("last" if model.pooling_mode == "lasttoken" else "mean"),
        use_activation=model.normalizes if asked.use_activation is None else asked.use_activation,
        dimensions=asked.dimensions or (model.truncate_dim if asked.use_activation else None),
        start=start,
        by_root=asked.method is None and model.pooling_mode == "mean_sqrt_len_tokens",
        layers=model.layers,
        truncate_dim=None if asked.dimensions else model.truncate_dim,
    )
