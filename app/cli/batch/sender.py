"""Sends a batch's requests: as many at once as the server takes, and each until it has its answer."""

import asyncio
import math
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from functools import partial

import httpx
import msgspec
from msgspec import Raw

from loramux.app.cli.batch.lines import Job, LineError, LineResponse, OutputLine
from loramux.app.cli.client import check
from loramux.app.common.errors import Problem

MOST_BYTES = 64 << 20  # of the bodies that are open, beyond the first
ATTEMPTS = 6  # of a line on which the server fails
PAUSE = 1.0  # seconds between looks at a server that is away, and before a second attempt. Each further one doubles it
CALM = 5.0  # seconds after a 429 until more are sent at once
QUIET = 60.0  # seconds without an answer, after which the server is asked whether it is still there
PROBE_TIMEOUT = 30.0
FAULTS = {408, 500, 502, 503, 504}
ABORTED = re.compile(rb'"finish_reason":(\{"type":)?"abort"')  # in any protocol's reply. In a text, quotes are escaped


class Sender:
    """The window of open requests. It narrows while the server answers 429, and closes while the server is away."""

    def __init__(
        self,
        connect: Callable[[], httpx.AsyncClient],
        concurrency: int,
        patience: float,
        record: Callable[[int, OutputLine], None],
        say: Callable[[str], None],
    ) -> None:
        self._connect, self._concurrency, self._patience = connect, concurrency, patience
        self._record, self._say = record, say
        self._window, self._refused_at, self._bytes = concurrency, -math.inf, 0
        self._open: set[asyncio.Task[bool]] = set()
        self._again: deque[Job] = deque()
        self._faults: Counter[int] = Counter()  # by line
        self._changed, self._in_doubt = asyncio.Event(), False
        # A client for each connection: one that pools hundreds looks through them all for every request.
        self._idle: list[httpx.AsyncClient] = []
        self._clients = AsyncExitStack()

    async def run(self, jobs: Iterator[Job]) -> None:
        try:
            async with self._clients, self._connect() as probe, asyncio.TaskGroup() as tasks:
                reply = await probe.get("/ready", timeout=PROBE_TIMEOUT)  # a wrong address is not waited for
                self._in_doubt = reply.status_code == 503
                if not self._in_doubt:
                    check(reply)
                while True:
                    if self._in_doubt:
                        self._in_doubt = False
                        await self._await_server(probe)
                    self._fill(jobs, tasks)
                    if not self._open:
                        return
                    self._changed.clear()
                    try:
                        async with asyncio.timeout(QUIET):
                            await self._changed.wait()
                    except TimeoutError:
                        self._in_doubt = True
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _fill(self, jobs: Iterator[Job], tasks: asyncio.TaskGroup) -> None:
        while len(self._open) < self._window and self._bytes < MOST_BYTES:
            if (job := self._again.popleft() if self._again else next(jobs, None)) is None:
                return
            self._open.add(task := tasks.create_task(self._attempt(job)))
            self._bytes += len(job.body)
            task.add_done_callback(partial(self._ended, job))

    def _ended(self, job: Job, task: asyncio.Task[bool]) -> None:
        self._open.remove(task)
        self._bytes -= len(job.body)
        if task.cancelled() or task.exception() or not task.result():
            self._again.append(job)
        else:
            del self._faults[job.line]
        self._changed.set()

    async def _attempt(self, job: Job) -> bool:
        """Returns whether the job now has its result."""
        try:
            reply = await self._post(job)
        except httpx.RequestError as error:
            result = OutputLine(job.id, job.custom_id, None, LineError("no_answer", describe(error), job.line))
            return await self._after_fault(job, result)
        if reply.status_code in (401, 403) or reply.is_redirect:  # it would be so for every line
            check(reply)
        result = result_of(job, reply)
        if reply.status_code in FAULTS or (result.error and result.error.code in ("queue_timeout", "aborted")):
            return await self._after_fault(job, result)
        if reply.status_code == 429:
            self._window, self._refused_at = max(min(self._window, len(self._open)) - 1, 1), time.monotonic()
            wait = reply.headers.get("retry-after", "")
            await asyncio.sleep(PAUSE * int(wait if wait.isdecimal() else 1))
            return False
        if time.monotonic() > self._refused_at + CALM:
            self._window = min(self._window + 1, self._concurrency)
        self._record(job.line, result)
        return True

    async def _post(self, job: Job) -> httpx.Response:
        if self._idle:
            client = self._idle.pop()
        else:
            client = self._connect()
            self._clients.push_async_callback(client.aclose)
        try:
            return await client.post(job.url, content=job.body)
        finally:
            self._idle.append(client)

    async def _after_fault(self, job: Job, result: OutputLine) -> bool:
        """The cause may be the line's or the server's. Nothing is sent to a server that is away, so that is one."""
        self._faults[job.line] += 1
        self._in_doubt = True
        self._changed.set()
        if self._faults[job.line] == ATTEMPTS:
            self._record(job.line, result)
            return True
        await asyncio.sleep(PAUSE * 2 ** (self._faults[job.line] - 1))
        return False

    async def _await_server(self, probe: httpx.AsyncClient) -> None:
        """If it has been away, what is still open is sent again: a machine that vanishes closes no connection."""
        if not (cause := await why_not_ready(probe)):
            return
        self._say(f"Waiting up to {self._patience:g} s for the server. {cause}")
        deadline = time.monotonic() + self._patience
        while cause:
            if time.monotonic() >= deadline:
                raise Problem("server_away", f"{cause} Once the server is back, run the command again to go on.")
            await asyncio.sleep(PAUSE)
            cause = await why_not_ready(probe)
        self._say("The server is ready.")
        self._window = self._concurrency
        for task in self._open:
            task.cancel()


async def why_not_ready(probe: httpx.AsyncClient) -> str | None:
    """A server stays ready without its store, for the adapters in its memory. A batch's next ones would all fail."""
    try:
        check(await probe.get("/ready", timeout=PROBE_TIMEOUT))
        status = await probe.get("/status", timeout=PROBE_TIMEOUT)
    except httpx.RequestError as error:
        return describe(error)
    except Problem as problem:
        return problem.detail
    return "The server cannot reach its store." if b'"store_reachable":false' in status.content else None


def describe(error: httpx.RequestError) -> str:
    return f"No answer from {error.request.url}: {str(error).rstrip('.') or type(error).__name__}."


def result_of(job: Job, reply: httpx.Response) -> OutputLine:
    try:
        body = msgspec.json.format(reply.content, indent=-1)  # on one line
    except msgspec.DecodeError:  # a proxy's page
        if reply.is_success:
            raise Problem("unknown", f"{reply.url} is not a loramux server. Set --url.") from None
        body = msgspec.json.encode({"error": reply.text[:1000]})
    response = LineResponse(reply.status_code, reply.headers.get("x-request-id", ""), Raw(body))
    error = None if reply.is_success else LineError(*cause_in(body, reply.status_code), job.line)
    if reply.is_success and ABORTED.search(body):
        error = LineError("aborted", "The server aborted the request, so its reply is cut short.", job.line)
    return OutputLine(job.id, job.custom_id, response, error)


def cause_in(body: bytes, status: int) -> tuple[str, str]:
    """The code and the message of an error, in whichever protocol's shape."""
    with suppress(msgspec.DecodeError):
        match msgspec.json.decode(body):
            case (
                {"code": str(code), "detail": str(message)}
                | {"error": {"code": str(code), "message": str(message)}}
                | {"error": {"type": str(code), "message": str(message)}}
                | {"error_type": str(code), "error": str(message)}
            ):
                return code, message
    return f"http_{status}", f"The server answered {status}."
