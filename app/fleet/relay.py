"""The proxying of one request to a replica, and of its response. The bytes of both bodies pass as they come."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
from yarl import URL

from loramux.app.common.errors import Problem
from loramux.app.common.settings import Settings
from loramux.app.fleet.member import TURNED_AWAY

CONNECT = 5.0  # seconds
NOT_SENT_ON = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"trailer", b"upgrade", b"expect"}
NOT_SENT_BACK = {b"transfer-encoding", b"date"}


class NotTaken(Exception):
    """The replica did not start on the request, so another may."""


def open_session(settings: Settings) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=settings.client_timeout / 2),  # before a replica does
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )


class ProxyExchange:
    """One client's ASGI request and its response, as the ingress proxies them."""

    def __init__(self, scope: Any, receive: Any, send: Any) -> None:
        self.scope, self._receive, self.send = scope, receive, send
        self.body = bytearray()  # as far as it was read ahead
        self.status = 0  # of the response, once that has begun
        self.replica = self.refusal = ""  # the last that was chosen, and the code of the ingress's own error
        self._streamed = False  # part of the body has gone on, and was not kept
        self._read = asyncio.Event()
        headers = dict(scope["headers"])
        self.declared = int(headers.get(b"content-length", 0))
        self.is_multipart = headers.get(b"content-type", b"").lower().startswith(b"multipart/")
        if not self.declared and b"transfer-encoding" not in headers:
            self._read.set()

    @property
    def whole(self) -> bool:
        return self._read.is_set()

    async def read_ahead(self, limit: int, hold: Callable[[int], None]) -> None:
        """Until the body has ended, or is past the limit."""
        while not self.whole and len(self.body) <= limit:
            chunk = await self._next_chunk()
            hold(min(len(chunk), limit - len(self.body)))
            self.body += chunk

    async def ask(self, session: aiohttp.ClientSession, url: str) -> aiohttp.ClientResponse:
        scope, base = self.scope, URL(url)
        target = URL.build(
            scheme=base.scheme,
            authority=base.raw_authority,
            path="/" + scope["raw_path"].decode().removeprefix("/"),
            query_string=scope["query_string"].decode(errors="replace"),
            encoded=True,
        )
        headers = [(k.decode(), v.decode(errors="replace")) for k, v in scope["headers"] if k not in NOT_SENT_ON]
        body = (bytes(self.body) or None) if self.whole else self._stream()
        try:
            reply = await session.request(scope["method"], target, headers=headers, data=body, allow_redirects=False)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise (lost() if self._streamed else NotTaken()) from error
        except aiohttp.ClientError as error:
            raise lost() from error
        if TURNED_AWAY in reply.headers:
            reply.close()
            raise lost() if self._streamed else NotTaken()
        return reply

    async def relay(self, session: aiohttp.ClientSession, url: str) -> None:
        """If the client leaves, the connection to the replica closes, which cancels the request there."""
        relaying, leaving = asyncio.create_task(self._relay(session, url)), asyncio.create_task(self._left())
        try:
            await asyncio.wait((relaying, leaving), return_when=asyncio.FIRST_COMPLETED)
            if relaying.done():
                relaying.result()
        finally:
            relaying.cancel()
            leaving.cancel()

    async def answer(self, status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> None:
        self.status, headers = status, [*headers, (b"content-length", b"%d" % len(body))]
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        await self.send({"type": "http.response.body", "body": body})

    async def _relay(self, session: aiohttp.ClientSession, url: str) -> None:
        async with await self.ask(session, url) as reply:
            headers = [header for header in reply.raw_headers if header[0].lower() not in NOT_SENT_BACK]
            self.status = reply.status
            await self.send({"type": "http.response.start", "status": reply.status, "headers": headers})
            try:
                while chunk := await reply.content.readany():
                    await self.send({"type": "http.response.body", "body": chunk, "more_body": True})
            except aiohttp.ClientError as error:
                raise lost() from error
        await self.send({"type": "http.response.body"})

    async def _next_chunk(self) -> bytes:
        message = await self._receive()
        if not message.get("more_body"):
            self._read.set()
        if message["type"] != "http.request":
            raise Problem("client_gone", "The connection closed before the body ended.")
        return bytes(message["body"])

    async def _stream(self) -> AsyncIterator[bytes]:
        self._streamed = True
        yield bytes(self.body)
        while not self.whole:
            yield await self._next_chunk()

    async def _left(self) -> None:
        await self._read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass


def lost() -> Problem:
    return Problem("replica_lost", "The replica that had this request has ended. Send the request again.")
