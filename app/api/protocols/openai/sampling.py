"""The fields that chat and completions share."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from loramux.app.api.limits import check_grammar
from loramux.app.api.protocols.openai.models import Named
from loramux.app.api.protocols.shared.fields import (
    Ignored,
    Salt,
    Unsupported,
    json_object,
    options_of,
    refuse_unsupported,
)
from loramux.app.api.protocols.shared.response_format import ResponseFormat, Schema
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.request import Options
from loramux.app.api.tool_parsers.grammar import Constraint
from loramux.app.common.errors import invalid
from loramux.app.common.settings import Settings

Alternatives = Annotated[list[str], Meta(min_length=1)]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Ignored = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Schema | None = None
    regex: str | None = None
    choice: Alternatives | None = None
    json_object: bool | None = None
    grammar: Unsupported = None
    structural_tag: Unsupported = None
    whitespace_pattern: Unsupported = None
    disable_any_whitespace: Unsupported = False
    disable_additional_properties: Unsupported = False


class Sampled(Named, kw_only=True):
    max_tokens: fields.Count | None = None
    temperature: fields.Temperature | None = None
    top_p: fields.MinP | None = None  # 0 is greedy
    presence_penalty: fields.Penalty | None = None
    frequency_penalty: fields.Penalty | None = None
    logit_bias: dict[int, fields.Bias] | None = None
    seed: int | None = None
    n: fields.Choices | None = None
    stop: fields.Stop | list[fields.Stop] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    # vLLM's, SGLang's and LoRAX's
    min_tokens: fields.Count | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: fields.MinP | None = None
    repetition_penalty: fields.RepetitionPenalty | None = None
    stop_token_ids: list[int] | None = None
    allowed_token_ids: fields.AllowedIds | None = None
    bad_words: fields.BadWords | None = None
    logprob_token_ids: fields.NamedIds | None = None
    ignore_eos: bool | None = None
    ignore_eos_token: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    no_stop_trim: bool | None = None
    prompt_logprobs: fields.Count | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_routed_experts: bool | None = None
    routed_experts_prompt_start: fields.RoutedStart | None = None
    routed_experts_start_len: fields.RoutedStart | None = None
    cache_salt: Salt | None = None
    extra_key: Salt | None = None
    request_id: Any = None
    rid: Any = None
    priority: fields.Priority | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Alternatives | None = None
    json_schema: Schema | None = None
    regex: str | None = None

    routing_key: Ignored = None
    stream_interval: Ignored = None
    spaces_between_special_tokens: Ignored = None  # without effect on fast tokenizers, in those servers too
    use_beam_search: Unsupported = False
    length_penalty: Unsupported = 1
    guided_grammar: Unsupported = None
    ebnf: Unsupported = None
    stop_regex: Unsupported = None

    def options(self, max_tokens: int | None, top_logprobs: int | None, settings: Settings) -> Options:
        """`top_logprobs` is None for no logprobs at all."""
        refuse_unsupported(self)
        if self.logprob_token_ids and top_logprobs is None:
            raise invalid("`logprob_token_ids` needs `logprobs`. Set that too.")
        constraint = self._constraint(settings)
        unasked = settings.engine.enable_return_routed_experts and not self.stream  # as in vLLM
        return options_of(
            self,
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos or self.ignore_eos_token,
            logprobs=top_logprobs is not None,
            prompt_logprobs=self.prompt_logprobs is not None,
            top_logprobs=max(top_logprobs or 0, self.prompt_logprobs or 0),
            json_schema=constraint.json_schema,
            regex=constraint.regex,
            routed_experts=unasked if self.return_routed_experts is None else self.return_routed_experts,
            routed_experts_prompt_start=self.routed_experts_prompt_start or self.routed_experts_start_len,
            cache_salt=repr((self.cache_salt, self.extra_key)) if self.extra_key else self.cache_salt,
        )

    def _constraint(self, settings: Settings) -> Constraint:
        """The constraint on the output, in whichever server's spelling."""
        outputs = self.structured_outputs or StructuredOutputs()
        refuse_unsupported(outputs, "structured_outputs.")
        schemas = {
            "structured_outputs.json": outputs.json,
            "structured_outputs.json_object": {"type": "object"} if outputs.json_object else None,
            "guided_json": self.guided_json,
            "json_schema": self.json_schema,
        }
        patterns = {
            "structured_outputs.regex": outputs.regex,
            "structured_outputs.choice": one_of(outputs.choice, settings),
            "guided_regex": self.guided_regex,
            "guided_choice": one_of(self.guided_choice, settings),
            "regex": self.regex,
        }
        found = {name: Constraint(json_object(s, name, settings)) for name, s in schemas.items() if s is not None}
        found |= {name: Constraint(regex=pattern) for name, pattern in patterns.items() if pattern is not None}
        if self.response_format and (answer := self.response_format.constraint("response_format", settings)):
            found["response_format"] = answer
        if len(found) > 1:
            raise invalid(f"`{'` and `'.join(found)}` each constrain the output. Give one of them.")
        return next(iter(found.values()), Constraint())


ESCAPES = {ord(char): f"\\{char}" for char in "\\.+*?()|[]{}^$"}


def one_of(choices: list[str] | None, settings: Settings) -> str | None:
    if choices is None:
        return None
    check_grammar(sum(map(len, choices)) + len(choices) - 1, settings)
    return "|".join(choice.translate(ESCAPES) for choice in choices)
