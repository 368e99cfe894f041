"""Limits on a request. Much of it is copied for each of its prompts, so a small body can ask for a great deal."""

from collections.abc import Iterable

from loramux.app.api.serving.choice import Prompt
from loramux.app.api.serving.request import GenerationRequest, invalid
from loramux.app.common.messages import EngineSettings
from loramux.app.common.settings import Settings

MAX_NAMED_TOKENS = 2**20  # several vocabularies for one prompt, or 2,048 ids for each of 512
MAX_PROMPT_LOGPROBS = 2**22  # 20 alternatives at each of 128K tokens fit
MAX_STREAMED_LOGPROBS = 2**18  # of prompts: a stream's events are written on the event loop
MAX_GRAMMAR_COPIES = 64  # times --max-grammar-bytes: 128 KiB for each of 512 prompts


def check_limits(requests: list[GenerationRequest], settings: Settings) -> None:
    """All that can be refused before any adapter is loaded or any text is tokenized."""
    check_limit(sum(request.sequences for request in requests), "choices (`n`)", settings, "max_choices")
    named = 0
    for request in requests:
        options = request.options
        check_limit(len(request.adapters), "`adapters`", settings, "max_mixed_adapters")
        check_limit(len(options.stops), "`stop` strings", settings, "max_stop_strings")
        check_limit(options.top_logprobs or 0, "`top_logprobs`", settings, "max_top_logprobs")
        named += len(options.logit_bias or ()) + len(options.stop_token_ids or ())
    check_total(named, "ids in `logit_bias` and `stop_token_ids`", MAX_NAMED_TOKENS)


def check_prompt_logprobs(prompts: Iterable[Prompt], stream: bool = False) -> None:
    scored = (prompt for prompt in prompts if prompt.sampling.prompt_logprobs)
    total = sum(len(each.input_ids) * (1 + each.sampling.top_logprobs) for each in scored)
    what = "logprobs of prompts and their alternatives" + (" to stream" if stream else "")
    check_total(total, what, MAX_STREAMED_LOGPROBS if stream else MAX_PROMPT_LOGPROBS)


def check_grammar(size: int, settings: Settings, prompts: int = 1) -> None:
    what = "bytes of schema, regex or grammar"
    check_limit(size, what, settings, "max_grammar_bytes")
    check_total(size * prompts, what, MAX_GRAMMAR_COPIES * settings.max_grammar_bytes)


def check_echo(text: str, sequences: int | None, settings: Settings) -> None:
    """For a text that each choice repeats, and that can be far longer than the prompt which was made of it."""
    check_total(len(text) * (sequences or 1), "characters to repeat in the reply", settings.max_body_bytes)


def check_limit(count: int, what: str, settings: Settings | EngineSettings, setting: str) -> None:
    limit, flag = getattr(settings, setting), setting.replace("_", "-")
    if count > limit:
        raise invalid(
            f"The request asks for {count} {what}, and the limit is {limit}. Ask for fewer, or raise --{flag}."
        )


def check_total(total: int, what: str, limit: int) -> None:
    if total > limit:
        raise invalid(
            f"In all, the request has {total:,} {what}, and the limit is {limit:,}. "
            "Send fewer, or split it into several requests."
        )
