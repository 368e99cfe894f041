"""What a body names: its adapters and its user. A translation and a fleet's ingress both ask the body itself."""

import operator
from collections.abc import Sequence
from functools import cache, reduce
from types import UnionType
from typing import Any, ClassVar, TypedDict, get_args

import msgspec
from msgspec import Raw, Struct

from loramux.app.common.errors import Problem
from loramux.base_model.utf8 import decode_utf8

User = str | int | None


class Target(TypedDict):
    """The fields of a `GenerationRequest` that say whose weights it runs on."""

    adapters: list[tuple[str, float]]
    user: str | None


def target_of(reference: str | None, user: User = None) -> Target:
    """For one adapter, or with None for the base model."""
    return Target(adapters=[] if reference is None else [(reference, 1.0)], user=None if user is None else str(user))


class LoraName(Struct, forbid_unknown_fields=True):
    """A body that loads or unloads an adapter, in vLLM's and SGLang's words."""

    TARGET_FIELDS: ClassVar = ("lora_name",)

    lora_name: str

    def target(self, base: str) -> Target:
        return target_of(self.lora_name)


def read_target(content: bytes | bytearray, bodies: Sequence[type], base: str) -> Target:
    """The target of JSON that is the first of these `bodies` to have all its fields. No other field is decoded.

    A body takes part by its method `target(base)`, and by `TARGET_FIELDS`, which lists the fields that this reads.
    What has no target, or will be refused for it, gets the base model's.
    """
    for body in (each for each in bodies if hasattr(each, "target")):
        try:
            target: Target = msgspec.json.decode(decode_utf8(content), type=skimmed(body)).target(base)
        except msgspec.ValidationError:
            continue
        except (Problem, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            break
        return target
    return target_of(None)


@cache
def skimmed(body: Any) -> Any:
    """A subclass of the body that leaves all but its `TARGET_FIELDS` undecoded, and does so within those too."""
    if isinstance(body, UnionType):
        return reduce(operator.or_, map(skimmed, get_args(body)))
    if not hasattr(body, "TARGET_FIELDS"):
        return body
    fields = []
    for field in msgspec.structs.fields(body):
        read = field.name in body.TARGET_FIELDS
        default = msgspec.field(name=field.encode_name, default=field.default if read else None)
        fields.append((field.name, skimmed(field.type) if read else Raw, default))
    return msgspec.defstruct(body.__name__, fields, bases=(body,), kw_only=True)
