"""How a model writes reasoning and tool calls. Its chat template says, since that writes the earlier turns."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from msgspec import Struct

from loramux.app.text.codec import Codec


class Tool(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def properties(self) -> dict[str, Any]:
        properties = (self.parameters or {}).get("properties")
        return properties if isinstance(properties, dict) else {}


@dataclass(frozen=True)
class CallFormat:
    body: Literal["object", "array", "args", "xml", "gemma"]
    opener: str = ""
    closer: str = ""
    arguments_key: str = "arguments"


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    opened: bool = False  # by the prompt
    label: str = ""  # follows the opener, and is no part of the reasoning


QWEN = CallFormat("object", "<tool_call>", "</tool_call>")  # {"name": "f", "arguments": {…}}
QWEN_XML = CallFormat("xml", "<tool_call>", "</tool_call>")  # <function=f><parameter=x>1</parameter></function>
MISTRAL = CallFormat("array", "[TOOL_CALLS]")  # [{"name": "f", "arguments": {…}}, …]
MISTRAL_ARGS = CallFormat("args", "[TOOL_CALLS]")  # f[ARGS]{…}
GEMMA = CallFormat("gemma", "<|tool_call>", "<tool_call|>")  # call:f{x:1}
LLAMA = CallFormat("object", arguments_key="parameters")  # the whole turn is {"name": "f", "parameters": {…}}
PLAIN = CallFormat("object")  # for a call that is forced on a model with none of the above
ARGS, CALL_ID, PYTHON_TAG, QUOTE = "[ARGS]", "[CALL_ID]", "<|python_tag|>", '<|"|>'

SIGNS: dict[CallFormat | None, tuple[str, ...]] = {  # the first whose texts are all in the template
    QWEN_XML: ("<tool_call>", "<function=", "<parameter="),
    None: ("<tool_call>", "<arg_key>"),  # GLM's, which has Qwen's tags around another body
    QWEN: ("<tool_call>",),
    MISTRAL_ARGS: ("[TOOL_CALLS]", ARGS),
    MISTRAL: ("[TOOL_CALLS]",),
    GEMMA: (GEMMA.opener, QUOTE),
    LLAMA: ("<|start_header_id|>", '"parameters'),
}
THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", label="thought\n"),
)

# Some tokenizers have these as special tokens, which the text would leave out.
THINKING_MARKS = tuple(mark for each in THINKING for mark in (each.opener, each.closer))
CALL_MARKS = (QWEN.opener, QWEN.closer, MISTRAL.opener, ARGS, CALL_ID, GEMMA.opener, GEMMA.closer, QUOTE)


def template_of(codec: Codec, tools: bool) -> str:
    """A model can have several by name, of which transformers picks this one."""
    template = codec.chat_template or ""
    if isinstance(template, dict):
        template = (tools and template.get("tool_use")) or template.get("default", "")
    return str(template)


def call_format(template: str) -> CallFormat | None:
    return next((format for format, signs in SIGNS.items() if all(sign in template for sign in signs)), None)


def thinking(template: str, codec: Codec, prompt_ids: list[int]) -> Thinking | None:
    """None if the model does not reason, or if the prompt has closed its reasoning to turn that off."""
    for each in THINKING:
        if each.opener in template or each.closer in template:
            end = codec.tokenizer.decode(prompt_ids[-16:], False).rstrip()
            opened = end.endswith(f"{each.opener}{each.label}".rstrip())
            return None if end.endswith(each.closer) else replace(each, opened=opened)
    return None


def branches(schema: dict[str, Any]) -> list[Any]:
    found = schema.get("anyOf") or schema.get("oneOf")
    return found if isinstance(found, list) else []


def takes_text(schema: Any) -> bool:
    """Whether the XML format writes this parameter's value bare. Other values are JSON."""
    if not isinstance(schema, dict):
        return False
    if alternatives := branches(schema):
        return any(map(takes_text, alternatives))
    types, choices = schema.get("type"), schema.get("enum")
    if types is None and isinstance(choices, list):
        return any(isinstance(choice, str) for choice in choices)
    return "string" in (types if isinstance(types, list) else [types])
