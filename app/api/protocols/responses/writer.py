"""The reply of POST /v1/responses, whole or as numbered events."""

import time
from functools import partial
from itertools import count
from typing import Any

from msgspec import UNSET

from loramux.app.api.http.errors import status_of
from loramux.app.api.protocols.bridge.blocks import Block
from loramux.app.api.protocols.bridge.history import sealed
from loramux.app.api.protocols.bridge.writer import BlockWriter, Events
from loramux.app.api.protocols.native import adapter_version
from loramux.app.api.protocols.openai.chat_writer import TokenLogprob, token_logprob
from loramux.app.api.protocols.responses import reply
from loramux.app.api.protocols.responses.body import AnyText, ResponsesBody, TextConfig
from loramux.app.api.protocols.responses.errors import error_body
from loramux.app.api.protocols.responses.tools import functions, qualified
from loramux.app.api.protocols.shared.tokens import token_name
from loramux.app.api.serving.generation import Generation
from loramux.app.common.errors import Problem

ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
EVENTS = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}
Item = reply.MessageItem | reply.ReasoningItem | reply.CallItem


class ResponsesWriter(BlockWriter):
    """Each block is an output item."""

    def __init__(self, generation: Generation, body: ResponsesBody, base: str) -> None:
        super().__init__(generation, error_body)
        self._body, self._numbers = body, count()
        self._logprobs: dict[Block, list[TokenLogprob]] = {}
        self._namespaced = {
            qualified(namespace.name, function.name): (function.name, namespace.name)
            for namespace, function in functions(body.tools or [])
            if namespace
        }
        prompt = self._choice.prompt
        self._response = reply.ResponseObject(
            id=f"resp_{generation.id}",
            created_at=int(time.time()),
            model=body.model or base,
            adapter=adapter_version(prompt),
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            temperature=prompt.sampling.temperature,
            top_p=prompt.sampling.top_p,
            top_logprobs=body.top_logprobs or 0,
            tools=body.tools or [],
            tool_choice=body.tool_choice or "auto",
            parallel_tool_calls=body.parallel_tool_calls is not False,
            reasoning={"effort": body.reasoning.effort if body.reasoning else None, "summary": None},
            text=TextConfig((body.text.format if body.text else None) or AnyText()),
            metadata=body.metadata or {},
        )

    def failure(self, problem: Problem) -> bytes:
        """OpenAI's client raises only for an event that has `error`, and the event's own type has the other fields."""
        error, status = error_body(problem).error, status_of(problem)
        self._response.error = reply.ResponseFailure(
            "rate_limit_exceeded" if status == 429 else "invalid_prompt" if status < 500 else "server_error",
            error.message,
        )
        return self._event("error", code=error.code, message=error.message, param=None, error=error)

    def ending(self) -> list[bytes]:
        response = self._reply()
        return [self._event(f"response.{response.status}", response=response)]

    def _reply(self) -> reply.ResponseObject:
        response, choice = self._response, self._choice
        response.output = [self._item(block) for block in self._reader.blocks]
        read, written = len(choice.prompt.input_ids), len(choice.ids)
        cached, reasoned = reply.InputDetails(choice.cached_tokens), reply.OutputDetails(self._reader.reasoning_tokens)
        response.usage = reply.ResponseUsage(read, cached, written, reasoned, read + written)
        if response.error:
            response.status = "failed"
        elif choice.finish == "length":
            response.status, response.incomplete_details = "incomplete", reply.IncompleteDetails()
        else:
            response.status, response.completed_at = "completed", int(time.time())
        return response

    def _start(self) -> Events:
        yield self._event("response.created", response=self._response)
        yield self._event("response.in_progress", response=self._response)

    def _open(self, block: Block) -> Events:
        item = self._item(Block(block.index, block.kind, block.name, block.call_id), begun=True)
        if isinstance(item, reply.CallItem):
            yield self._event("response.output_item.added", output_index=block.index, item=item)
            return
        part = item.content.pop()
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        yield self._event("response.content_part.added", **self._place(block), part=part)

    def _extend(self, block: Block, text: str) -> Events:
        scored = {"logprobs": self._score(block)} if block.kind == "text" else {}
        yield self._event(f"{EVENTS[block.kind]}.delta", **self._place(block), delta=text, **scored)

    def _close(self, block: Block) -> Events:
        item, done, place = self._item(block), f"{EVENTS[block.kind]}.done", self._place(block)
        if isinstance(item, reply.CallItem):
            yield self._event(done, **place, name=item.name, arguments=item.arguments)
        else:
            part = item.content[0]
            scored = {"logprobs": part.logprobs} if isinstance(part, reply.OutputText) else {}
            yield self._event(done, **place, text=part.text, **scored)
            yield self._event("response.content_part.done", **place, part=part)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, begun: bool = False) -> Item:
        id, status, text = self._id(block), "in_progress" if begun else self._status(block), block.text
        if block.kind == "call":
            name, namespace = self._namespaced.get(block.name, (block.name, UNSET))
            return reply.CallItem(id, status, block.call_id, text, name, namespace)
        if block.kind == "reasoning":
            # Even unasked, as some clients send back no `content` and count on a store.
            return reply.ReasoningItem(id, status, [reply.ReasoningText(text)], UNSET if begun else sealed(text))
        self._score(block)
        return reply.MessageItem(id, status, [reply.OutputText(text, self._logprobs.get(block, []))])

    def _status(self, block: Block) -> reply.ItemStatus:
        """Only the last block can be cut, and a call whose arguments have ended is whole."""
        if block is not self._reader.blocks[-1]:
            return "completed"
        cut = self._reader.cut_short if block.kind == "call" else self._choice.finish != "stop"
        return "incomplete" if cut else "completed"

    def _score(self, block: Block) -> list[TokenLogprob]:
        """Adds the logprobs of the block's new tokens to those that are kept, and returns the new ones."""
        if not self._body.wants_logprobs:
            return []
        kept, choice = self._logprobs.setdefault(block, []), self._choice
        name = partial(token_name, choice.prompt.tokenizer)
        new = [token_logprob(choice, at, self._body.top_logprobs, name) for at in block.positions[len(kept) :]]
        kept += new
        return new

    def _id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self.generation.id}{block.index}"

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _event(self, type: str, **fields: Any) -> bytes:
        return super()._event(type, sequence_number=next(self._numbers), **fields)
