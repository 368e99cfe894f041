"""Chat messages, built from a protocol that sends a turn in several pieces."""

import base64
from typing import Any

from loramux.app.api.protocols.shared.conversation import CalledFunction, EarlierCall, ImagePart, Message, TextPart
from loramux.app.common.errors import invalid

SEAL = "loramux:"


class History:
    """Neighbours of one role become one message, since many templates want the roles to alternate.

    Many also refuse or drop a system message that is not the first, so a later one becomes the user's text.
    """

    def __init__(self) -> None:
        self.images: dict[str, str] = {}  # URLs in order, by their paths in the request
        self._messages: list[Message] = []
        self._reasoning: dict[int, list[str]] = {}  # by the message's index

    def messages(self) -> list[Message]:
        if not self._messages:
            raise invalid("The conversation is empty. Send at least one message.")
        for index, texts in self._reasoning.items():
            self._messages[index].reasoning_content = "\n".join(texts)
        return self._messages

    def begin(self, role: str) -> None:
        """Texts and images go to a message of this role from here on."""
        last = self._messages[-1].role if self._messages else "system"
        if role in ("system", "developer"):
            role = "system" if last == "system" else "user"
        if role != last or not self._messages:
            self._messages.append(Message(role, [], tool_calls=[]))

    def begin_result(self, call_id: str | None) -> None:
        self._messages.append(Message("tool", [], tool_call_id=call_id))

    def add_text(self, text: str) -> None:
        if text:
            self._add(TextPart(text))

    def add_image(self, url: str, path: str) -> None:
        if self._messages[-1].role == "assistant":
            raise invalid(f"`{path}` is an image in an assistant's message. Move it to a user's.")
        self.images[path] = url
        self._add(ImagePart(url))

    def add_reasoning(self, text: str) -> None:
        if text:
            self.begin("assistant")
            self._reasoning.setdefault(len(self._messages) - 1, []).append(text)

    def add_call(self, id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self.begin("assistant")
        calls = self._messages[-1].tool_calls
        assert calls is not None
        calls.append(EarlierCall(CalledFunction(name, arguments), id))

    def end_with_prefill(self) -> bool:
        """Whether the last message is the start of the reply. An assistant's with no text is none, and is dropped."""
        if not (self._messages and (last := self._messages[-1]).role == "assistant"):
            return False
        if last.tool_calls:
            raise invalid("The last message calls a tool. Follow it with a user's message that has the `tool_result`.")
        if not last.content:
            self._messages.pop()
            self._reasoning.pop(len(self._messages), None)
        return bool(last.content)

    def _add(self, part: TextPart | ImagePart) -> None:
        content = self._messages[-1].content
        assert isinstance(content, list)
        content.append(part)


def sealed(reasoning: str) -> str:
    """Reasoning as the opaque text that a client sends back with the turn. It is encoded, and not encrypted."""
    return SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(opaque: str | None, path: str) -> str:
    """Empty for what another server wrote, which only that server can read."""
    if not (opaque and opaque.startswith(SEAL)):
        return ""
    try:
        return base64.b64decode(opaque.removeprefix(SEAL), validate=True).decode()
    except ValueError:
        raise invalid(f"`{path}` is damaged. Send it back as it came, or leave it out.") from None
