"""How a CrossEncoder of sentence-transformers scores a query and a document, read from the files that it saves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from loramux.app.common.files import decode_file
from loramux.app.common.heads import Activation, Head
from loramux.app.tokenizer.sentence_files import (
    MODEL_CONFIG,
    MODULES,
    InputFormat,
    SentenceConfig,
    module_file,
    read_sentence_files,
)

ACTIVATIONS: dict[str, Activation] = {"Identity": "none", "Sigmoid": "sigmoid", "Tanh": "tanh", "Softmax": "softmax"}
SERVED = {"sequence-classification": ["Transformer"], "text-generation": ["Transformer", "LogitScore"]}
TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]


@dataclass(frozen=True)
class CrossEncoder:
    input: InputFormat
    activation: Activation | None  # None if it was not saved
    token_ids: tuple[int, ...]  # LogitScore's true token, and its false one. None of them with a classifier's head

    def head(self) -> Head:
        """For one that has `token_ids`."""
        return yes_no_head(self.token_ids, self.activation or "sigmoid")


class _LogitScore(Struct, forbid_unknown_fields=True):
    true_token_id: TokenId
    false_token_id: TokenId | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


def yes_no_head(token_ids: tuple[int, ...], activation: Activation) -> Head:
    return Head(kind="yes_no", labels=("yes",), activation=activation, token_ids=token_ids)


def read_cross_encoder(files: Mapping[str, bytes], config: SentenceConfig) -> CrossEncoder:
    """Raises ValueError, which names what is not run."""
    modules, task, input = read_sentence_files(files, config)
    if (kinds := [module.kind for module in modules]) != SERVED.get(task):
        raise ValueError(
            f"{MODULES} lists {', '.join(kinds)!r:.200} for {task}. A CrossEncoder must be a Transformer for "
            "sequence-classification, or one for text-generation and then LogitScore"
        )
    token_ids: tuple[int, ...] = ()
    if modules[1:]:
        name = f"{modules[1].path}/config.json"
        score = decode_file(name, module_file(files, name), _LogitScore)
        token_ids = tuple(id for id in (score.true_token_id, score.false_token_id) if id is not None)
    return CrossEncoder(input, _activation(config.activation_fn) if config.activation_fn else None, token_ids)


def _activation(path: str) -> Activation:
    package, _, name = path.rpartition(".")
    if not package.startswith("torch.nn") or name not in ACTIVATIONS:
        raise ValueError(f"{MODEL_CONFIG} has the activation {path!r:.100}, and only {', '.join(ACTIVATIONS)} are run")
    return ACTIVATIONS[name]
