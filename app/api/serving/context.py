"""What is known of the HTTP request in hand, for its line in the log and its share of the metrics."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from loramux.app.api.auth.access import NOBODY
from loramux.app.api.auth.callers import Caller
from loramux.app.api.serving.buffers import Buffers
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.api.serving.timeline import Timeline
from loramux.app.common.errors import Problem
from loramux.app.common.priority import NORMAL
from loramux.app.registry.splits import Draws

Tokens = tuple[int, int, int, int]  # of the prompt, of those the cached, generated, and of those the accepted
REVOKED = "The key was revoked while this request was open. Send it again with another."


@dataclass(eq=False, slots=True)
class RequestContext:
    """One HTTP request, from its first byte to its last. `current_context` has it."""

    id: str
    buffers: Buffers
    receive: Callable[[], Awaitable[Any]]  # ASGI's
    started: float = field(default_factory=time.monotonic)
    caller: Caller = NOBODY  # until the guard has checked its key
    revoked: bool = False  # that key has gone since
    uses_model: bool = False  # its route generates, embeds or tokenizes
    priority_header: str | None = None
    priority: int = 0  # that it was admitted with
    body_bytes: int = 0  # those that count against --max-buffered-bytes until it ends
    low_bytes: int = 0  # those of them that count against the share of low priorities
    containers: int = 0  # JSON's arrays and objects, in the body and in its strings that hold JSON
    requests: list[GenerationRequest] = field(default_factory=list)
    token_rules: dict[object, Any] = field(default_factory=dict)  # those that its prompts share
    draws: Draws | None = None  # the versions that split tags gave it, even if it then failed
    generation: Generation | None = None
    generated: float = 0.0  # when the engine ended it; a slow client reads on
    counted: dict[Choice, Tokens] = field(default_factory=dict)  # those that the metrics hold already
    changed: str | None = None  # the adapter that it registers, pins or deletes
    refusal: str | None = None  # the code of the error that it was answered with
    timeline: Timeline | None = None  # if it is traced
    status: int = 0
    ended: bool = False

    def check_key(self) -> None:
        """After each wait for a client or an adapter, so that a request cannot be held open to outlast its key."""
        if self.revoked:
            raise Problem("unauthorized", REVOKED)

    async def disconnected(self) -> None:
        """Returns when the client leaves. The body must have been read."""
        while (await self.receive())["type"] != "http.disconnect":
            pass

    async def wait_for(self, turn: asyncio.Future[None], if_gone: str) -> None:
        """Raises with that detail if the client leaves first."""
        leaving = asyncio.create_task(self.disconnected())
        try:
            await asyncio.wait((turn, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
        if not turn.done():
            raise Problem("client_gone", if_gone)

    def hold_at_priority(self, more: int = 0) -> None:
        """With a low priority, count all that it holds, and so much more, against the share of those."""
        if self.priority > NORMAL:
            self.buffers.take_low(self.caller, self.body_bytes + more - self.low_bytes, self.low_bytes)
            self.low_bytes = self.body_bytes + more

    def hold(self, size: int) -> None:
        self.hold_at_priority(size)
        self.buffers.take(self.caller, size)
        self.body_bytes += size

    def hold_reply(self, size: int) -> None:
        """For the arrays that come with tokens, which can be thousands of times as large as those."""
        if size > self.buffers.most(self.caller) - self.body_bytes:
            raise Problem(
                "reply_too_large",
                f"The reply's arrays take more than the {self.buffers.most(self.caller):,} bytes that a request may "
                "hold. Ask for fewer choices or tokens at a time, or raise --max-buffered-bytes.",
            )
        if not self.ended:
            self.hold(size)

    def release(self) -> None:
        self.ended = True
        self.buffers.give(self.caller, self.body_bytes, self.low_bytes)

    @property
    def tokens(self) -> tuple[int, ...]:
        """The sums of `counted`."""
        return tuple(map(sum, zip((0, 0, 0, 0), *self.counted.values(), strict=True)))

    @property
    def outcome(self) -> str:
        """A stream can fail after its status has gone out."""
        problem = self.generation and self.generation.problem
        return self.refusal or (problem.code if problem else "ok")


current_context: ContextVar[RequestContext] = ContextVar("request_context")
