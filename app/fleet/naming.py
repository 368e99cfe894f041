"""The adapter that a request names, in any protocol. It only guides routing: the replica judges the request."""

import msgspec
from msgspec import Struct

from loramux.app.api.protocols.openai.models import adapter_of
from loramux.app.common.errors import Problem
from loramux.app.registry.store.ids import parse_reference
from loramux.base_model.utf8 import decode_utf8

ADMIN = "/admin/adapters/"


class MixedId(Struct):
    id: str


class AdapterField(Struct):
    adapter_id: str | None = None


class NamingFields(AdapterField):
    """The fields of a request's body that can name an adapter, in any protocol."""

    adapters: list[MixedId] | None = None
    model: str | None = None
    lora_name: str | None = None
    lora_path: str | list[str | None] | None = None
    parameters: AdapterField | None = None

    def references(self, base: str) -> list[str | None]:
        if self.lora_name:  # it loads or unloads, and `lora_path` is a source
            return [self.lora_name]
        if self.adapters:
            return [part.id for part in self.adapters]
        for place in filter(None, (self, self.parameters)):
            if place.adapter_id not in (None, "", base):
                return [place.adapter_id]
        if isinstance(self.lora_path, list):  # a batch runs on one replica
            return [next(filter(None, self.lora_path), None)]
        return [self.lora_path or adapter_of(self.model, base)]


def named_ids(path: str, body: bytes | bytearray, base: str, most: int) -> list[str]:
    """Sorted, and without versions. Empty for the base model, and for a request that will be refused."""
    try:
        if path.startswith(ADMIN):
            return [parse_reference(path.removeprefix(ADMIN))[0]]
        references = msgspec.json.decode(decode_utf8(body), type=NamingFields).references(base)
        return sorted({parse_reference(each)[0] for each in references if each}) if len(references) <= most else []
    except (Problem, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return []
