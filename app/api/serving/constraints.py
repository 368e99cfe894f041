"""A request's JSON schema, regex or Lark grammar, as the engine takes it."""

from typing import Any, Literal

import msgspec

from loramux.app.api.serving.limits import check_grammar
from loramux.app.api.serving.request import GenerationRequest, invalid
from loramux.app.common.errors import Problem
from loramux.app.common.messages import Grammar
from loramux.app.common.settings import Settings
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

# Without a bound, a model that would rather not go on can write blanks until its tokens run out.
JSON_LAYOUT = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


async def resolve_grammar(
    request: GenerationRequest,
    input_ids: list[int],
    tokenizer: ModelTokenizer,
    vocab_size: int,
    prompts: int,
    settings: Settings,
) -> Grammar | None:
    """`prompts` are those of the whole batch."""
    options = request.options
    lark = request.grammar(tokenizer, input_ids) if callable(request.grammar) else request.grammar
    schema = None if options.json_schema is None else _schema_text(options.json_schema)
    texts: dict[Literal["json_schema", "regex", "lark"], str | None]
    texts = {"json_schema": schema, "regex": options.regex, "lark": lark}
    given = [(kind, text) for kind, text in texts.items() if text is not None]
    if not given:
        return None
    if len(given) > 1:
        raise invalid("Give only one of `json_schema`, `regex` and a grammar.")
    [(kind, text)] = given
    check_grammar(len(text.encode()), settings, prompts)
    eos_ids = tuple(
        sorted(id for id in tokenizer.eos_ids if 0 <= id < vocab_size and tokenizer.backend.id_to_token(id))
    )
    if not eos_ids:
        detail = "This model has no EOS token to end constrained output with. Name one in generation_config.json."
        raise Problem("not_supported", detail)
    return Grammar(kind, text, await tokenizer.tokenizer_file(), eos_ids)


def _schema_text(schema: dict[str, Any]) -> str:
    return msgspec.json.encode({"x-guidance": JSON_LAYOUT} | schema).decode()
