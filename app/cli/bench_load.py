"""The load that `loramux bench` puts on a server: clients that each send their next request when the last one ends."""

import asyncio
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice, pairwise
from typing import Literal, get_args

import httptools
import httpx
import msgspec
from msgspec import Struct

from loramux.app.cli.client import authorization
from loramux.app.errors import Problem

Mix = Literal["base", "one", "uniform", "zipf"]
MIXES: tuple[Mix, ...] = get_args(Mix)


class Percentiles(Struct):
    p50: float
    p90: float
    p99: float


class Result(Struct):
    mix: Mix
    clients: int
    requests: int
    adapters: int  # how many different ones the requests named
    seconds: float
    input_tokens: int
    output_tokens: int
    input_tokens_per_second: float
    output_tokens_per_second: float
    first_token_ms: Percentiles | None
    between_tokens_ms: Percentiles | None


class Event(Struct):
    output_ids: list[int] = []
    error: dict[str, object] | None = None


@dataclass
class Workload:
    adapters: list[str]
    vocab_size: int
    prompt_tokens: int
    output_tokens: int
    rng: random.Random = field(default_factory=random.Random)  # unseeded, so that no run finds another's prefixes

    def draw(self, mix: Mix, count: int) -> list[tuple[str | None, list[int], int]]:
        """Adapter, prompt and output length. Lengths lie within half of their mean, and are the same for every mix."""
        lengths, requests = random.Random(0), []
        ids = range(self.vocab_size // 2)  # an adapter that was resized to its tokenizer lacks the last ones
        for adapter in self._pick(mix, count):
            prompt, output = (
                max(1, round(mean * lengths.uniform(0.5, 1.5))) for mean in (self.prompt_tokens, self.output_tokens)
            )
            requests.append((adapter, self.rng.choices(ids, k=prompt), output))
        return requests

    def _pick(self, mix: Mix, count: int) -> Iterable[str | None]:
        if mix == "zipf":
            return random.Random(0).choices(self.adapters, [1 / (n + 1) for n in range(len(self.adapters))], k=count)
        if mix == "uniform":
            return islice(cycle(self.adapters), count)
        return [self.adapters[0] if mix == "one" else None] * count


class Stream(asyncio.Protocol):
    """One request on a connection of its own. A general HTTP client would be slower than the server it measures."""

    def __init__(self, request: bytes) -> None:
        self.arrivals: list[float] = []  # one for each token
        self.ended: asyncio.Future[Problem | None] = asyncio.get_running_loop().create_future()
        self._request = request
        self._parser = httptools.HttpResponseParser(self)
        self._unread = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.write(self._request)  # type: ignore[attr-defined]

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        if self._parser.get_status_code() != 200:
            self._unread += body
            return
        now = time.perf_counter()
        *events, self._unread = (self._unread + body).split(b"\n\n")
        for data in events:
            if data != b"data: [DONE]":
                event = msgspec.json.decode(data.removeprefix(b"data: "), type=Event)
                self.arrivals += [now] * len(event.output_ids)
                if event.error:
                    self._end(Problem(502, "failed", f"A stream failed: {event.error.get('detail')}"))

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        self._end(None if status == 200 else refusal(status, self._unread))

    def connection_lost(self, error: Exception | None) -> None:
        self._end(Problem(502, "closed", "The server closed a stream before its end."))

    def _end(self, problem: Problem | None) -> None:
        if not self.ended.done():
            self.ended.set_result(problem)


def refusal(status: int, body: bytes) -> Problem:
    try:
        detail = msgspec.json.decode(body)["detail"]
    except (ValueError, KeyError, TypeError):  # a proxy's page
        detail = body[:200].decode(errors="replace")
    return Problem(status, "refused", f"The server answered {status}: {detail}")


async def measure(url: httpx.URL, key: str | None, workload: Workload, mix: Mix, clients: int, count: int) -> Result:
    head = b"POST %b/generate HTTP/1.1\r\nHost: %b\r\nConnection: close\r\n" % (url.raw_path.rstrip(b"/"), url.netloc)
    head += b"Content-Type: application/json\r\n" + b"".join(
        b"%b: %b\r\n" % pair for pair in authorization(key).items()
    )
    drawn, requests = workload.draw(mix, count), []
    for adapter, ids, output in drawn:
        fields = {"adapter_id": adapter, "input_ids": ids, "max_new_tokens": output}
        body = msgspec.json.encode(fields | {"temperature": 0, "ignore_eos": True, "stream": True})
        requests.append(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
    queue, loop, secure = iter(requests), asyncio.get_running_loop(), url.scheme == "https"
    tls = httpx.create_ssl_context() if secure else None
    firsts: list[float] = []
    gaps: list[float] = []

    async def client() -> None:
        for request in queue:
            sent = time.perf_counter()
            port = url.port or (443 if secure else 80)
            transport, stream = await loop.create_connection(partial(Stream, request), url.host, port, ssl=tls)
            try:
                if problem := await stream.ended:
                    raise problem
            finally:
                transport.close()
            firsts.append(stream.arrivals[0] - sent)
            gaps.extend(later - earlier for earlier, later in pairwise(stream.arrivals))

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    seconds = time.perf_counter() - started
    input_tokens, output_tokens = sum(len(ids) for _, ids, _ in drawn), len(firsts) + len(gaps)
    return Result(
        mix=mix,
        clients=clients,
        requests=count,
        adapters=len({adapter for adapter, _, _ in drawn if adapter}),
        seconds=round(seconds, 3),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        input_tokens_per_second=round(input_tokens / seconds, 1),
        output_tokens_per_second=round(output_tokens / seconds, 1),
        first_token_ms=percentiles(firsts),
        between_tokens_ms=percentiles(gaps),
    )


def percentiles(seconds: list[float]) -> Percentiles | None:
    """By nearest rank, in milliseconds."""
    if not seconds:
        return None
    ordered = sorted(seconds)
    return Percentiles(*(round(1000 * ordered[(len(ordered) * p - 1) // 100], 2) for p in (50, 90, 99)))
