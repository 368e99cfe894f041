"""One key's limits on this replica."""

import math
import time

from loramux.app.api.auth.callers import Caller
from loramux.app.api.serving.context import RequestContext
from loramux.app.common.errors import Problem, invalid

# A prompt is not charged if one of these ends it before its first token.
SERVER_FAULTS = {
    "queue_timeout",
    "no_adapter_room",
    "grammar_process_failed",
    "engine_failed",
    "shutting_down",
    "internal_error",
}


class Ticket:
    """A request's place, from its admission until the engine has ended it."""

    def __init__(self, context: RequestContext, count: int) -> None:
        self._context, self._count = context, count

    @property
    def sequences(self) -> int:
        """As the client sees it: one that has its reply may send the next before the engine has seen a Cancel."""
        generation = self._context.generation
        return self._count if generation is None else 0 if generation.problem else generation.unfinished

    @property
    def tokens(self) -> int:
        """A prompt is charged even if the client leaves before its first token, as the engine may have run it."""
        generation = self._context.generation
        if generation is None:
            return 0
        refused = generation.problem and generation.problem.code in SERVER_FAULTS
        charged = [choice for choice in generation.choices if choice.ids or not refused]
        return sum(len(choice.prompt.input_ids) + len(choice.ids) for choice in charged)


class RateLimit:
    """A token bucket. It holds up to a minute's worth, refills steadily, and can be overdrawn."""

    def __init__(self, what: str) -> None:
        self._what, self._per_minute = what, 0
        self._left = self._at = 0.0

    def set(self, per_minute: int | None) -> None:
        """What has been spent stays spent, up to a minute's worth of a new limit."""
        if (limit := per_minute or 0) != self._per_minute:
            self.spend(0)
            self._left = max(limit - (self._per_minute - self._left), 0) if limit else 0
            self._per_minute, self._at = limit, time.monotonic()

    def check(self) -> None:
        self.spend(0)
        if self._per_minute and self._left < 1:
            wait = math.ceil((1 - self._left) * 60 / self._per_minute)
            detail = f"This key is over its {self._per_minute:,} {self._what} a minute. Try again in {wait} s."
            raise Problem("rate_limited", detail, retry_after=wait)

    def spend(self, amount: int) -> None:
        if self._per_minute:
            now = time.monotonic()
            self._left = min(self._left + (now - self._at) * self._per_minute / 60, self._per_minute) - amount
            self._at = now


class Quota:
    """One key's rate limits, and its open requests."""

    def __init__(self, caller: Caller) -> None:
        self._tickets: set[Ticket] = set()
        self._requests, self.tokens = RateLimit("requests"), RateLimit("tokens")
        self.set_limits(caller)

    def set_limits(self, caller: Caller) -> None:
        self._max_sequences = caller.max_sequences
        self._requests.set(caller.requests_per_minute)
        self.tokens.set(caller.tokens_per_minute)

    @property
    def sequences(self) -> int:
        return sum(ticket.sequences for ticket in self._tickets)

    def enter(self, ticket: Ticket) -> None:
        if limit := self._max_sequences:
            if ticket.sequences > limit:
                detail = f"The request has {ticket.sequences} sequences, and this key may run {limit}. Ask for fewer."
                raise invalid(detail)
            if self.sequences + ticket.sequences > limit:
                detail = f"This key may run {limit} sequences at once. Try again when one of its requests has ended."
                raise Problem("too_many_sequences", detail)
        self._requests.check()
        self._requests.spend(1)
        self._tickets.add(ticket)

    def leave(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)
        self.tokens.spend(ticket.tokens)
