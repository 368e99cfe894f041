"""From an internal request to a running generation: admission, adapter versions, tokens."""

import asyncio
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from loramux.app.api.auth.access import OPERATOR, Access
from loramux.app.api.auth.callers import Caller
from loramux.app.api.serving.adapters import Adapters
from loramux.app.api.serving.admission import Admission, check_limits
from loramux.app.api.serving.buffers import Buffers
from loramux.app.api.serving.choice import Prompt
from loramux.app.api.serving.context import REVOKED, RequestContext, current_context
from loramux.app.api.serving.control import Controller
from loramux.app.api.serving.generation import Generation
from loramux.app.api.serving.images import Images
from loramux.app.api.serving.low_priority import LowPriorityAdapters
from loramux.app.api.serving.prompts import Prompts, check_prompt_logprobs, check_scores
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.errors import Problem
from loramux.app.common.keys import Key
from loramux.app.common.messages import Failure, Grammar
from loramux.app.common.priority import NORMAL
from loramux.app.common.settings import Settings
from loramux.app.engine.client import EngineClient, as_problem
from loramux.app.registry.leases import Lease
from loramux.app.registry.registry import Registry
from loramux.app.registry.splits import Draws
from loramux.app.tokenizer.group import TokenizerGroup
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer
from loramux.app.tokenizer.sandbox import Sandbox

LOAD_POLL = 0.1  # seconds
SHUTTING_DOWN = Failure("shutting_down", "The server is shutting down. Send the request again.")


class Service:
    """What routes call. It admits requests, holds their adapters' versions, and starts them in the engine.

    It acts for the caller of the current request context.
    """

    def __init__(
        self, settings: Settings, engine: EngineClient, registry: Registry, tokenizers: TokenizerGroup
    ) -> None:
        self.settings = settings
        self.engine = engine
        self.registry = registry
        self.tokenizers = tokenizers
        self.stopping = False  # open requests finish, and no others start
        self.access = Access(settings)
        self.buffers = Buffers(settings)
        self.images = Images(settings, engine)
        self.prompts = Prompts(settings, self.images)
        # One for each key, so that none waits for another's templates and tokenizers.
        self._sandboxes: defaultdict[Caller, Sandbox] = defaultdict(lambda: Sandbox(settings.engine.max_queue_wait))
        self.admission = Admission(settings, engine)
        self._low_priority = LowPriorityAdapters(registry.residents.host.extents.size // 2)
        self.controller = Controller(engine)
        self.open_requests: set[RequestContext] = set()
        self._divide_memories()

    @property
    def max_context(self) -> int:
        return self.prompts.max_context

    async def start(self) -> None:
        await self.registry.start()
        ready = await self.engine.ready()
        self.prompts.max_context, self.images.mm_config = ready.max_context, ready.mm_config
        self.prompts.routed_shape = ready.routed_shape

    def replace_keys(self, keys: dict[str, Key]) -> None:
        """All at once, between two requests. A generation goes on if its key's value or its name is still there."""
        self.access.replace_keys(keys)
        self.registry.divide_among(keys)
        self._divide_memories()
        for caller in self.access.by_name.values():
            self.admission.quota(caller).set_limits(caller)
        for caller in [caller for caller in self._sandboxes if caller.name not in keys]:
            del self._sandboxes[caller]  # its process ends once it is idle
        for context in list(self.open_requests):
            context.revoked = self.access.has_revoked(context.caller)
            if context.revoked and context.generation and context.caller.name not in keys:
                context.generation.fail(Problem("unauthorized", REVOKED))

    def _divide_memories(self) -> None:
        if self.registry.memories:
            tenants = {caller.tenant for caller in self.access.by_name.values() if caller.role != "metrics"}
            self.registry.memories.divide_among(tenants or {OPERATOR.tenant})

    async def loaded(self) -> None:
        """Returns once the model has loaded, or never will."""
        while not (self.max_context or self.engine.failure or self.stopping):  # noqa: ASYNC110
            await asyncio.sleep(LOAD_POLL)

    def stop(self) -> None:
        self.stopping = True
        self.controller.stop()

    def check_alive(self) -> None:
        if self.engine.failure:
            raise as_problem(self.engine.failure)

    def check_ready(self) -> None:
        self.check_alive()
        if self.stopping:
            raise as_problem(SHUTTING_DOWN)
        if not self.max_context:
            raise Problem("not_ready", "The model is still loading. Try again once GET /ready answers 200.")

    def adapters(self) -> Adapters:
        return Adapters(self.registry, self.admission, current_context.get().caller)

    async def generate(self, requests: list[GenerationRequest]) -> Generation:
        """Start all the requests, or none."""
        check_limits(requests, self.settings)
        context = current_context.get()
        with ExitStack() as held:
            on_end = held.enter_context(self.admission.admit(requests))
            if timeline := context.timeline:
                timeline.mark("admitted")
            tracked = held.enter_context(self.controller.track(context))
            await self.controller.hold(tracked)
            loaded = await self._low_priority.reserve(requests, context, held) if context.priority > NORMAL else None
            context.draws = Draws(requests[0].user)
            versions: dict[tuple[tuple[str, float], ...], tuple[Lease | None, ModelTokenizer]] = {}
            prompts: list[Prompt] = []
            grammars: dict[Grammar | None, Grammar | None] = {}  # one copy of each
            for request in requests:
                if prompts:
                    await asyncio.sleep(0)  # streams go on between a batch's prompts
                if (named := tuple(request.adapters)) not in versions:  # once, or a batch could straddle an update
                    hold = partial(self.hold, request.adapters, held, context.draws)
                    versions[named] = await self.controller.outlast_pauses(tracked, hold)
                prompt = await self.prompts.prepare(request, *versions[named], len(requests), held)
                grammar = grammars.setdefault(prompt.grammar, prompt.grammar)
                memory = await self._memory(prompt, context.caller)
                prompts.append(replace(prompt, grammar=grammar, timeline=timeline, memory=memory))
            if loaded:
                loaded({lease.adapter for lease, _ in versions.values() if lease})
            check_prompt_logprobs(prompts)
            check_scores(prompts)
            context.check_key()
            if timeline:
                timeline.mark("submitted")
            context.generation = Generation(
                prompts, context.caller.tenant, context.priority, self.engine, held, on_end, context.hold_reply
            )
            tracked.start(context.generation)
            return context.generation

    async def _memory(self, prompt: Prompt, caller: Caller) -> int | None:
        if not (self.registry.memories and prompt.sampling.max_new_tokens):
            return None
        return await self.registry.memories.open(caller.tenant, prompt.cache_salt, prompt.versions, prompt.vocab_size)

    async def hold(
        self, adapters: list[tuple[str, float]], held: ExitStack, draws: Draws
    ) -> tuple[Lease | None, ModelTokenizer]:
        """The adapters' current versions, until `held` closes, and the tokenizer that goes with them."""
        if not adapters:
            return None, self.tokenizers.base
        context = current_context.get()
        with context.timeline.loading(adapters) if context.timeline else nullcontext():
            lease = await self.adapters().lease(adapters, draws)
            held.callback(lease.release)
            key, files = (lease.text.key, lease.text.files) if lease.text else ("", {})
            sandbox = self._sandboxes[context.caller]
            return lease, await self.tokenizers.of_adapter(key, files, lease.has_template, sandbox)
