"""vLLM's POST /classify and POST /pooling."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from loramux.app.api.protocols.openai.embeddings import spelt
from loramux.app.api.protocols.openai.pooled import PooledInputs
from loramux.app.api.protocols.shared.fields import Unsupported
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.pooling import Query
from loramux.app.api.serving.request import GenerationRequest
from loramux.app.common.errors import invalid
from loramux.app.common.settings import Settings


class ClassifyBody(PooledInputs, kw_only=True):
    query: str | list[int] | None = None  # makes a pair with each `input`, as for a CrossEncoder with several labels

    def translate(self, settings: Settings) -> list[GenerationRequest]:
        if self.query is not None and self.messages:
            raise invalid("`query` makes a pair with each text of `input`. Send those, or `messages` alone.")
        query = None if self.query is None else Query(self.query, template_kwargs=self.chat_template_kwargs or {})
        inputs = self.inputs(settings, paired=query is not None)
        self.check_repeated(len(inputs), self.query)
        return [self.request(input, settings, task="classify", query=query) for input in inputs]


class PoolingBody(PooledInputs, kw_only=True):
    task: Literal["embed", "classify", "token_classify"] | None = None  # None is what the model was trained for
    step_tag_id: int | None = None  # of each token's scores, only those of this token are returned
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Unsupported = "float32"
    endianness: Literal["native", "little"] | None = None

    def translate(self, settings: Settings) -> list[GenerationRequest]:
        asked = {"task": self.task, "dimensions": self.dimensions, "step_tag_id": self.step_tag_id}
        return [self.request(input, settings, **asked) for input in self.inputs(settings)]


class Classified(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Pooled(Struct, kw_only=True):
    index: int
    object: Literal["pooling"] = "pooling"
    data: list[float | list[float]] | str  # an embedding, a text's scores, or each token's


def classified(choice: Choice) -> Classified:
    [scores] = choice.head_scores()
    return Classified(choice.index, choice.prompt.head.labels[scores.argmax()], scores.tolist(), len(scores))


def pooled(choice: Choice, body: PoolingBody) -> Pooled:
    pooling = choice.prompt.request.pooling
    assert pooling
    if pooling.task == "embed":
        return Pooled(index=choice.index, data=spelt(choice.embedding, body.encoding_format))
    scores = choice.head_scores()
    if pooling.task == "classify":
        scores = scores[0]
    elif pooling.step_tag_id is not None:
        scores = scores[np.array(choice.prompt.input_ids) == pooling.step_tag_id]
    return Pooled(index=choice.index, data=spelt(scores, body.encoding_format))
