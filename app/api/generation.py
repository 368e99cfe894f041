"""Requests while they run. The engine's outputs are folded in as they come, whatever the pace of the client."""

import asyncio
import time
import uuid
from contextlib import ExitStack
from copy import copy
from functools import partial

import structlog
from msgspec.structs import replace

from loramux.app.api.choice import Choice, Prompt
from loramux.app.engine_client import EngineClient, as_problem
from loramux.app.errors import Problem
from loramux.app.messages import Output, Submit

log = structlog.get_logger()


class Generation:
    """The choices of one HTTP request. It takes over `held`, and closes that once the engine has ended them all."""

    def __init__(self, prompts: list[Prompt], engine: EngineClient, held: ExitStack) -> None:
        self.id = uuid.uuid4().hex
        self.prompts = prompts
        self.choices: list[Choice] = []
        self.problem: Problem | None = None
        self.first_output = 0.0  # when it came, by time.monotonic
        self._engine = engine
        self._changed: dict[Choice, None] = {}  # an ordered set
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

        commands = []
        for prompt in prompts:
            for n in range(prompt.request.sequences):
                self.choices.append(Choice(len(self.choices), prompt))
                commands.append(
                    Submit(
                        id=next(engine.ids),
                        input_ids=prompt.input_ids,
                        sampling=replace(prompt.sampling, seed=(prompt.sampling.seed + n) % 2**63),
                        vocab_size=prompt.vocab_size,
                        adapter=prompt.adapter,
                        adapter_start=prompt.adapter_start,
                        cache_salt=prompt.cache_salt,
                        grammar=prompt.grammar,
                        images=prompt.images,
                        pooling=prompt.request.pooling.method if prompt.request.pooling else None,
                    )
                )
        self._held = held.pop_all()  # not before: a choice's tokenizer can fail on the prompt
        self.unfinished = len(commands)
        self._in_engine = {command.id for command in commands}
        for command, choice in zip(commands, self.choices, strict=True):
            engine.submit(command, partial(self._receive, choice))

    async def changes(self) -> dict[Choice, None]:
        """Wait for the choices that have moved since the last call. Raises the Problem that ended the request."""
        if not self._changed and not self.problem:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self.problem and not self._changed:
            raise copy(self.problem)  # a shared one would keep the frames of every request that raised it
        changed, self._changed = self._changed, {}
        return changed

    def fail(self, problem: Problem) -> None:
        """Cancel whatever still runs. Without effect on a request that has ended."""
        if self.unfinished and not self.problem:
            self.problem = problem
            for id in list(self._in_engine):
                self._engine.cancel(id)
            self._wake()

    def _receive(self, choice: Choice, output: Output) -> None:
        if output.finish:
            self._in_engine.remove(output.id)
            if not self._in_engine:
                self._held.close()
        if choice.finish or self.problem:
            return  # the engine ran on until it saw the Cancel
        if output.failure:
            self.fail(as_problem(output.failure))
            return
        if not self.first_output:
            self.first_output = time.monotonic()
        try:
            choice.take(output)
        except BaseException:  # an adapter's tokenizer can panic, and the rest of this step's outputs must go out
            log.exception("Decoding failed", adapters=choice.prompt.versions)
            self.fail(Problem(500, "internal_error", "The tokenizer failed on the output. The log has the cause."))
            return
        if choice.finish:
            self.unfinished -= 1
            self._engine.cancel(output.id)
        self._changed[choice] = None
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
