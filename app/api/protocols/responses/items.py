"""The items of `input`, and the chat that they make."""

from typing import Literal

from msgspec import Struct, field

from loramux.app.api.protocols.bridge.history import History, unsealed
from loramux.app.api.protocols.responses.tools import qualified
from loramux.app.api.protocols.shared.conversation import Part
from loramux.app.api.protocols.shared.fields import Ignored, Unsupported, refuse_unsupported
from loramux.app.common.errors import Problem, invalid, not_supported


class InputPart(Part):
    """A text, or an image."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "input_image"]
    text: str | None = None
    image_url: str | None = None
    detail: Ignored = None
    annotations: Ignored = None  # clients send a reply back with all that it had, and what they added to it
    logprobs: Ignored = None
    parsed: Ignored = None
    file_id: Unsupported = None


class InputItem(Struct, forbid_unknown_fields=True):
    """The fields of every kind are here, because a message may leave its `type` out."""

    type: Literal["message", "reasoning", "function_call", "function_call_output", "item_reference"] | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    output: str | list[InputPart] | None = None
    id: Ignored = None
    status: Ignored = None
    phase: Ignored = None
    caller: Ignored = None
    parsed_arguments: Ignored = None
    is_async: Ignored = field(name="async", default=None)
    async_: Ignored = None  # the same, as pydantic's `model_dump` spells it


NEEDS = {
    "message": "`role` and `content`",
    "function_call": "`call_id`, `name` and `arguments`",
    "function_call_output": "`output`",
}


def needs_storage(what: str) -> Problem:
    return not_supported(
        f"{what} is not supported, as this server stores no responses or conversations. "
        "Send the whole conversation in `input`, with the `output` of each earlier response."
    )


def history_of(instructions: str | None, input: str | list[InputItem]) -> History:
    history = History()
    if instructions:
        history.begin("system")
        history.add_text(instructions)
    for n, item in enumerate([InputItem(role="user", content=input)] if isinstance(input, str) else input):
        add_item(history, item, f"input[{n}]")
    return history


def add_item(history: History, item: InputItem, path: str) -> None:
    match item:
        case InputItem(type="message" | None, role=str(role), content=str() | list() as content):
            history.begin(role)
            add_content(history, content, f"{path}.content")
        case InputItem(type="reasoning"):
            texts = text_in(item.content) or unsealed(item.encrypted_content, f"{path}.encrypted_content")
            history.add_reasoning(texts or text_in(item.summary))
        case InputItem(type="function_call", call_id=str(id), name=str(name), arguments=str(arguments)):
            history.add_call(id, qualified(item.namespace, name), arguments)
        case InputItem(type="function_call_output", output=str() | list() as output):
            history.begin_result(item.call_id)
            add_content(history, output, f"{path}.output")
        case InputItem(type="item_reference") | InputItem(type=None, role=None, id=str()):
            raise needs_storage(f"`{path}`, an `item_reference`,")
        case _:
            raise invalid(f"`{path}` is a {item.type or 'message'}, and needs {NEEDS[item.type or 'message']}.")


def add_content(history: History, content: str | list[InputPart], path: str) -> None:
    if isinstance(content, str):
        return history.add_text(content)
    for n, part in enumerate(content):
        refuse_unsupported(part, f"{path}[{n}].")
        needed, value = ("image_url", part.image_url) if part.type == "input_image" else ("text", part.text)
        if value is None:
            raise invalid(f"`{path}[{n}]` is of type {part.type!r}, and needs `{needed}`.")
        if part.type == "input_image":
            history.add_image(value, f"{path}[{n}]")
        else:
            history.add_text(value)


def text_in(content: str | list[InputPart] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or [] if part.text)
