"""From one internal request to a prompt for the engine: its tokens, sampling parameters, grammar and images."""

from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from loramux.app.api.auth.callers import Caller
from loramux.app.api.serving.chats import Chats
from loramux.app.api.serving.choice import Prompt
from loramux.app.api.serving.constraints import resolve_grammar
from loramux.app.api.serving.embedding_input import prepare_embedding
from loramux.app.api.serving.images import Images, ModelInput
from loramux.app.api.serving.request import (
    Chat,
    GenerationRequest,
    check_ids,
    fit_context,
    last_match,
    resolve_sampling,
)
from loramux.app.common.settings import Settings
from loramux.app.registry.registry import Lease
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer

INLINE_CHARACTERS = 512  # tokenizing up to this many costs about as much as a trip to a thread


class Prompts:
    def __init__(self, settings: Settings, base: ModelTokenizer, chats: Chats, images: Images) -> None:
        self._settings, self._base, self._chats, self._images = settings, base, chats, images

    async def prepare(
        self,
        request: GenerationRequest,
        lease: Lease | None,
        tokenizer: ModelTokenizer,
        caller: Caller,
        prompts: int,
        held: ExitStack,
        max_context: int,
    ) -> Prompt:
        if request.pooling:
            request = await _for_embedding(request, tokenizer, max_context)
        base_vocab = self._base.model_vocab_size
        encoded = await self._tokenize(request, tokenizer, max_context)
        ids = encoded.ids
        max_new_tokens = fit_context(request, len(ids), tokenizer, max_context)

        adapter, start, vocab_size = None, 0, base_vocab
        if lease:
            # An aLoRA adapter acts from its last invocation on, and not at all without one.
            match = last_match(ids, lease.invocation_tokens) if lease.invocation_tokens else 0
            if match is not None:
                adapter, start, vocab_size = lease.adapter, match, lease.vocab_size
        check_ids(ids, "The prompt", vocab_size)
        check_ids(ids[:start], "The prompt before the adapter's invocation", base_vocab)
        sampling = resolve_sampling(request, len(ids), max_new_tokens, tokenizer, vocab_size, self._settings)
        grammar = await resolve_grammar(request, ids, tokenizer, vocab_size, prompts, self._settings)
        versions, salt = lease.versions if lease else [], caller.cache_salt(request.options.cache_salt)
        placed = await self._images.show(encoded.images, salt, held)
        return Prompt(request, ids, sampling, tokenizer, vocab_size, versions, adapter, start, salt, grammar, placed)

    async def _tokenize(self, request: GenerationRequest, tokenizer: ModelTokenizer, max_context: int) -> ModelInput:
        input = request.input
        if callable(input):
            return ModelInput(await tokenizer.run(partial(input, tokenizer, max_context)))
        if isinstance(input, list):
            return ModelInput(input)
        if isinstance(input, Chat):
            return await self._chats.encode(input, tokenizer, max_context)
        encode = partial(tokenizer.encode, input, max_context, request.add_special_tokens)
        return ModelInput(encode() if _is_quick(input, tokenizer) else await tokenizer.run(encode))


async def _for_embedding(request: GenerationRequest, tokenizer: ModelTokenizer, max_context: int) -> GenerationRequest:
    """The same request, as token ids and with all of its pooling given."""
    input = request.input
    assert request.pooling and isinstance(input, str | list)
    prepare = partial(prepare_embedding, input, request.pooling, request.add_special_tokens, tokenizer, max_context)
    quick = _is_quick(input, tokenizer) and not tokenizer.sentence_model
    ids, pooling = prepare() if quick else await tokenizer.run(prepare, renders=bool(tokenizer.sentence_model))
    return replace(request, input=ids, pooling=pooling)


def _is_quick(input: str | list[int], tokenizer: ModelTokenizer) -> bool:
    return isinstance(input, list) or (len(input) <= INLINE_CHARACTERS and not tokenizer.has_own_tokenizer)
