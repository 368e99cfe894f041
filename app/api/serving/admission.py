"""Whether there is room for a request, and the count of those that were let in."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import msgspec

from loramux.app.api.auth.callers import Caller
from loramux.app.api.limits import check_limit, check_total
from loramux.app.api.serving.context import RequestContext, current_context
from loramux.app.api.serving.quota import Quota, Ticket
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.errors import Problem, invalid
from loramux.app.common.priority import BACKGROUND, HIGHEST, LOW_SHARE, NORMAL, Priority
from loramux.app.common.settings import Settings
from loramux.app.engine.client import EngineClient

MAX_NAMED_TOKENS = 2**20  # several vocabularies for one prompt, or 2,048 ids for each of 512
PLACE = 64  # sequences of one request that count as one against --max-queue. A choice that waits costs little
BANDS = NORMAL - 1, NORMAL, BACKGROUND - 1, BACKGROUND  # the last priority of each


@dataclass
class Backlog:
    """The open requests of one band of priorities and of all sooner ones. Later ones take no room from them."""

    sequences: int = 0  # admitted, and not yet ended by the engine
    places: int = 0
    places_of: Counter[str] = field(default_factory=Counter)  # by tenant

    def add_places(self, tenant: str, places: int) -> None:
        self.places += places
        self.places_of[tenant] += places
        if not self.places_of[tenant]:
            del self.places_of[tenant]


class Admission:
    """Lets requests in, within --max-queue and their keys' quotas."""

    def __init__(self, settings: Settings, engine: EngineClient) -> None:
        self._settings, self._engine = settings, engine
        self.quota = cache(Quota)
        self._backlogs = {last: Backlog() for last in BANDS}

    @property
    def sequences(self) -> int:
        return self._backlogs[BACKGROUND].sequences

    def waiting(self, band: int = BACKGROUND) -> int:
        """Sequences of that band and of sooner ones, which are taken to be the ones that run."""
        return max(0, self._backlogs[band].sequences - self._engine.load.running)

    @contextmanager
    def admit(self, requests: list[GenerationRequest]) -> Iterator[Callable[[], None]]:
        """Yields a function to call for each sequence that the engine ends."""
        context = current_context.get()
        context.requests, tenant, quota = requests, context.caller.tenant, self.quota(context.caller)
        unended = sum(request.sequences for request in requests)
        context.priority = priority_of(requests, context)
        bands = [last for last in BANDS if context.priority <= last]
        backlogs = [self._backlogs[last] for last in bands]
        self._check_room(tenant, bands[0])
        context.hold_at_priority()
        quota.tokens.check()
        quota.enter(ticket := Ticket(context, unended))
        places = -(-unended // PLACE)
        for backlog in backlogs:
            backlog.sequences += unended
            backlog.add_places(tenant, places)

        def end_sequence() -> None:
            nonlocal unended
            unended -= 1
            for backlog in backlogs:
                backlog.sequences -= 1

        try:
            yield end_sequence
        finally:
            for backlog in backlogs:
                backlog.sequences -= unended
                backlog.add_places(tenant, -places)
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

    def _check_room(self, tenant: str, band: int) -> None:
        """A full queue still takes a tenant that has less than an equal share of it, up to twice the limit."""
        backlog, limit, cause = self._backlogs[band], self._settings.max_queue, "--max-queue"
        if band > NORMAL:
            limit, cause = -(-limit // LOW_SHARE), "a low priority's share of --max-queue"
        queued = backlog.places * self.waiting(band) // max(backlog.sequences, 1)
        within_share = backlog.places_of[tenant] * len(backlog.places_of) < limit
        if queued >= (2 * limit if within_share else limit):
            raise Problem("queue_full", f"The queue is full, at {limit} requests ({cause}). Try again shortly.")


def priority_of(requests: list[GenerationRequest], context: RequestContext) -> int:
    """The header's or else the body's, and no higher than the key allows."""
    asked = requests[0].options.priority or NORMAL
    if context.priority_header is not None:
        try:
            asked = msgspec.json.decode(context.priority_header, type=Priority)
        except msgspec.DecodeError:
            raise invalid(f"X-Vllm-Priority must be an integer from {HIGHEST} to {BACKGROUND}.") from None
    return max(asked, context.caller.highest_priority)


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
        named += len(options.logprob_token_ids or ())
    check_total(named, "ids in `logit_bias`, `stop_token_ids` and `logprob_token_ids`", MAX_NAMED_TOKENS)
