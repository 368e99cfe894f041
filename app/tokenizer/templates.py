"""Chat templates: where transformers finds them in a folder, and running them."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from jinja2 import TemplateSyntaxError
from msgspec import Struct
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from loramux.app.common.errors import Problem
from loramux.app.common.files import decode_file, text_of
from loramux.app.tokenizer.sandbox import Limits, Sandbox

DEFAULT_FILE, PROCESSORS_FILE, SETTINGS_FILE = "chat_template.jinja", "chat_template.json", "tokenizer_config.json"
NAMED_FILE = re.compile(r"additional_chat_templates/(.+)\.jinja")
CHARACTERS = 1 << 24
LIMITS = Limits(
    "template",
    2,
    1 << 30,
    f"The adapter's chat template takes over 2 s or 1 GiB on these messages, or writes over {CHARACTERS:,} "
    "characters. Send fewer messages, or register the adapter with a simpler template.",
)

Templates = str | dict[str, str]  # one, or several by name, such as `default` and `tool_use`
Job = dict[str, Any]  # the arguments of `render_jinja_template`


class _Named(Struct):
    name: str
    template: str


class _Holder(Struct):
    chat_template: str | dict[str, str] | list[_Named] | None = None


def read_templates(files: Mapping[str, bytes], base: Templates | None = None) -> Templates | None:
    """Those of the .jinja files, or else of tokenizer_config.json, or else of a processor's chat_template.json.

    A trainer that changes a processor's template leaves the tokenizer's as the `base`'s, so then the processor's wins.
    """
    if found := {name: _jinja(file, files[file]) for name, file in jinja_files(files).items()}:
        return _simplified(found)
    tokenizers, processors = (_held(file, files.get(file, b"{}")) for file in (SETTINGS_FILE, PROCESSORS_FILE))
    return processors if processors and tokenizers in (None, base) else tokenizers


def as_files(templates: Templates | None) -> dict[str, bytes]:
    """Files from which `read_templates` gives exactly these. A .jinja file would lose its carriage returns."""
    return {PROCESSORS_FILE: msgspec.json.encode(_Holder(templates))}


def jinja_files(files: Mapping[str, bytes]) -> dict[str, str]:
    """The file of each template that has one."""
    named = {match[1]: file for file in files if (match := NAMED_FILE.fullmatch(file))}
    return ({"default": DEFAULT_FILE} if DEFAULT_FILE in files else {}) | named


def by_name(templates: Templates | None) -> dict[str, str]:
    return {"default": templates} if isinstance(templates, str) else templates or {}


def _jinja(file: str, content: bytes) -> str:
    return re.sub(r"\r\n?", "\n", text_of(file, content))  # as transformers reads it


def _held(file: str, content: bytes) -> Templates | None:
    held = decode_file(file, content, _Holder).chat_template
    return _simplified({each.name: each.template for each in held} if isinstance(held, list) else held) or None


def _simplified(templates: Templates | None) -> Templates | None:
    return templates["default"] if isinstance(templates, dict) and set(templates) == {"default"} else templates


def choose_template(templates: Templates, tools: bool, name: object = None) -> str:
    """As transformers does: the one that is named, or `tool_use` for a chat with tools, or `default`."""
    named = by_name(templates)
    if name is None:
        name = "tool_use" if tools and "tool_use" in named else "default"
        if name not in named:
            detail = f"This model has no default chat template. Name one of {sorted(named)!r:.300} as `chat_template`"
            raise Problem("no_chat_template", f"{detail} in `chat_template_kwargs`.")
    if not isinstance(name, str) or name not in named:
        detail = f"`chat_template` may only name one of this model's templates: {sorted(named)!r:.300}."
        raise Problem("invalid_request", detail)
    return named[name]


def render(job: Job) -> str:
    """Here, and with no limit."""
    try:
        text: str = render_jinja_template(**job)[0][0]
        text.encode()  # an escape in the template can spell half a character, which no tokenizer takes
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and fails in any way on messages it does not expect
        cause = str(error)[:300].encode(errors="replace").decode()
        raise Problem("invalid_messages", f"The chat template refuses these messages: {cause}") from None
    return text


def render_confined(job: Job, sandbox: Sandbox) -> str:
    return sandbox.call(LIMITS, _render_within_limit, msgspec.json.encode(job))


def _render_within_limit(job: bytes) -> str:
    if len(text := render(msgspec.json.decode(job))) > CHARACTERS:
        raise LIMITS.exceeded()
    return text


def check_syntax(templates: dict[str, str]) -> None:
    """Raises ValueError unless each is Jinja. None of them is run."""
    for name, template in templates.items():
        try:
            _compile_jinja_template("").environment.parse(template)
        except TemplateSyntaxError as error:
            raise ValueError(f"the chat template {name!r} has an error on line {error.lineno}: {error}") from None
        except RecursionError:
            raise ValueError(f"the chat template {name!r} is nested too deeply") from None
