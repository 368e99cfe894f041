"""The way from another protocol's body to the internal request, which is through the body of chat completions."""

from typing import Annotated, Any

from msgspec import Meta

from loramux.app.api.protocols.bridge.history import History
from loramux.app.api.protocols.openai import chat
from loramux.app.api.protocols.openai.models import Named
from loramux.app.api.protocols.shared.conversation import SentTool
from loramux.app.api.protocols.shared.fields import Salt, refuse_unsupported
from loramux.app.api.serving import request as fields
from loramux.app.api.serving.request import Chat, GenerationRequest
from loramux.app.common.settings import Settings


class BridgedBody(Named, kw_only=True):
    """The fields that keep the name and the meaning which they have in chat completions."""

    temperature: fields.Temperature | None = None
    top_p: fields.MinP | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    stream: bool | None = None

    # Not of either protocol. A client sends them as `extra_body`.
    min_p: fields.MinP | None = None
    presence_penalty: fields.Penalty | None = None
    frequency_penalty: fields.Penalty | None = None
    repetition_penalty: fields.RepetitionPenalty | None = None
    logit_bias: dict[int, fields.Bias] | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    cache_salt: Salt | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    request_id: Any = None
    priority: fields.Priority | None = None

    def as_chat(self, history: History, settings: Settings, **translated: Any) -> GenerationRequest:
        """`translated` are further fields of `ChatBody`."""
        refuse_unsupported(self)
        same = {name: getattr(self, name) for name in BridgedBody.__struct_fields__}
        same["user"] = self.target(settings.served_model_name)["user"]
        same["return_routed_experts"] = False  # these protocols have no place for them
        request = chat.translate(chat.ChatBody(messages=history.messages(), **same | translated), settings)
        assert isinstance(request.input, Chat)
        request.input.images = history.images  # by their paths in this protocol's body
        return request


def function_tool(name: str, description: str | None, schema: dict[str, Any] | None, strict: bool | None) -> SentTool:
    function = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": function}
