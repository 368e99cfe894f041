"""Pauses, sleeps and aborts, which RL trainers ask for around an update of their weights."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

import structlog

from loramux.app.api.auth.callers import Caller
from loramux.app.api.serving.context import RequestContext
from loramux.app.api.serving.generation import Generation
from loramux.app.common.errors import Problem
from loramux.app.common.messages import MemoryPart, Pause, ResetPrefixCache, Resume, Sleep, Wake
from loramux.app.engine.client import EngineClient

log = structlog.get_logger()
T = TypeVar("T")

PauseMode = Literal["keep", "wait", "abort"]
Wanted = dict[str, set[str | None]]  # by a request's id, the indexes of its choices. None is all of them
REPLY_PREFIX = re.compile(r"^(chatcmpl|cmpl|generate-tokens)-")  # before a request's id, in its reply's


class OpenRequest:
    """One HTTP request's choices, from their admission until the engine has ended them."""

    def __init__(self, context: RequestContext) -> None:
        self.context, self._requests = context, context.requests
        self.choices = range(sum(request.sequences for request in self._requests))
        self.released: asyncio.Future[None] | None = None  # only while a pause holds it
        self.ended = asyncio.Event()
        self._aborted: set[int] = set()
        self._generation: Generation | None = None

    @property
    def aborted(self) -> bool:
        return len(self._aborted) == len(self.choices)

    def start(self, generation: Generation) -> None:
        self._generation = generation
        generation.abort(self._aborted)

    def release(self) -> None:
        if self.released:
            self.released.set_result(None)
            self.released = None

    def abort(self, choices: Iterable[int]) -> int:
        """Returns how many of them had not ended. A held request goes on as far as the engine, to get its reply."""
        generation = self._generation
        new = {each for each in choices if not (generation and generation.choices[each].finish)} - self._aborted
        self._aborted |= new
        if generation:
            generation.abort(new)
        elif self.aborted:
            self.release()
        return len(new)

    def named(self, wanted: Wanted) -> Iterator[int]:
        """An id may be as long as a body, so it is only looked up."""
        for id, choices in self._ids():
            if id and (indexes := wanted.get(id)):
                yield from choices if None in indexes else (each for each in choices if str(each) in indexes)

    def _ids(self) -> Iterator[tuple[str | None, range]]:
        yield self.context.id, self.choices
        yield self._generation.id if self._generation else None, self.choices
        first = 0
        for request in self._requests:
            yield request.id, range(first, first := first + request.sequences)


class Controller:
    """Pauses, resumes, sleeps, wakes and aborts.

    A pause holds new requests before they lease their adapters, so they take no memory from a push, and get the
    versions that were pushed meanwhile. Those that have begun are frozen in the engine. While a part of the memory is
    released, requests are held and frozen in the same way, with or without a pause.
    """

    def __init__(self, engine: EngineClient) -> None:
        self.paused = False
        self.released: frozenset[MemoryPart] = frozenset()
        self._moving = asyncio.Lock()  # the memory
        self._engine = engine
        self._open: dict[OpenRequest, None] = {}  # oldest first
        self._changes = 0  # pauses, resumes and wakes so far

    @property
    def holding(self) -> bool:
        return self.paused or bool(self.released)

    @contextmanager
    def track(self, context: RequestContext) -> Iterator[OpenRequest]:
        request = OpenRequest(context)
        self._open[request] = None
        try:
            yield request
        finally:
            del self._open[request]
            request.ended.set()

    async def hold(self, request: OpenRequest) -> None:
        """Wait until the server is awake and not paused, or the request is aborted. Raises if its client leaves."""
        if not self.holding:
            return
        request.released = released = asyncio.get_running_loop().create_future()
        await request.context.wait_for(released, "The client left while the server was paused.")

    async def outlast_pauses(self, request: OpenRequest, lease: Callable[[], Awaitable[T]]) -> T:
        """Frozen requests keep their adapters' host memory, so a wait for that which meets a pause starts again."""
        while True:
            changes = self._changes
            try:
                return await lease()
            except Problem as problem:
                was_paused = self.holding or changes != self._changes
                if problem.code != "host_memory_busy" or not was_paused or request.aborted:
                    raise

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        """Returns once no step runs, and unless they are kept, once the requests that had begun have ended."""
        self.paused = True
        self._changes = change = self._changes + 1
        begun = [each for each in self._open if not each.released]
        log.info("Pausing", mode=mode, requests=len(begun))
        if mode == "wait":
            self._engine.send(Resume())  # an earlier pause may have frozen them
            await self._ended(begun)
            if change != self._changes:  # a later call has had the last word
                return
        await self._engine.call(Pause(next(self._engine.ids)))
        if mode == "abort":
            for each in begun:
                each.abort(each.choices)
            await self._ended(begun)
        if clear_cache:
            await self.reset_prefix_cache(preempt=True)

    def resume(self) -> None:
        if not self.paused:
            return
        log.info("Resuming")
        self.paused = False
        self._engine.send(Resume())
        self._go_on()

    async def sleep(self, mode: PauseMode, parts: frozenset[MemoryPart]) -> None:
        """Pause and release. If that fails, the pause is undone."""
        was_paused = self.paused
        await self.pause(mode, clear_cache=False)
        try:
            if self.paused:  # or else a later call has had the last word
                await self.release(parts)
        except Problem:
            if not was_paused:
                self.resume()
            raise

    async def release(self, parts: frozenset[MemoryPart]) -> None:
        """Returns once other processes can have that memory."""
        async with self._moving:
            if parts <= (before := self.released):
                return
            self.released = before | parts
            try:
                await self._engine.call(Sleep(next(self._engine.ids), sorted(parts)))
            except Problem:
                self.released = before
                self._go_on()
                raise

    async def restore(self, parts: frozenset[MemoryPart], then_resume: bool = False) -> None:
        """Take all of these parts again, or none. `then_resume` ends the pause too, if no other part is missing."""
        async with self._moving:
            if parts & self.released:
                await self._engine.call(Wake(next(self._engine.ids), sorted(parts)))
                self.released -= parts
                self._go_on()
            if then_resume and not self.released:
                self.resume()

    def stop(self) -> None:
        """No one could resume or wake from now on. So the open requests finish, or without the memory are aborted."""
        self.resume()
        for each in self._open if self.released else ():
            each.abort(each.choices)

    async def reset_prefix_cache(self, preempt: bool) -> None:
        await self._engine.call(ResetPrefixCache(next(self._engine.ids), preempt))

    def abort_all(self, caller: Caller) -> int:
        """Returns the number of choices that it ends."""
        if not caller.operator:
            detail = "Aborting every request needs an admin key that sees all ids. Name the ids of this key's requests."
            raise Problem("forbidden", detail)
        return sum(each.abort(each.choices) for each in self._open)

    def abort(self, caller: Caller, ids: Iterable[str]) -> int:
        """As `abort_all`, of the requests with these ids. Only the operator reaches those of other keys."""
        wanted: Wanted = defaultdict(set)
        for id in {name for given in ids for name in (given, REPLY_PREFIX.sub("", given))}:
            of_request, _, index = id.rpartition("_")  # SGLang's replies call a choice ID_INDEX
            wanted[id].add(None)
            wanted[of_request].add(index)
        reached = [each for each in self._open if caller.operator or each.context.caller == caller]
        return sum(each.abort(each.named(wanted)) for each in reached)

    def _go_on(self) -> None:
        """After a change that may have ended the holding."""
        self._changes += 1
        for each in () if self.holding else self._open:
            each.release()

    async def _ended(self, requests: list[OpenRequest]) -> None:
        for each in requests:
            await each.ended.wait()
