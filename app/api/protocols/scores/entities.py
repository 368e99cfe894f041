"""LoRAX's POST /classify and POST /classify_batch: the entities that a token classifier finds in texts."""

from functools import partial
from statistics import fmean
from typing import Annotated

from msgspec import Meta, Struct

from loramux.app.api.protocols.shared.fields import Unsupported, batch, refuse_unsupported
from loramux.app.api.protocols.tgi.bodies import AdapterParameters, Inputs, TGIInput
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.pooling import PoolingParams
from loramux.app.api.serving.request import GenerationRequest, Options
from loramux.app.common.settings import Settings

OUTSIDE = "O"  # the label of a token that is in no entity


class EntitiesBody(TGIInput):
    inputs: Inputs | Annotated[list[Inputs], Meta(min_length=1)]  # type: ignore[assignment]
    stream: Unsupported = False

    @property
    def texts(self) -> list[str]:
        return [self.inputs] if isinstance(self.inputs, str) else self.inputs

    def translate(self, settings: Settings) -> list[GenerationRequest]:
        refuse_unsupported(self)
        adapters = (self.parameters or AdapterParameters()).adapters(settings.served_model_name)
        return [
            GenerationRequest(input=text, adapters=adapters, options=Options(), pooling=PoolingParams(task="entities"))
            for text in batch([*self.texts], "inputs", settings)
        ]


class Entity(Struct):
    entity_group: str
    score: float  # the mean of its tokens'
    word: str
    start: int  # in characters
    end: int


async def find_entities(choice: Choice, text: str) -> list[Entity]:
    return await choice.prompt.tokenizer.run(partial(_entities, choice, text))


def _entities(choice: Choice, text: str) -> list[Entity]:
    """As transformers' `simple` aggregation: neighbours with one tag are one entity, unless the second has B-."""
    _, added, offsets = choice.prompt.tokenizer.tokenize(text, details=True)
    labels, scores = choice.prompt.head.labels, choice.head_scores()
    runs: list[tuple[str, list[int]]] = []  # each entity's tag and tokens
    for n, best in enumerate(scores.argmax(1).tolist()):
        if added[n]:
            continue
        label = labels[best]
        tag = label[2:] if label.startswith(("B-", "I-")) else label
        if not runs or runs[-1][0] != tag or label.startswith("B-"):
            runs.append((tag, []))
        runs[-1][1].append(n)
    spans = ((tag, tokens, offsets[tokens[0]][0], offsets[tokens[-1]][1]) for tag, tokens in runs if tag != OUTSIDE)
    return [Entity(tag, fmean(scores[tokens].max(1)), text[start:end], start, end) for tag, tokens, start, end in spans]
