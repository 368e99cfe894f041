"""Which head answers a request, whether the model is of the kind that the route needs, and the scores that it gives."""

import re
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from loramux.app.api.serving.pooling import PoolingParams, Task
from loramux.app.common.errors import Problem, invalid, not_supported
from loramux.app.common.heads import Activation, Head
from loramux.app.tokenizer.cross_encoder import CrossEncoder, yes_no_head
from loramux.app.tokenizer.model_tokenizer import ModelTokenizer
from loramux.app.tokenizer.sentence_layers import Vector
from loramux.app.tokenizer.templates import by_name

Scores = NDArray[np.float64]  # in float32, the sigmoids of the best documents would all be 1

PAIR_ROLES = "query", "document"
NAMED_ROLES = [re.compile(f"[\"']{role}[\"']") for role in PAIR_ROLES]
TASKS: dict[str | None, tuple[Task, ...]] = {  # by the head's kind. The first is the default
    None: ("embed",),
    "sequence": ("classify", "score", "token_classify"),
    "token": ("token_classify", "entities"),
    "value": ("token_classify", "classify", "score", "embed"),
    "yes_no": ("classify", "score", "embed"),
}
RIGHT_ROUTE = {
    None: "has no head that scores. Use /v1/chat/completions or /generate for its text, or /v1/embeddings.",
    "sequence": "classifies texts. Send `input` or `messages` to /classify, or, if it has one label, use /v1/rerank.",
    "token": "classifies each token. Send `input` or `messages` to /pooling.",
    "value": "has a value head. Send `input` or `messages` to /pooling for each token's value, or to /classify.",
    "yes_no": "ranks documents. Use /v1/rerank or /v1/score.",
}


def _softmax(logits: Scores) -> Scores:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    shares: Scores = powers / powers.sum(1, keepdims=True)
    return shares


ACTIVATIONS: dict[Activation, Callable[[Scores], Scores]] = {
    "none": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": _softmax,
    "tanh": np.tanh,
}


def check_generates(head: Head | None) -> None:
    if head and not head.generates:
        raise Problem("wrong_route", f"This adapter cannot generate: it {RIGHT_ROUTE[head.kind]}")


def resolve_task(asked: PoolingParams, own: Head | None, tokenizer: ModelTokenizer) -> PoolingParams:
    """With its task, and with the head that scores it. `own` is the adapter's."""
    head = own or (None if asked.task == "embed" else _yes_no(tokenizer, asked))
    kind = head.kind if head else None
    task = asked.task or TASKS[kind][0]
    if task not in TASKS[kind]:
        raise Problem("wrong_route", f"This model {RIGHT_ROUTE[kind]}")
    if task == "score" and head and len(head.labels) > 1:
        detail = f"This adapter has {len(head.labels)} labels, and a ranking needs one score."
        raise Problem("wrong_route", f"{detail} Send `query`, and the documents as `input`, to /classify.")
    if asked.dimensions and task != "embed":
        raise invalid("`dimensions` is for embeddings, and this model gives scores. Remove it.")
    if asked.step_tag_id is not None and task != "token_classify":
        raise invalid("`step_tag_id` picks among each token's scores. Give the `task` token_classify, or remove it.")
    return replace(asked, task=task, head=None if task == "embed" else head)


def names_pair_roles(tokenizer: ModelTokenizer) -> bool:
    """Whether the chat template was written for a query and a document, as a reranker's is."""
    template = by_name(tokenizer.chat_template).get("default", "")
    return all(role.search(template) for role in NAMED_ROLES)


def _yes_no(tokenizer: ModelTokenizer, asked: PoolingParams) -> Head | None:
    """That of the base, or of an adapter that only has a reranker's template."""
    model = tokenizer.sentence_model
    if isinstance(model, ValueError) and asked.task:
        raise not_supported(f"The base's sentence-transformers modules cannot be run: {model}.")
    if isinstance(model, CrossEncoder):
        return model.head() if model.token_ids else None
    yes, no = map(tokenizer.backend.token_to_id, ("yes", "no"))
    if model is None and yes is not None and no is not None and names_pair_roles(tokenizer):
        return yes_no_head((yes, no), "sigmoid")
    return None


def shape_scores(pooled: Vector, pooling: PoolingParams) -> Scores:
    """[positions, labels], from what the engine gave."""
    head = pooling.head
    assert head
    logits = pooled.astype(np.float64).reshape(-1, len(head.token_ids or head.labels))
    if head.token_ids[1:]:
        logits = logits[:, :1] - logits[:, 1:]
    return logits if pooling.use_activation is False else ACTIVATIONS[head.activation](logits)
