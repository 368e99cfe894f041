"""The reply of POST /v1/chat/completions."""

import secrets
import string
from collections.abc import Callable
from functools import partial
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from loramux.app.api.protocols.openai.chat import ChatBody
from loramux.app.api.protocols.openai.writer import Envelope, OpenAIWriter, PromptLogprobs
from loramux.app.api.protocols.shared.arrays import experts_as_npy
from loramux.app.api.protocols.shared.tokens import listed, token_bytes
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation
from loramux.app.api.serving.request import Chat
from loramux.app.api.tool_parsers.parser import CallPart, Parts
from loramux.app.common.messages import IMPOSSIBLE

ID_CHARACTERS = string.ascii_letters + string.digits
ID_LENGTH = 9  # Mistral's templates refuse any other


class TopLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ReplyFunction(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class ReplyCall(Struct, kw_only=True):
    """In a stream, only a call's first part has its id, type and name."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: ReplyFunction


class ReplyMessage(Struct, gc=False):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType | None = UNSET  # the same, by vLLM's name
    tool_calls: list[ReplyCall] | UnsetType = UNSET


class ChatChoice(Struct, kw_only=True, gc=False):
    index: int
    message: ReplyMessage | UnsetType = UNSET
    delta: ReplyMessage | UnsetType = UNSET
    logprobs: ChatLogprobs | None = None
    finish_reason: Literal["stop", "length", "abort", "tool_calls"] | None = None
    stop_reason: str | int | None = None
    routed_experts: str | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(Envelope, kw_only=True):
    """A whole reply, or one event of a stream."""

    object: Literal["chat.completion", "chat.completion.chunk"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class ChatWriter(OpenAIWriter):
    def __init__(self, generation: Generation, body: ChatBody, base: str) -> None:
        super().__init__(generation, body, base, "chatcmpl")
        self._body = body
        self._prompt_sent = False
        turn = generation.prompts[0].turn
        assert turn
        separate = body.separate_reasoning is not False
        self._reasons = turn.reasons and separate and body.include_reasoning is not False
        self._parsers = {choice: turn.parser(separate) for choice in generation.choices}

    def _chunks(self, choice: Choice) -> list[ChatCompletion]:
        replies = []
        if not self._prompt_sent:  # OpenAI's client fails unless it first meets the choices in order
            opening = ReplyMessage("assistant", "")
            replies = [ChatChoice(index=each.index, delta=opening) for each in self.generation.choices]
        reply, content, reasoning, calls = self._news(choice)
        if content or reasoning or calls or choice.finish or reply.logprobs or reply.token_ids:
            reply.delta = ReplyMessage(
                content=content or UNSET,
                reasoning_content=reasoning or UNSET,
                reasoning=reasoning or UNSET,
                tool_calls=[reply_call(call, call.index) for call in calls] or UNSET,
            )
            replies.append(reply)
        return [self._envelop("chat.completion.chunk", [reply], choice) for reply in replies]

    def _empty_chunk(self) -> ChatCompletion:
        return ChatCompletion(**self._envelope, object="chat.completion.chunk", choices=[])

    def _reply(self) -> ChatCompletion:
        replies = []
        for choice in self.generation.choices:
            reply, content, reasoning, calls = self._news(choice)
            reply.message = message = ReplyMessage("assistant", content if content or not calls else None)
            if self._reasons:
                message.reasoning_content = message.reasoning = reasoning or None
            message.tool_calls = [reply_call(call, UNSET) for call in calls] or UNSET
            replies.append(reply)
        return self._envelop("chat.completion", replies, self.generation.choices[0])

    def _envelop(
        self, object: Literal["chat.completion", "chat.completion.chunk"], replies: list[ChatChoice], choice: Choice
    ) -> ChatCompletion:
        completion = ChatCompletion(**self._envelope, object=object, choices=replies)
        if not self._prompt_sent:
            self._prompt_sent = True
            completion.prompt_token_ids = choice.prompt.input_ids if self._body.return_token_ids else UNSET
            completion.prompt_logprobs = self._prompt_logprobs(choice)
        return completion

    def _news(self, choice: Choice) -> tuple[ChatChoice, str, str, list[CallPart]]:
        """What is new: the choice without its message, and the content, reasoning and calls that go in that."""
        start, text = self._read(choice)
        parser = self._parsers[choice]
        parts = parser.push(text, bool(choice.finish)) if parser else Parts(content=[text])
        chat = choice.prompt.request.input
        if not start and self._body.echo and isinstance(chat, Chat) and chat.messages[-1]["role"] == "assistant":
            parts.content.insert(0, chat.messages[-1]["content"])
        reasoning = "".join(parts.reasoning) if self._reasons else ""
        return self._choice(choice, start), "".join(parts.content), reasoning, parts.calls

    def _choice(self, choice: Choice, start: int) -> ChatChoice:
        parser, ids = self._parsers[choice], choice.ids[start:]
        called = choice.finish == "stop" and parser and parser.calls and not parser.cut_short
        reply = ChatChoice(
            index=choice.index,
            finish_reason="tool_calls" if called else choice.finish,
            stop_reason=self._stop_reason(choice),
            routed_experts=experts_as_npy(choice),
            token_ids=ids if self._body.return_token_ids else UNSET,
        )
        if self._body.logprobs:
            top, name = self._body.top_logprobs, partial(self._name, choice)
            reply.logprobs = ChatLogprobs(
                [token_logprob(choice, at, top, name) for at in range(start, len(choice.ids))]
            )
        return reply


def token_logprob(choice: Choice, position: int, top: int | None, name: Callable[[int], str]) -> TokenLogprob:
    def entry(id: int, logprob: float) -> tuple[str, float, list[int]]:
        return name(id), max(logprob, IMPOSSIBLE), list(token_bytes(choice.prompt.tokenizer, id))

    token, score = choice.ids[position], choice.scores[position]
    others = [TopLogprob(*entry(*pair)) for pair in listed(token, score, choice.prompt, top)]
    return TokenLogprob(*entry(token, score.logprob), others)


def new_call_id() -> str:
    return "".join(secrets.choice(ID_CHARACTERS) for _ in range(ID_LENGTH))


def reply_call(part: CallPart, index: int | UnsetType) -> ReplyCall:
    call = ReplyCall(index=index, function=ReplyFunction(arguments="".join(part.arguments)))
    if part.name is not None:
        call.id = new_call_id()
        call.type, call.function.name = "function", part.name
    return call
