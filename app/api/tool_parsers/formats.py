"""How a model writes reasoning and tool calls. Its chat template says, since that writes the earlier turns."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import Struct, field

from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from loramux.app.tokenizer.templates import choose_template


class Tool(Struct, forbid_unknown_fields=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    returns: dict[str, Any] | None = field(name="return", default=None)  # from transformers' `get_json_schema`
    strict: bool | None = None


@dataclass(frozen=True)
class Tags:
    """What stands around the parts of a call that is written as XML. White space between them is optional."""

    name: tuple[str, str]
    key: tuple[str, str]
    value: tuple[str, str]
    end: str = ""
    padding: str = ""  # on each side of a value


@dataclass(frozen=True)
class CallFormat:
    body: Literal["object", "array", "args", "xml", "gemma", "deepseek", "line"]
    opener: str = ""
    closer: str = ""
    arguments_key: str = "arguments"
    tags: Tags | None = None
    fenced: bool = False  # DeepSeek's, before V3.1
    unmarked: bool = False  # a turn that is only the calls' JSON counts too, as the model often leaves its marks out


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    opened: bool = False  # by the prompt
    label: str = ""  # follows the opener, and is no part of the reasoning


@dataclass(frozen=True)
class ReasoningMarks:
    """The ways in which a turn opens its reasoning, in any format, and the one in which it closes it."""

    openers: tuple[str, ...]
    closer: str
    opened: bool  # by the prompt


FUNCTION_TAGS = Tags(("<function=", ">"), ("<parameter=", ">"), ("", "</parameter>"), "</function>", "\n")
ARG_TAGS = Tags(("", ""), ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>"))
ARGS, CALL_ID, PYTHON_TAG, QUOTE = "[ARGS]", "[CALL_ID]", "<|python_tag|>", '<|"|>'
CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")  # DeepSeek's bars and underscores are not ASCII's
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)

QWEN = CallFormat("object", "<tool_call>", "</tool_call>")  # {"name": "f", "arguments": {…}}
QWEN_XML = CallFormat("xml", QWEN.opener, QWEN.closer, tags=FUNCTION_TAGS)  # <function=f><parameter=x>1</parameter>…
GLM_XML = CallFormat("xml", QWEN.opener, QWEN.closer, tags=ARG_TAGS)  # f<arg_key>x</arg_key><arg_value>1</arg_value>
GLM = CallFormat("line", "<|assistant|>")  # f, a newline and {…}. The prompt has the first call's opener
MISTRAL = CallFormat("array", "[TOOL_CALLS]")  # [{"name": "f", "arguments": {…}}, …]
MISTRAL_ARGS = CallFormat("args", "[TOOL_CALLS]")  # f[ARGS]{…}
GRANITE = CallFormat("array", "<|tool_call|>", unmarked=True)
PHI = CallFormat("array", "<|tool_call|>", "<|/tool_call|>", unmarked=True)
GEMMA = CallFormat("gemma", "<|tool_call>", "<tool_call|>")  # call:f{x:1}
DEEPSEEK = CallFormat("deepseek", CALLS_BEGIN, CALLS_END)  # CALL_BEGIN f SEPARATOR {…} CALL_END, for each
DEEPSEEK_FENCED = replace(DEEPSEEK, fenced=True)  # CALL_BEGIN function SEPARATOR f ```json {…} ``` CALL_END
LLAMA = CallFormat("object", arguments_key="parameters", unmarked=True)  # {"name": "f", "parameters": {…}}
TAUGHT = replace(QWEN, unmarked=True)  # by the prompt, to a model whose template knows nothing of tools
PLAIN = CallFormat("object", unmarked=True)  # for a call that is forced on a model whose own format is not known

SIGNS = {  # the first whose texts are all in the template
    QWEN_XML: ("<tool_call>", "<function=", "<parameter="),
    GLM_XML: ("<tool_call>", "<arg_key>"),
    QWEN: ("<tool_call>",),
    MISTRAL_ARGS: ("[TOOL_CALLS]", ARGS),
    MISTRAL: ("[TOOL_CALLS]",),
    GEMMA: (GEMMA.opener, QUOTE),
    LLAMA: ("<|start_header_id|>", '"parameters'),
    DEEPSEEK_FENCED: (CALL_BEGIN, "```json"),
    DEEPSEEK: (CALL_BEGIN,),
    PHI: ("<|tool|>", "<|/tool|>"),
    GRANITE: ("<|start_of_role|>", GRANITE.opener),
    GLM: ("[gMASK]", "metadata"),
}
THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", label="thought\n"),
)

# Some tokenizers have these as special tokens, which the text would leave out.
THINKING_MARKS = tuple(mark for each in THINKING for mark in (each.opener, each.closer))
INNER_MARKS = {
    "args": (ARGS, CALL_ID),
    "gemma": (QUOTE,),
    "deepseek": (CALL_BEGIN, SEPARATOR, CALL_END),
    "xml": (*ARG_TAGS.key, *ARG_TAGS.value),
}


def call_marks(format: CallFormat) -> tuple[str, ...]:
    return tuple(filter(None, (format.opener, format.closer, *INNER_MARKS.get(format.body, ()))))


def template_of(tokenizer: ModelTokenizer, chat: Chat) -> str:
    """The one that renders this chat, of the several that a model can have."""
    name = chat.template_kwargs.get("chat_template")
    return choose_template(tokenizer.chat_template, bool(chat.tools), name) if tokenizer.chat_template else ""


def call_format(template: str) -> CallFormat | None:
    """None if the template has a way with tools that is none of these."""
    known = (format for format, signs in SIGNS.items() if all(sign in template for sign in signs))
    return next(known, None if "tools" in template else TAUGHT)


def thinking(template: str, tokenizer: ModelTokenizer, prompt_ids: list[int]) -> Thinking | None:
    """None if the model does not reason, or if the prompt has closed its reasoning to turn that off."""
    for each in THINKING:
        if each.opener in template or each.closer in template:
            end = tokenizer.backend.decode(prompt_ids[-16:], False).rstrip()
            opened = end.endswith(f"{each.opener}{each.label}".rstrip())
            return None if end.endswith(each.closer) else replace(each, opened=opened)
    return None
