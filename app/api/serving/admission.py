"""Whether there is room for a request, and the count of those that were let in."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from loramux.app.api.auth.callers import Caller
from loramux.app.api.limits import check_limit, check_total
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.quota import Quota, Ticket
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.errors import Problem
from loramux.app.common.settings import Settings
from loramux.app.engine.client import EngineClient

MAX_NAMED_TOKENS = 2**20  # several vocabularies for one prompt, or 2,048 ids for each of 512
PLACE = 64  # sequences of one request that count as one against --max-queue. A choice that waits costs little


class Admission:
    """Lets requests in, within --max-queue and their keys' quotas."""

    def __init__(self, settings: Settings, engine: EngineClient) -> None:
        self._settings, self._engine = settings, engine
        self.sequences = 0  # admitted, and not yet ended by the engine
        self.quota = cache(Quota)
        self._places: Counter[str] = Counter()  # of open requests, by tenant
        self._all_places = 0

    @property
    def waiting(self) -> int:
        return max(0, self.sequences - self._engine.load.running)

    @contextmanager
    def admit(self, requests: list[GenerationRequest]) -> Iterator[Callable[[], None]]:
        """Yields a function to call for each sequence that the engine ends."""
        context = current_context.get()
        context.requests, tenant, quota = requests, context.caller.tenant, self.quota(context.caller)
        unended = sum(request.sequences for request in requests)
        self._check_room(tenant)
        quota.tokens.check()
        quota.enter(ticket := Ticket(context, unended))
        self.sequences += unended
        self._add_places(tenant, places := -(-unended // PLACE))

        def end_sequence() -> None:
            nonlocal unended
            unended -= 1
            self.sequences -= 1

        try:
            yield end_sequence
        finally:
            self.sequences -= unended
            self._add_places(tenant, -places)
            context.generated = time.monotonic()
            asyncio.get_running_loop().call_soon(quota.leave, ticket)  # once its last token has been folded in

    @contextmanager
    def admit_change(self, caller: Caller) -> Iterator[None]:
        """A change to an adapter counts as a request and a sequence of its key, and takes no place in the queue."""
        quota = self.quota(caller)
        quota.enter(ticket := Ticket(current_context.get(), 1))
        try:
            yield
        finally:
            quota.leave(ticket)

    def _check_room(self, tenant: str) -> None:
        """A full queue still takes a tenant that has less than an equal share of it, up to twice the limit."""
        limit, queued = self._settings.max_queue, self._all_places * self.waiting // max(self.sequences, 1)
        within_share = self._places[tenant] * len(self._places) < limit
        if queued >= (2 * limit if within_share else limit):
            raise Problem("queue_full", f"The queue is full, at {limit} requests (--max-queue). Try again shortly.")

    def _add_places(self, tenant: str, places: int) -> None:
        self._all_places += places
        self._places[tenant] += places
        if not self._places[tenant]:
            del self._places[tenant]


def check_limits(requests: list[GenerationRequest], settings: Settings) -> None:
    """All that can be refused before any adapter is loaded or any text is tokenized."""
    check_limit(sum(request.sequences for request in requests), "choices (`n`)", settings, "max_choices")
    named = 0
    for request in requests:
        options = request.options
        check_limit(len(request.adapters), "`adapters`", settings, "max_mixed_adapters")
        check_limit(len(options.stops), "`stop` strings", settings, "max_stop_strings")
        check_limit(options.top_logprobs or 0, "`top_logprobs`", settings, "max_top_logprobs")
        named += len(options.logit_bias or ()) + len(options.stop_token_ids or ())
    check_total(named, "ids in `logit_bias` and `stop_token_ids`", MAX_NAMED_TOKENS)
