"""Limits on a request. Much of it is copied for each of its prompts, so a small body can ask for a great deal."""

from loramux.app.common.errors import invalid
from loramux.app.common.messages import EngineSettings
from loramux.app.common.settings import Settings

MAX_GRAMMAR_COPIES = 64  # times --max-grammar-bytes: 128 KiB for each of 512 prompts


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


def check_ids(ids: list[int], what: str, vocab_size: int) -> None:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        wrong = next(id for id in ids if not 0 <= id < vocab_size)
        raise invalid(f"{what} has the token id {wrong}, and this model's ids run from 0 to {vocab_size - 1}.")
