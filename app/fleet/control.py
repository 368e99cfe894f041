"""The fan-out of pauses, sleeps, aborts and resets to every replica. The first two are kept for later replicas."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import msgspec

from loramux.app.api.auth.callers import caller_of
from loramux.app.api.http.reply import JSON
from loramux.app.api.protocols.control import ABORTS, RESETS, ControlStatus, PauseState
from loramux.app.api.protocols.sleep import SleepState
from loramux.app.common.errors import Problem
from loramux.app.common.keys import Key
from loramux.app.fleet.control_state import CHANGES, ControlState
from loramux.app.fleet.member import Facts
from loramux.app.fleet.relay import NotTaken, ProxyExchange
from loramux.app.fleet.replicas import Replicas, no_replica

WHOLE_FLEET = CHANGES | RESETS | ABORTS | {"/is_paused", "/is_sleeping"}
TRIES = 3  # of a call whose connection breaks. Each may be repeated safely


class ReplicaReply(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class FleetController:
    """Sends a call that acts on the whole server to all replicas, and answers once they have."""

    def __init__(self, replicas: Replicas, session: aiohttp.ClientSession, keys: dict[str, Key]) -> None:
        self.keys = keys
        self._replicas, self._session = replicas, session
        self._state = ControlState()
        self._changing = asyncio.Lock()  # so that every replica gets pauses and resumes in the same order
        self._urls: dict[str, str] = {}  # of the replicas that may have work, even if Ray does not list them now
        self._states: dict[str, ControlState | None] = {}  # of each. None: it has not answered the last change

    async def serve(self, exchange: ProxyExchange, path: str) -> None:
        """The caller's key must have been checked, and the body read ahead."""
        if not exchange.whole:
            raise Problem("body_too_large", "The body is larger than --max-body-bytes. Send less.")
        if path == "/is_paused":
            answer = ReplicaReply(200, JSON, msgspec.json.encode(PauseState(self._state.paused)))
        elif path == "/is_sleeping":
            answer = ReplicaReply(200, JSON, msgspec.json.encode(SleepState(self._state != ControlState())))
        elif path in CHANGES:
            answer = await self._change(exchange, path)
        else:
            answers = await self._ask_all(lambda name: self._ask(exchange, name))
            answer = answers[0]
            if path in ABORTS and answer.status == 200:
                total = sum(msgspec.json.decode(each.body, type=ControlStatus).aborted or 0 for each in answers)
                answer = answer._replace(body=msgspec.json.encode(ControlStatus("aborted", aborted=total)))
        await exchange.answer(answer.status, answer.headers, answer.body)

    async def catch_up(self, replica: Facts) -> None:
        """Before a replica gets work. One that has started since the last change, or missed it, is told."""
        name = replica["name"]
        self._urls[name] = replica["url"]
        if self._is_behind(name):
            async with self._changing:
                if not self._is_behind(name):
                    return
                before, self._states[name] = self._states.get(name, ControlState()), None
                for call in self._state.calls_from(before):
                    if not (answer := await self._ask(self._own_call(*call), name)) or answer.status != 200:
                        raise NotTaken
                self._states[name] = self._state

    async def resume(self) -> None:
        """When the fleet is told to stop. Its open requests can then finish, or without the memory are aborted."""
        with suppress(Problem):  # there is no replica
            if self._state.released:
                await self._ask_all(lambda name: self._ask(self._own_call("/abort_requests", ""), name))
            elif self._state.paused:
                await self._change(self._own_call("/resume", ""), "/resume")

    def _is_behind(self, name: str) -> bool:
        return self._states.get(name, ControlState()) != self._state

    async def _change(self, exchange: ProxyExchange, path: str) -> ReplicaReply:
        """If a replica refuses, the fleet's state stays as it was, and the call can be repeated."""
        call = path, exchange.scope["query_string"], bytes(exchange.body)

        async def tell(name: str) -> ReplicaReply | None:
            own, self._states[name] = self._states.get(name, ControlState()), None
            if answer := await self._ask(exchange, name):
                self._states[name] = own.after(*call) if own and answer.status == 200 else own
            return answer

        async with self._changing:
            before, self._state = self._state, self._state.after(*call)
            answer = None
            try:
                answer = (await self._ask_all(tell))[0]
                return answer
            finally:
                if not answer or answer.status != 200:
                    self._state = before

    async def _ask_all(self, ask: Callable[[str], Awaitable[ReplicaReply | None]]) -> list[ReplicaReply]:
        """The answers of the replicas that live, with any refusal first."""
        self._urls |= {replica["name"]: replica["url"] for replica in await self._replicas.all()}
        if answers := [each for each in await asyncio.gather(*map(ask, list(self._urls))) if each]:
            return sorted(answers, key=lambda each: each.status == 200)
        raise no_replica()

    async def _ask(self, exchange: ProxyExchange, name: str) -> ReplicaReply | None:
        """None if the replica has ended, and its requests with it."""
        for _ in range(TRIES):
            if not (url := self._urls.get(name)):
                break
            try:
                async with await exchange.ask(self._session, url) as reply:
                    kept = [each for each in reply.raw_headers if each[0].lower() in (b"content-type", b"x-request-id")]
                    return ReplicaReply(reply.status, kept, await reply.read())
            except NotTaken:
                self._urls.pop(name, None)
            except (Problem, aiohttp.ClientError):
                continue
        return None

    def _own_call(self, path: str, query: str) -> ProxyExchange:
        """It has one of today's keys, as the one that asked for the pause may have been revoked since."""
        keys = [key.key for name, key in self.keys.items() if caller_of(name, key).operator]
        headers = [(b"authorization", f"Bearer {key}".encode()) for key in keys[:1]]
        scope = {"method": "POST", "raw_path": path.encode(), "query_string": query.encode(), "headers": headers}
        return ProxyExchange(scope, None, None)
