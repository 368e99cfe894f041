"""/tokenize and /detokenize, with the tokenizer of the model that is named, in vLLM's, SGLang's and TGI's shapes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any, cast

from litestar import Router, post
from msgspec import Raw, Struct

from loramux.app.api.http.body import AnyRequest, decode_json, read_body, read_json
from loramux.app.api.http.errors import answer_as, errors_as
from loramux.app.api.http.schema import documented
from loramux.app.api.limits import check_ids
from loramux.app.api.protocols.openai.chat import Templated
from loramux.app.api.protocols.openai.errors import error_body, openai_codes
from loramux.app.api.protocols.openai.models import Named
from loramux.app.api.protocols.shared.conversation import Messages
from loramux.app.api.protocols.shared.fields import batch, refuse_unsupported
from loramux.app.api.protocols.shared.target import Target
from loramux.app.api.protocols.shared.tokens import token_text
from loramux.app.api.protocols.tgi import errors as tgi
from loramux.app.api.protocols.tgi.bodies import Parameters, TGIBody
from loramux.app.api.serving.request import GenerationRequest, Options
from loramux.app.api.serving.service import Service
from loramux.app.common.errors import Problem, invalid
from loramux.app.registry.splits import Draws
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer

CONTEXTS = 4  # callers count tokens to learn by how much a text is too long, so the limit is this many contexts


class TokenizeBody(Templated, kw_only=True):
    """Give exactly one of `prompt` and `messages`. Fields about sampling have no effect."""

    prompt: str | list[str] | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class Tokenized(Struct):
    """For a list of prompts, `count` and `tokens` have an item for each."""

    count: int | list[int]
    max_model_len: int
    tokens: list[int | list[int]]
    token_strs: list[str | list[str]] | None


class TGITokenizeBody(TGIBody):
    add_special_tokens: bool | None = None


class PlacedToken(Struct, gc=False):
    id: int
    text: str
    start: int
    stop: int


class DetokenizeBody(Named, kw_only=True):
    tokens: list[int | list[int]]
    skip_special_tokens: bool | None = None


class Detokenized(Struct):
    """Unless the request says, `prompt` keeps special tokens, as in vLLM, and `text` does not, as in SGLang."""

    prompt: str | list[str]
    text: str | list[str]


def check_size(count: int, limit: int) -> None:
    if count > limit:
        detail = f"The input has more than {limit:,} tokens, which is {CONTEXTS} contexts. Send it in parts."
        raise Problem("prompt_too_long", detail)


def tokenize(inputs: list[str], special: bool, tokenizer: ModelTokenizer, limit: int) -> list[list[int]]:
    rows, total = [], 0
    for input in inputs:
        rows.append(tokenizer.encode(input, limit, special))
        total += len(rows[-1])
        check_size(total, limit)
    return rows


def token_names(rows: list[list[int]], tokenizer: ModelTokenizer) -> list[list[str | None]]:
    return [list(map(tokenizer.backend.id_to_token, row)) for row in rows]


def place(text: str, special: bool, tokenizer: ModelTokenizer, limit: int) -> list[PlacedToken]:
    tokenize([text], special, tokenizer, limit)  # refuses a huge text without reading all of it
    encoding = tokenizer.tokenize(text, special, details=True)
    return [
        PlacedToken(id, token_text(tokenizer, id), *span)
        for id, span in zip(encoding.ids, encoding.offsets, strict=True)
    ]


def detokenize(
    rows: list[list[int]], skip: bool | None, tokenizer: ModelTokenizer, limit: int
) -> tuple[list[str], list[str]]:
    check_size(sum(map(len, rows)), limit)
    for row in rows:
        check_ids(row, "`tokens`", max(tokenizer.model_vocab_size, tokenizer.backend.get_vocab_size()))
    return tokenizer.backend.decode_batch(rows, skip is True), tokenizer.backend.decode_batch(rows, skip is not False)


@asynccontextmanager
async def admitted(service: Service, target: Target) -> AsyncIterator[tuple[ModelTokenizer, int]]:
    """The tokenizer, and the most tokens. It counts as a request against the queue and the caller's limits."""
    with service.admission.admit([GenerationRequest(input=[], **target, options=Options())]):
        with ExitStack() as held:
            _, tokenizer = await service.hold(target["adapters"], held, Draws(target["user"]))
        yield tokenizer, CONTEXTS * service.max_context


async def count_tokens(service: Service, request: GenerationRequest) -> int:
    """The length of a chat's prompt."""
    assert isinstance(request.input, Chat)
    with openai_codes():
        async with admitted(service, Target(adapters=request.adapters, user=request.user)) as (tokenizer, limit):
            count = len((await service.prompts.encode_chat(request.input, tokenizer, limit)).ids)
            check_size(count, limit)
            return count


def tokens_router(service: Service) -> Router:
    settings, base = service.settings, service.settings.served_model_name

    async def tokenize_as_tgi(request: AnyRequest, content: bytes) -> list[PlacedToken]:
        answer_as(request, tgi.error_body)
        with tgi.tgi_statuses():
            body = decode_json(content, TGITokenizeBody)
            special, parameters = body.add_special_tokens is not False, body.parameters or Parameters()
            async with admitted(service, Target(adapters=parameters.adapters(base), user=None)) as (tokenizer, limit):
                return await tokenizer.run(partial(place, body.inputs, special, tokenizer, limit))

    shapes = documented([TokenizeBody, TGITokenizeBody], errors=[tgi.TGIError])

    @post(["/tokenize", "/v1/tokenize"], status_code=200, opt=shapes)
    async def tokenize_route(request: AnyRequest) -> Tokenized | list[PlacedToken]:
        """The ids that a prompt or a chat would be given. A body with `inputs` gets TGI's reply."""
        content = await read_body(request, settings)
        if "inputs" in decode_json(content, dict[str, Raw]):
            return await tokenize_as_tgi(request, content)
        body = decode_json(content, TokenizeBody)
        refuse_unsupported(body)
        if (body.prompt is None) == (body.messages is None):
            raise invalid("Give exactly one of `prompt` and `messages`.")
        if body.messages and body.add_special_tokens:
            raise invalid("A chat's template writes its own special tokens. Remove `add_special_tokens`.")
        prompt, special = cast("Any", body.prompt), body.add_special_tokens is not False
        input: Any = body.chat(body.messages, settings) if body.messages else batch(prompt, "prompt", settings)
        rows: Any
        with openai_codes():
            async with admitted(service, body.target(base)) as (tokenizer, limit):
                if isinstance(input, Chat):
                    rows = [(await service.prompts.encode_chat(input, tokenizer, limit)).ids]
                    check_size(len(rows[0]), limit)
                else:
                    rows = await tokenizer.run(partial(tokenize, input, special, tokenizer, limit))
                names: Any = await asyncio.to_thread(token_names, rows, tokenizer) if body.return_token_strs else None
        if isinstance(body.prompt, list):
            return Tokenized(list(map(len, rows)), service.max_context, rows, names)
        return Tokenized(len(rows[0]), service.max_context, rows[0], names and names[0])

    @post(["/detokenize", "/v1/detokenize"], status_code=200, opt=documented([DetokenizeBody]))
    async def detokenize_route(request: AnyRequest) -> Detokenized:
        """The text of a list of ids, or of each of several."""
        body = await read_json(request, DetokenizeBody, settings)
        rows: Any = batch(cast("Any", body.tokens), "tokens", settings) if body.tokens else [[]]
        with openai_codes():
            async with admitted(service, body.target(base)) as (tokenizer, limit):
                prompts, texts = await asyncio.to_thread(detokenize, rows, body.skip_special_tokens, tokenizer, limit)
        listed = body.tokens and isinstance(body.tokens[0], list)
        return Detokenized(prompts, texts) if listed else Detokenized(prompts[0], texts[0])

    return Router("/", route_handlers=[tokenize_route, detokenize_route], opt=errors_as(error_body))
