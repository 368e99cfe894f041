"""The reply of POST /v1/messages, whole or as events."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from loramux.app.api.http.writer import encode
from loramux.app.api.protocols.anthropic.body import MessagesBody
from loramux.app.api.protocols.anthropic.errors import error_body
from loramux.app.api.protocols.bridge.blocks import Block
from loramux.app.api.protocols.bridge.history import sealed
from loramux.app.api.protocols.bridge.writer import BlockWriter, Events
from loramux.app.api.protocols.native import AdapterVersion, adapter_version
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation
from loramux.app.api.tool_parsers.parser import BAD_JSON
from loramux.app.common.errors import Problem

PING_TOKENS = 32  # that give no event. Clients give up on a stream that stays silent

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ThinkingDetails(Struct):
    thinking_tokens: int


class MessageUsage(Struct, kw_only=True):
    input_tokens: int  # those that were not cached
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int
    output_tokens_details: ThinkingDetails


class MessageReply(Struct, kw_only=True):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    adapter: AdapterVersion | None
    content: list[TextBlock | ThinkingBlock | ToolUseBlock] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessageUsage


class MessagesWriter(BlockWriter):
    """A call's input must be an object, so it is sent once it is whole, unless its tool asks for it as it comes."""

    def __init__(self, generation: Generation, body: MessagesBody, base: str) -> None:
        thinking = body.thinking
        super().__init__(generation, error_body, keeps_reasoning=bool(thinking and thinking.type != "disabled"))
        self._body, self._model = body, body.model or base
        self._omits = bool(thinking and thinking.display == "omitted")
        self._eager = {tool.name for tool in body.tools or [] if tool.eager_input_streaming}
        self._spoke_at = 0

    def events(self, choice: Choice) -> list[bytes]:
        events = super().events(choice)
        if not events and self._reader.position - self._spoke_at >= PING_TOKENS:
            events = [self._event("ping")]
        if events:
            self._spoke_at = self._reader.position
        return events

    def failure(self, problem: Problem) -> bytes:
        return self._event("error", error=error_body(problem).error)

    def ending(self) -> list[bytes]:
        if self.generation.problem:
            return []
        reason, sequence = self._stop()
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        return [self._event("message_delta", delta=delta, usage=self._usage()), self._event("message_stop")]

    def _reply(self) -> MessageReply:
        message = self._message()
        message.content = [self._content(block) for block in self._reader.blocks]
        message.stop_reason, message.stop_sequence = self._stop()
        return message

    def _start(self) -> Events:
        yield self._event("message_start", message=self._message())

    def _open(self, block: Block) -> Events:
        empty = {"text": TextBlock(""), "reasoning": ThinkingBlock("", "")}
        content = empty.get(block.kind) or ToolUseBlock(block.call_id, block.name, {})
        yield self._event("content_block_start", index=block.index, content_block=content)

    def _extend(self, block: Block, text: str) -> Events:
        if block.kind == "text":
            yield self._delta(block, "text_delta", text=text)
        elif block.kind == "reasoning" and not self._omits:
            yield self._delta(block, "thinking_delta", thinking=text)
        elif block.kind == "call" and block.name in self._eager:
            yield self._delta(block, "input_json_delta", partial_json=text)

    def _close(self, block: Block) -> Events:
        content = self._content(block)
        if isinstance(content, ThinkingBlock):
            yield self._delta(block, "signature_delta", signature=content.signature)
        elif isinstance(content, ToolUseBlock) and block.name not in self._eager:
            yield self._delta(block, "input_json_delta", partial_json=encode(content.input).decode())
        yield self._event("content_block_stop", index=block.index)

    def _delta(self, block: Block, type: str, **fields: str) -> bytes:
        return self._event("content_block_delta", index=block.index, delta={"type": type, **fields})

    def _content(self, block: Block) -> TextBlock | ThinkingBlock | ToolUseBlock:
        text = block.text
        if block.kind == "text":
            return TextBlock(text)
        if block.kind == "reasoning":  # clients drop a block that has no signature
            return ThinkingBlock("", sealed(text)) if self._omits else ThinkingBlock(text, sealed(""))
        try:
            input = msgspec.json.decode(text, type=dict[str, Any])
        except BAD_JSON:
            input = {"invalid_json": text}  # as a chat's template gets such arguments
        return ToolUseBlock(block.call_id, block.name, input)

    def _message(self) -> MessageReply:
        adapter = adapter_version(self._choice.prompt)
        return MessageReply(id=f"msg_{self.generation.id}", model=self._model, adapter=adapter, usage=self._usage())

    def _usage(self) -> MessageUsage:
        choice = self._choice
        return MessageUsage(
            input_tokens=len(choice.prompt.input_ids) - choice.cached_tokens,
            cache_read_input_tokens=choice.cached_tokens,
            output_tokens=self._reader.position,
            output_tokens_details=ThinkingDetails(self._reader.reasoning_tokens),
        )

    def _stop(self) -> tuple[StopReason, str | None]:
        choice = self._choice
        if choice.finish == "length":
            return "max_tokens" if len(choice.ids) >= self._body.max_tokens else "model_context_window_exceeded", None
        if any(block.kind == "call" for block in self._reader.blocks) and not self._reader.cut_short:
            return "tool_use", None
        if isinstance(choice.matched, str) and choice.matched in (self._body.stop_sequences or []):
            return "stop_sequence", choice.matched
        return "end_turn", None
