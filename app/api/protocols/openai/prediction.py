"""OpenAI's Predicted Outputs: a chat's `prediction`, and what its usage says of that."""

from typing import Literal

from msgspec import Struct

from loramux.app.api.protocols.shared.conversation import TextPart
from loramux.app.api.serving.choice import Choice


class PredictedOutput(Struct, forbid_unknown_fields=True):
    content: str | list[TextPart]
    type: Literal["content"] = "content"

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class CompletionDetails(Struct):
    """The prediction's tokens that were run as draft tokens. Those that were wrong are not completion tokens."""

    accepted_prediction_tokens: int
    rejected_prediction_tokens: int

    @classmethod
    def of(cls, choices: list[Choice]) -> "CompletionDetails":
        accepted = sum(choice.accepted_prediction_tokens for choice in choices)
        return cls(accepted, sum(choice.prediction_tokens for choice in choices) - accepted)
