"""Running chat templates. An adapter's own is a tenant's program, so it runs in a process that is held to limits."""

import asyncio
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import PIPE, Popen
from typing import Any

import msgspec
import psutil
from transformers.utils.chat_template_utils import render_jinja_template

from loramux.app.errors import Problem

SECONDS, MEMORY, CHARACTERS = 2, 1 << 30, 1 << 24  # for one chat. The seconds are of CPU time
OVERRUN = signal.SIGPROF  # with no handler it ends the process, even within one long operation of C's
TOO_COSTLY = (
    422,
    "template_too_costly",
    f"The adapter's chat template takes over {SECONDS} s or {MEMORY >> 30} GiB on these messages, or writes over "
    f"{CHARACTERS:,} characters. Send fewer messages, or register the adapter with a simpler template.",
)
STOPPED = "The process that runs adapters' chat templates stopped. It is started again: repeat the request."
COMMAND = f"import sys; sys.modules['torch'] = None; from {__name__} import work; work()"  # as `keep_torch_out` does

Job = dict[str, Any]  # the arguments of `render_jinja_template`


def render(job: Job) -> str:
    """Here, and with no limit."""
    try:
        text: str = render_jinja_template(**job)[0][0]
        text.encode()  # an escape in the template can spell half a character, which no tokenizer takes
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and fails in any way on messages it does not expect
        cause = str(error)[:300].encode(errors="replace").decode()
        raise Problem(400, "invalid_messages", f"The chat template refuses these messages: {cause}") from None
    return text


class Renderer:
    """A process that takes one job at a time. It starts with the first, and again after one that overran."""

    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self._thread = ThreadPoolExecutor(1, "renderer")
        self._process: Popen[bytes] | None = None

    async def render(self, job: Job) -> str:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, job, time.monotonic())

    def _ask(self, job: Job, asked: float) -> str:
        if time.monotonic() - asked > self._max_wait:
            detail = f"This key's earlier chats kept its templates busy for {self._max_wait:g} s (--max-queue-wait)."
            raise Problem(429, "queue_timeout", f"{detail} Try again shortly.")
        process = self._process = self._process or Popen(
            [sys.executable, "-P", "-c", COMMAND],
            stdin=PIPE,  # closes when this process ends, however it does, and the other follows
            stdout=PIPE,
            start_new_session=True,  # Ctrl-C reaches only this process, which lets running requests finish
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(job) + b"\n")
            process.stdin.flush()
        if not (line := process.stdout.readline()).endswith(b"\n"):
            self._process = None
            with suppress(BrokenPipeError), process:  # closes its pipes
                status = process.wait()
            if status == -OVERRUN:
                raise Problem(*TOO_COSTLY)
            raise Problem(503, "template_process_failed", STOPPED)
        reply = msgspec.json.decode(line, type=str | tuple[int, str, str])
        if isinstance(reply, str):
            return reply
        raise Problem(*reply)


def work() -> None:
    """The other process. Each job is a line of JSON, and so is each text or refusal."""
    most = psutil.Process().memory_info().vms + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1]))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        reply: object
        try:
            reply = text = render(msgspec.json.decode(line))
            if len(text) > CHARACTERS:
                raise Problem(*TOO_COSTLY)
        except MemoryError:  # compiled templates are kept, and can hold much of it
            signal.raise_signal(OVERRUN)
        except Problem as problem:
            reply = problem.status, problem.code, problem.detail
        sys.stdout.buffer.write(msgspec.json.encode(reply) + b"\n")
        sys.stdout.buffer.flush()
