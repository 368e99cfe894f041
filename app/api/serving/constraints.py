"""A request's JSON schema, regex or Lark grammar, as the engine takes it."""

from typing import Literal

import msgspec

from loramux.app.api.limits import check_grammar
from loramux.app.api.serving.request import Options
from loramux.app.api.tool_parsers.grammar import JSON_LAYOUT
from loramux.app.api.tool_parsers.turn import Turn
from loramux.app.common.errors import invalid, not_supported
from loramux.app.common.messages import Grammar
from loramux.app.common.settings import Settings
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer


async def resolve_grammar(
    options: Options, turn: Turn | None, tokenizer: ModelTokenizer, vocab_size: int, prompts: int, settings: Settings
) -> Grammar | None:
    """`prompts` are those of the whole batch. A turn's grammar has the schema or the regex inside it."""
    kind: Literal["json_schema", "regex", "lark"]
    if options.json_schema is not None and options.regex is not None:
        raise invalid("Give only one of `json_schema` and `regex`.")
    if turn and turn.grammar:
        kind, text = "lark", turn.grammar
    elif options.json_schema is not None:
        kind, text = "json_schema", msgspec.json.encode({"x-guidance": JSON_LAYOUT} | options.json_schema).decode()
    elif options.regex is not None:
        kind, text = "regex", options.regex
    else:
        return None
    check_grammar(len(text.encode()), settings, prompts)
    eos_ids = tuple(
        sorted(id for id in tokenizer.eos_ids if 0 <= id < vocab_size and tokenizer.backend.id_to_token(id))
    )
    if not eos_ids:
        detail = "This model has no EOS token to end constrained output with. Name one in generation_config.json."
        raise not_supported(detail)
    return Grammar(kind, text, await tokenizer.tokenizer_file(), eos_ids, not tokenizer.has_own_tokenizer)
