"""What the API process and the packer say to each other: msgpack over pipes, each message after its length."""

import msgspec
from msgspec import Struct

from loramux.app.common.messages import Failure

LENGTH_BYTES = 4

Part = tuple[bytes, float]  # an adapter's folder, and its weight in the mix


class Summary(Struct, kw_only=True):
    rank: int  # the largest
    modules: list[str]  # the last part of their paths, such as q_proj
    bytes: int  # packed, as on the host and on the device
    trained_on: str | None
    warnings: list[str]
    vocab_size: int
    invocation_tokens: list[int] | None  # aLoRA's
    text_files: list[str]  # tokenizer, template and generation files that differ in meaning from the base's
    has_template: bool = False  # it was saved with the base's chat template, which is not among `text_files`
    kinds: list[str]  # such as LoRA, DoRA or replaced norms


class Inspect(Struct, tag=True):
    id: int
    folder: bytes
    keep: bool = False  # hold it open and checked, for a Pack, until Forget


class Forget(Struct, tag=True):
    id: int
    folder: bytes


class Measure(Struct, tag=True):
    id: int
    parts: list[Part]


class Pack(Struct, tag=True):
    id: int
    parts: list[Part]
    offset: int
    size: int


Job = Inspect | Forget | Measure | Pack


class Reply(Struct):
    id: int
    result: Summary | int | None = None
    failure: Failure | None = None


def frame(message: Job | Reply) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES) + body
