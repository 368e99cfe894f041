"""The routes that give scores, and which protocol a POST /classify is in."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from litestar import Router, post
from msgspec import Raw

from loramux.app.api.http.body import AnyRequest, decode_json, read_body, read_json
from loramux.app.api.http.errors import answer_as, errors_as
from loramux.app.api.http.reply import finished
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols.openai.errors import error_body, openai_codes
from loramux.app.api.protocols.scores.classify import Classified, ClassifyBody, Pooled, PoolingBody, classified, pooled
from loramux.app.api.protocols.scores.entities import EntitiesBody, Entity, find_entities
from loramux.app.api.protocols.scores.replies import ScoredList, listed
from loramux.app.api.protocols.scores.rerank import PairScore, RerankBody, RerankReply, ScoreBody, pair_score, ranking
from loramux.app.api.protocols.tgi import errors as tgi_errors
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation
from loramux.app.api.serving.service import Service

Body = ClassifyBody | PoolingBody | ScoreBody | RerankBody
ENTITIES = list[Entity], list[list[Entity]]  # of a text, and of a list of texts
CLASSIFY = documented([ClassifyBody, EntitiesBody], [ScoredList[Classified], *ENTITIES], errors=[tgi_errors.TGIError])
CLASSIFY_BATCH = documented([EntitiesBody], ENTITIES) | errors_as(tgi_errors.error_body)


def scores_router(service: Service) -> Router:
    settings, base = service.settings, service.settings.served_model_name

    async def run(body: Body, request: AnyRequest) -> Generation:
        with openai_codes():
            generation = await service.generate(body.translate(settings))
        await finished(generation, request.receive)
        return generation

    async def answer(body: Body, request: AnyRequest, prefix: str, item: Callable[[Choice], object]) -> Any:
        generation = await run(body, request)
        data = await asyncio.to_thread(list, map(item, generation.choices))  # it can hold millions of scores
        return listed(data, prefix, generation, body.model or base)

    async def entities(content: bytes, request: AnyRequest) -> list[Entity] | list[list[Entity]]:
        with tgi_errors.tgi_statuses():
            body = decode_json(content, EntitiesBody)
            generation = await service.generate(body.translate(settings))
        choices = await finished(generation, request.receive)
        found = [await find_entities(choice, text) for choice, text in zip(choices, body.texts, strict=True)]
        return found[0] if isinstance(body.inputs, str) else found

    @post("/classify", status_code=200, opt=CLASSIFY)
    async def classify(request: AnyRequest) -> Any:
        """A classifier's or a reward model's scores. LoRAX's body, with `inputs`, gets the entities in a text."""
        content = await read_body(request, settings)
        if "inputs" in decode_json(content, dict[str, Raw]):
            answer_as(request, tgi_errors.error_body)
            return await entities(content, request)
        return await answer(decode_json(content, ClassifyBody), request, "classify", classified)

    @post("/classify_batch", status_code=200, opt=CLASSIFY_BATCH)
    async def classify_batch(request: AnyRequest) -> Any:
        """LoRAX's entities in several texts."""
        return await entities(await read_body(request, settings), request)

    @post("/pooling", status_code=200, opt=documented([PoolingBody], [ScoredList[Pooled]]))
    async def pool(request: AnyRequest) -> Any:
        """What the model was trained to give: each token's scores, a text's, or an embedding."""
        body = await read_json(request, PoolingBody, settings)
        return await answer(body, request, "pool", partial(pooled, body=body))

    @post(["/v1/score", "/score"], status_code=200, opt=documented([ScoreBody], [ScoredList[PairScore]]))
    async def score(request: AnyRequest) -> Any:
        """A reranker's score of each document for its query."""
        return await answer(await read_json(request, ScoreBody, settings), request, "score", pair_score)

    @post(["/v1/rerank", "/v2/rerank", "/rerank"], status_code=200, opt=documented([RerankBody], [RerankReply]))
    async def rerank(request: AnyRequest) -> RerankReply:
        """The documents in a reranker's order, as vLLM, Cohere and Jina give them."""
        body = await read_json(request, RerankBody, settings)
        return await asyncio.to_thread(ranking, await run(body, request), body, settings)

    return Router("/", route_handlers=[classify, classify_batch, pool, score, rerank], opt=errors_as(error_body))
