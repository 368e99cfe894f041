"""A chat's thinking token budget, as the rule by which the sampler closes its reasoning."""

from functools import partial

import msgspec
from msgspec.structs import replace

from loramux.app.api.tool_parsers.formats import ReasoningMarks
from loramux.app.api.tool_parsers.turn import Turn
from loramux.app.common.errors import not_supported
from loramux.app.common.sampling_params import SamplingParams, ThinkingBudget, TokenRules
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer


async def add_thinking_budget(
    sampling: SamplingParams, turn: Turn, tokenizer: ModelTokenizer, vocab_size: int
) -> SamplingParams:
    """A budget that the reply cannot outrun adds no rule."""
    tokens, marks = turn.thinking_budget, turn.reasoning_marks
    if tokens is None or marks is None or tokens >= sampling.max_new_tokens:
        return sampling
    closer = tokenizer.backend.token_to_id(marks.closer)
    if closer is None or closer >= vocab_size:
        raise not_supported(
            f"This model's reasoning cannot be cut short, since {marks.closer} is not a single token of it. Let it "
            "reason, with no `thinking_token_budget` below `max_new_tokens`."
        )
    budget = ThinkingBudget(tokens, closer, await tokenizer.run(partial(_openers, marks, tokenizer)), marks.opened)
    rules = msgspec.msgpack.decode(sampling.rules, type=TokenRules) if sampling.rules else TokenRules()
    return replace(sampling, rules=msgspec.msgpack.encode(replace(rules, thinking_budget=budget)))


def _openers(marks: ReasoningMarks, tokenizer: ModelTokenizer) -> list[tuple[int, ...]]:
    """Each is tokenized after the closing mark, as some tokenizers put a space before the start of a text."""
    return [tuple(tokenizer.tokenize(marks.closer + text, special_tokens=False).ids[1:]) for text in marks.openers]
