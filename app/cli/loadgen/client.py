"""A streaming HTTP client that times replies. A general one would be slower than the server that it measures."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

import httptools
import httpx
import msgspec
from msgspec import Struct

from loramux.app.cli.client import authorization
from loramux.app.cli.loadgen.protocols import Protocol, native, pooling
from loramux.app.cli.loadgen.workload import Request
from loramux.app.common.errors import Problem

OnEvent = Callable[[bytes], None]


@dataclass
class Reply:
    request: Request
    arrivals: list[float]  # seconds from sending to each read that ended an event, or to the scores; else none
    events: int


class TokenCounts(Struct):
    completion_tokens: int | None = None


class Ending(Struct):
    """What any protocol's last event, or whole reply, says of how it went."""

    usage: TokenCounts | None = None
    meta_info: TokenCounts | None = None
    error: dict[str, object] | None = None


class Exchange(asyncio.Protocol):
    """One request on a connection of its own: a kept one can race the server's idle time-out.

    Events are timed and not decoded, as each of SGLang's repeats the whole reply so far.
    """

    def __init__(self, sent: float, on_event: OnEvent | None) -> None:
        self.arrivals: list[float] = []
        self.events = 0
        self.seconds = 0.0  # until the reply's end
        self.last_event = self.rest = b""  # all of a body that is no stream is `rest`
        self.ended: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()  # the status, if whole
        self._on_event = on_event
        self._parser = httptools.HttpResponseParser(self)
        self._streamed = False
        self._sent = sent

    def data_received(self, data: bytes) -> None:
        before = self.events
        self._parser.feed_data(data)
        if self.events > before:
            self.arrivals.append(time.perf_counter() - self._sent)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._streamed |= value.startswith(b"text/event-stream")

    def on_body(self, body: bytes) -> None:
        self.rest += body
        if self._streamed:
            *events, self.rest = self.rest.split(b"\n\n")
            for event in events:
                if event.startswith(b"data: {"):
                    self.events += 1
                    self.last_event = event[6:]
                    if self._on_event:
                        self._on_event(self.last_event)

    def on_message_complete(self) -> None:
        self.seconds = time.perf_counter() - self._sent
        if not self.ended.done():
            self.ended.set_result(self._parser.get_status_code())

    def connection_lost(self, error: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(None)


class Client:
    def __init__(self, url: httpx.URL | str, key: str | None = None, protocol: Protocol = native) -> None:
        self._url, self._protocol = httpx.URL(url), protocol
        self._tls = httpx.create_ssl_context() if self._url.scheme == "https" else None
        headers = {b"Host": self._url.netloc, b"Connection": b"close", b"Content-Type": b"application/json"}
        self._headers = b"".join(b"%b: %b\r\n" % pair for pair in (headers | authorization(key)).items())

    async def generate(self, request: Request, on_event: OnEvent | None = None) -> Reply:
        """Fails unless the server counted as many tokens as were asked for."""
        exchange = await self._send("POST", *(self._protocol if request.output else pooling)(request), on_event)
        try:
            ending = msgspec.json.decode(exchange.last_event or exchange.rest, type=Ending)
        except msgspec.DecodeError as error:
            raise Problem("failed", f"The end of a reply cannot be read: {error}.") from error
        if failure := ending.error:
            raise Problem("failed", f"A stream failed: {failure.get('detail') or failure.get('message')}")
        if (tokens := (ending.usage or ending.meta_info or TokenCounts()).completion_tokens) != request.output:
            raise Problem("failed", f"A request for {request.output} tokens got {tokens}.")
        return Reply(request, exchange.arrivals if request.output else [exchange.seconds], exchange.events)

    async def call(self, method: str, route: str, body: object = None) -> bytes:
        return (await self._send(method, route, body)).rest

    async def _send(self, method: str, route: str, body: object, on_event: OnEvent | None = None) -> Exchange:
        url, content = self._url, b"" if body is None else msgspec.json.encode(body)
        line = b"%b %b%b HTTP/1.1\r\n" % (method.encode(), url.raw_path.rstrip(b"/"), route.encode())
        sent = time.perf_counter()
        try:
            transport, exchange = await asyncio.get_running_loop().create_connection(
                lambda: Exchange(sent, on_event), url.host, url.port or (443 if self._tls else 80), ssl=self._tls
            )
        except OSError as error:
            raise Problem("unreachable", f"Cannot connect to {url}: {error}. See the server's log.") from error
        try:
            transport.write(b"%b%bContent-Length: %d\r\n\r\n%b" % (line, self._headers, len(content), content))
            status = await exchange.ended
        finally:
            transport.close()
        if status is None:
            raise Problem("closed", "The server closed a stream before its end.")
        if status >= 300:
            raise refusal(status, exchange.rest)
        return exchange


def refusal(status: int, body: bytes) -> Problem:
    try:
        error = msgspec.json.decode(body)
        detail = error["detail"] if "detail" in error else error["error"]["message"]
    except (ValueError, KeyError, TypeError):  # another protocol's error, or a proxy's page
        detail = body[:300].decode(errors="replace")
    return Problem("refused", f"The server answered {status}: {detail}")
