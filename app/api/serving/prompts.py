"""From one internal request to a prompt for the engine: its tokens, sampling parameters, grammar and images."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from loramux.app.api.limits import check_ids, check_total
from loramux.app.api.serving.choice import Prompt
from loramux.app.api.serving.constraints import resolve_grammar
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.embedding_input import prepare_embedding
from loramux.app.api.serving.images import Images, ModelInput
from loramux.app.api.serving.pooling import PoolingParams
from loramux.app.api.serving.pooling_input import prepare_scoring
from loramux.app.api.serving.request import Chat, GenerationRequest
from loramux.app.api.serving.routed_experts import resolve_routed
from loramux.app.api.serving.sampling import fit_context, resolve_sampling
from loramux.app.api.serving.scoring import check_generates, resolve_task
from loramux.app.api.serving.thinking_budget import add_thinking_budget
from loramux.app.api.serving.token_rules import add_token_rules
from loramux.app.api.tool_parsers.grammar import Constraint
from loramux.app.api.tool_parsers.history import fitted
from loramux.app.api.tool_parsers.turn import resolve_turn
from loramux.app.common.messages import RoutedShape
from loramux.app.common.settings import Settings
from loramux.app.registry.leases import Lease
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

MAX_PROMPT_LOGPROBS = 2**22  # 20 alternatives at each of 128K tokens fit
MAX_STREAMED_LOGPROBS = 2**18  # of prompts: a stream's events are written on the event loop
MAX_SCORES = 2**22  # 32 labels at each of 128K tokens
INLINE_CHARACTERS = 512  # tokenizing up to this many costs about as much as a trip to a thread


class Prompts:
    """Prepares requests for the engine: it renders, tokenizes and checks them."""

    def __init__(self, settings: Settings, images: Images) -> None:
        self._settings, self._images = settings, images
        self.max_context = 0  # known once started
        self.routed_shape: RoutedShape | None = None  # likewise

    async def prepare(
        self, request: GenerationRequest, lease: Lease | None, tokenizer: ModelTokenizer, prompts: int, held: ExitStack
    ) -> Prompt:
        """`prompts` are those of the whole batch."""
        head = lease.head if lease else None
        if request.pooling:
            encoded, pooling = await self._to_pool(request, resolve_task(request.pooling, head, tokenizer), tokenizer)
            request = replace(request, pooling=pooling)
        else:
            check_generates(head)
            request = await _truncated(request, tokenizer, self.max_context)
            encoded = await self._tokenize(request, tokenizer)
        ids, options, settings = encoded.ids, request.options, self._settings
        max_new_tokens = fit_context(request, len(ids), tokenizer, self.max_context)

        adapter, start, vocab_size = None, 0, tokenizer.model_vocab_size
        if lease:
            # An aLoRA adapter acts from its last invocation on, and not at all without one.
            match = last_match(ids, lease.invocation_tokens) if lease.invocation_tokens else 0
            if match is not None:
                adapter, start, vocab_size = lease.adapter, match, lease.vocab_size
        check_ids(ids, "The prompt", vocab_size)
        check_ids(ids[:start], "The prompt before the adapter's invocation", tokenizer.model_vocab_size)
        sampling = resolve_sampling(request, len(ids), max_new_tokens, tokenizer, vocab_size, settings)
        sampling = await add_token_rules(sampling, options, tokenizer, vocab_size, prompts)
        turn, answer = None, Constraint(options.json_schema, options.regex)
        if request.turn and isinstance(request.input, Chat):
            turn = resolve_turn(request.turn, answer, request.input, ids, tokenizer, settings)
            sampling = await add_thinking_budget(sampling, turn, tokenizer, vocab_size)
        grammar = await resolve_grammar(options, turn, tokenizer, vocab_size, prompts, settings)
        versions, salt = lease.versions if lease else [], current_context.get().caller.cache_salt(options.cache_salt)
        routed = resolve_routed(request, len(ids), self.routed_shape)
        placed = await self._images.send(encoded.images, salt, held)
        prediction = await self._predict(request, tokenizer, vocab_size)
        return Prompt(
            request, ids, sampling, tokenizer, vocab_size, versions, adapter, start, salt, grammar, placed, turn,
            routed, prediction,
        )  # fmt: skip

    async def encode_chat(self, chat: Chat, tokenizer: ModelTokenizer, limit: int) -> ModelInput:
        """As with `ModelTokenizer.encode`, more ids than `limit` may be only a start."""
        chat = self._images.prepare(chat, tokenizer)

        def encode() -> ModelInput:
            text = tokenizer.render(fitted(chat, tokenizer))
            return self._images.place(chat, tokenizer.encode(text, limit, special_tokens=False), tokenizer, limit)

        return await tokenizer.run(encode, renders=True)

    async def _tokenize(self, request: GenerationRequest, tokenizer: ModelTokenizer) -> ModelInput:
        input = request.input
        if isinstance(input, list):
            return ModelInput(input)
        if isinstance(input, Chat):
            return await self.encode_chat(input, tokenizer, self.max_context)
        encode = partial(tokenizer.encode, input, self.max_context, request.add_special_tokens)
        return ModelInput(encode() if _is_quick(input, tokenizer) else await tokenizer.run(encode))

    async def _predict(self, request: GenerationRequest, tokenizer: ModelTokenizer, vocab_size: int) -> list[int]:
        """The tokens of its prediction that the model has, as far as a context holds."""
        if not (request.prediction and self._settings.engine.speculate):
            return []
        ids = await tokenizer.run(partial(tokenizer.encode, request.prediction, self.max_context, False))
        return [id for id in ids[: self.max_context] if id < vocab_size]

    async def _to_pool(
        self, request: GenerationRequest, asked: PoolingParams, tokenizer: ModelTokenizer
    ) -> tuple[ModelInput, PoolingParams]:
        """The tokens to embed or to score, and the pooling with the model's defaults."""
        input, limit = request.input, self.max_context

        def encode() -> tuple[ModelInput, PoolingParams]:
            prepare = prepare_scoring if asked.head else prepare_embedding
            ids, pooling = prepare(input, asked, request.add_special_tokens, tokenizer, limit)
            if isinstance(input, Chat):
                return self._images.place(input, ids, tokenizer, limit), pooling
            return ModelInput(ids), pooling

        if isinstance(input, Chat):
            input = self._images.prepare(input, tokenizer)
        elif not (asked.query or tokenizer.sentence_model):
            return encode() if _is_quick(input, tokenizer) else await tokenizer.run(encode)
        return await tokenizer.run(encode, renders=True)


async def _truncated(request: GenerationRequest, tokenizer: ModelTokenizer, max_context: int) -> GenerationRequest:
    """The same request, as the token ids that its truncation leaves, if it has one."""
    if not request.truncation:
        return request
    assert not isinstance(request.input, Chat)
    encode = partial(request.truncation.encode, request.input, request.add_special_tokens, tokenizer, max_context)
    return replace(request, input=await tokenizer.run(encode))


def _is_quick(input: str | list[int], tokenizer: ModelTokenizer) -> bool:
    return isinstance(input, list) or (len(input) <= INLINE_CHARACTERS and not tokenizer.has_own_tokenizer)


def check_prompt_logprobs(prompts: Iterable[Prompt], stream: bool = False) -> None:
    scored = (prompt for prompt in prompts if prompt.sampling.prompt_logprobs)
    total = sum(
        len(each.input_ids) * (1 + each.sampling.top_logprobs + len(each.sampling.logprob_token_ids))
        + sum(map(len, each.sampling.prompt_logprob_token_ids))
        for each in scored
    )
    what = "logprobs of prompts and their alternatives" + (" to stream" if stream else "")
    check_total(total, what, MAX_STREAMED_LOGPROBS if stream else MAX_PROMPT_LOGPROBS)


def check_scores(prompts: Iterable[Prompt]) -> None:
    total = 0
    for prompt in prompts:
        if (pooling := prompt.request.pooling) and pooling.head:
            total += len(pooling.head.labels) * (len(prompt.input_ids) if pooling.each_token else 1)
    check_total(total, "scores", MAX_SCORES)


def last_match(ids: list[int], pattern: list[int]) -> int | None:
    """Where the last occurrence of `pattern` starts."""
    for start in range(len(ids) - len(pattern), -1, -1):
        if ids[start] == pattern[0] and ids[start : start + len(pattern)] == pattern:
            return start
    return None
