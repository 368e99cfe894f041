"""vLLM's POST /v1/score, and POST /v1/rerank as vLLM, Cohere and Jina have it."""

from itertools import cycle
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from loramux.app.api.protocols.native import AdapterVersion, adapter_version
from loramux.app.api.protocols.openai.pooled import PooledFields
from loramux.app.api.protocols.scores.replies import ScoringUsage, usage_of
from loramux.app.api.protocols.shared.fields import Prompts, Unsupported, batch
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation
from loramux.app.api.serving.pooling import Query
from loramux.app.api.serving.request import Count, GenerationRequest
from loramux.app.common.errors import invalid
from loramux.app.common.settings import Settings

Text = str | list[int]


class PairFields(PooledFields, kw_only=True):
    instruction: str | None = None  # in place of a CrossEncoder's saved prompt, and a variable of the template
    max_tokens_per_query: Count | None = None  # 0 is no limit
    max_tokens_per_doc: Count | None = None

    def pairs(self, queries: list[Text], documents: list[Text], settings: Settings) -> list[GenerationRequest]:
        """There is one query for all, or one for each."""
        if len(queries) not in (1, len(documents)):
            raise invalid(f"{len(queries)} queries came for {len(documents)} documents. Send one, or one for each.")
        self.check_repeated(len(documents), self.instruction, len(queries) == 1 and queries[0])
        rest = self.instruction, self.chat_template_kwargs or {}, self.max_tokens_per_query, self.max_tokens_per_doc
        return [
            self.request(document, settings, task="score", query=Query(query, *rest))
            for query, document in zip(cycle(queries), documents)
        ]


class ScoreBody(PairFields, kw_only=True):
    """One query for all the documents, or one for each. vLLM has had each of these names for the two."""

    queries: Prompts | None = None
    text_1: Prompts | None = None
    data_1: Prompts | None = None
    documents: Prompts | None = None
    items: Prompts | None = None
    text_2: Prompts | None = None
    data_2: Prompts | None = None

    def translate(self, settings: Settings) -> list[GenerationRequest]:
        queries = self._one_of(("queries", "text_1", "data_1"), settings)
        return self.pairs(queries, self._one_of(("documents", "items", "text_2", "data_2"), settings), settings)

    def _one_of(self, names: tuple[str, ...], settings: Settings) -> list[Text]:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise invalid(f"Give exactly one of {', '.join(f'`{name}`' for name in names)}.")
        return batch(getattr(self, given[0]), given[0], settings)


class Document(Struct):
    """Cohere's clients may send other fields beside the text, and those are not ranked."""

    text: str


class RerankBody(PairFields, kw_only=True):
    query: Text
    documents: str | list[str | Document | list[int]]
    top_n: Count | None = None  # 0 is all
    return_documents: bool | None = None
    rank_fields: Annotated[list[Literal["text"]], Meta(max_length=1)] | None = None  # Cohere's two
    max_chunks_per_doc: Unsupported = 1

    def texts(self, settings: Settings) -> list[Text]:
        given: list[Any] = [self.documents] if isinstance(self.documents, str) else self.documents
        return batch([each.text if isinstance(each, Document) else each for each in given], "documents", settings)

    def translate(self, settings: Settings) -> list[GenerationRequest]:
        return self.pairs([self.query], self.texts(settings), settings)


class PairScore(Struct, kw_only=True):
    index: int
    object: Literal["score"] = "score"
    score: float


class Ranked(Struct):
    index: int
    relevance_score: float
    document: Document | UnsetType = UNSET


class RerankReply(Struct):
    id: str
    model: str
    adapter: AdapterVersion | None
    usage: ScoringUsage
    results: list[Ranked]  # the best first


def pair_score(choice: Choice) -> PairScore:
    return PairScore(index=choice.index, score=choice.head_scores().item())


def ranking(generation: Generation, body: RerankBody, settings: Settings) -> RerankReply:
    shown = body.return_documents is not False
    results = [
        Ranked(choice.index, choice.head_scores().item(), Document(text) if shown and isinstance(text, str) else UNSET)
        for choice, text in zip(generation.choices, body.texts(settings), strict=True)
    ]
    results.sort(key=lambda result: -result.relevance_score)
    return RerankReply(
        f"rerank-{generation.id}",
        body.model or settings.served_model_name,
        adapter_version(generation.prompts[0]),
        usage_of(generation),
        results[: body.top_n or None],
    )
