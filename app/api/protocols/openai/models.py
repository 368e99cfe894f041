"""Model names: the base's, an adapter's id, or both with a colon between."""

import time
from typing import ClassVar, Literal

from msgspec import Struct

from loramux.app.api.http.errors import status_of
from loramux.app.api.protocols.shared.fields import Ignored
from loramux.app.api.protocols.shared.target import Target, User, target_of
from loramux.app.api.serving.service import Service
from loramux.app.common.errors import Problem, invalid
from loramux.app.registry.store.records import weights_of
from loramux.app.registry.versions import main_version
from loramux.app.registry.views import AdapterRecord

STARTED = int(time.time())
PAGE = 1000
PLACEHOLDERS = ("tgi", "dummy")  # TGI reads no `model`, so its users send the first, and huggingface_hub the second


class Named(Struct, kw_only=True, forbid_unknown_fields=True):
    """A body that names a model."""

    TARGET_FIELDS: ClassVar[tuple[str, ...]] = ("model", "lora_path", "user", "safety_identifier")

    model: str | None = None
    lora_path: str | None = None  # SGLang's other way to name an adapter
    user: User = None
    safety_identifier: User = None  # OpenAI's later name for it
    adapter_source: Ignored = None  # LoRAX's two
    api_token: Ignored = None

    def target(self, base: str) -> Target:
        named = adapter_of(self.model, base)
        if self.lora_path is not None:
            if named not in (None, self.lora_path):
                raise invalid(
                    f"`model` and `lora_path` name different adapters. Beside `lora_path`, send {base!r} or no `model`."
                )
            named = self.lora_path
        return target_of(named, self.safety_identifier if self.user is None else self.user)


def adapter_of(model: str | None, base: str) -> str | None:
    return model.removeprefix(f"{base}:") if model and model != base else None


async def drop_placeholder(body: Named, service: Service) -> None:
    """It means the base model, unless an adapter has that id."""
    if body.model in PLACEHOLDERS:
        try:
            await service.adapters().describe(body.model)
        except Problem as problem:
            if status_of(problem) != 404:
                raise
            body.model = None


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "loramux"
    root: str
    parent: str | None
    max_model_len: int
    version: int | None


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


def card(service: Service, record: AdapterRecord | None, tag: str | None = None) -> ModelCard:
    """An adapter's `root` is its ID@VERSION. Its source is not for every key to see."""
    base, context = service.settings.served_model_name, service.max_context
    if record is None:
        return ModelCard(id=base, created=STARTED, root=base, parent=None, max_model_len=context, version=None)
    name = f"{record.id}@{tag}" if tag else record.id
    version = main_version(weights_of(record.tags[tag])) if tag else record.version
    return ModelCard(
        id=name if adapter_of(name, base) == name else f"{base}:{name}",
        created=int(record.created.timestamp()),
        root=f"{record.id}@{version}",
        parent=base,
        max_model_len=context,
        version=version,
    )


async def list_models(service: Service) -> ModelList:
    """The base comes first, since tools that are given no model take the first."""
    cards = [card(service, None)]
    cursor: str | None = ""
    while cursor is not None:
        page = await service.adapters().page(cursor=cursor, limit=PAGE)
        cards += [card(service, record, tag) for record in page.adapters for tag in (None, *record.tags)]
        cursor = page.next
    return ModelList(data=cards)


async def show_model(service: Service, model: str) -> ModelCard:
    reference = adapter_of(model, service.settings.served_model_name)
    if reference is None:
        return card(service, None)
    record, tag = await service.adapters().describe(reference), reference.partition("@")[2]
    return card(service, record, tag if tag in record.tags else None)
