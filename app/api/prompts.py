"""From one internal request to a prompt for the engine: its tokens, sampling parameters, grammar and images."""

import asyncio
from contextlib import ExitStack

from loramux.app.api.callers import Caller
from loramux.app.api.chats import Chats
from loramux.app.api.choice import Prompt
from loramux.app.api.constraints import resolve_grammar
from loramux.app.api.images import Images, ModelInput
from loramux.app.api.pooling import check_pooling
from loramux.app.api.request import Chat, GenerationRequest, check_ids, fit_context, last_match, resolve_sampling
from loramux.app.registry.registry import Lease
from loramux.app.settings import Settings
from loramux.app.text.codec import Codec

INLINE_CHARACTERS = 512  # tokenizing up to this many costs about as much as a trip to a thread


class Prompts:
    def __init__(self, settings: Settings, base: Codec, chats: Chats, images: Images) -> None:
        self._settings, self._base, self._chats, self._images = settings, base, chats, images

    async def prepare(
        self,
        request: GenerationRequest,
        lease: Lease | None,
        codec: Codec,
        caller: Caller,
        sequences: int,
        held: ExitStack,
        max_context: int,
    ) -> Prompt:
        check_pooling(request.pooling, self._base.model_hidden_size)
        base_vocab = self._base.model_vocab_size
        encoded = await self._tokenize(request, codec, caller, max_context)
        ids = encoded.ids
        max_new_tokens = fit_context(request, len(ids), codec, max_context)

        adapter, start, vocab_size = None, 0, base_vocab
        if lease:
            # An aLoRA adapter acts from its last invocation on, and not at all without one.
            match = last_match(ids, lease.invocation_tokens) if lease.invocation_tokens else 0
            if match is not None:
                adapter, start, vocab_size = lease.adapter, match, lease.vocab_size
        check_ids(ids, "The prompt", vocab_size)
        check_ids(ids[:start], "The prompt before the adapter's invocation", base_vocab)
        sampling = resolve_sampling(request, max_new_tokens, codec, vocab_size, self._settings)
        grammar = await resolve_grammar(request, ids, codec, vocab_size, sequences, self._settings)
        versions, salt = lease.versions if lease else [], caller.cache_salt(request.options.cache_salt)
        placed = await self._images.show(encoded.images, salt, held)
        return Prompt(request, ids, sampling, codec, vocab_size, versions, adapter, start, salt, grammar, placed)

    async def _tokenize(self, request: GenerationRequest, codec: Codec, caller: Caller, max_context: int) -> ModelInput:
        input = request.input
        if callable(input):
            return ModelInput(await asyncio.to_thread(input, codec, max_context))
        if isinstance(input, list):
            return ModelInput(input)
        if isinstance(input, Chat):
            return await self._chats.encode(input, codec, caller, max_context)
        if len(input) <= INLINE_CHARACTERS:
            return ModelInput(codec.encode(input, max_context, request.add_special_tokens))
        return ModelInput(await asyncio.to_thread(codec.encode, input, max_context, request.add_special_tokens))
