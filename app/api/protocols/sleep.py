"""The routes by which a trainer on the same GPU takes its memory and gives it back, as vLLM and SGLang spell them."""

from collections.abc import Iterable
from typing import Literal

from litestar import Router, get, post
from litestar.params import FromQuery
from msgspec import Struct

from loramux.app.api.auth.access import ANY_KEY, WHOLE_SERVER
from loramux.app.api.http.body import AnyRequest
from loramux.app.api.http.errors import errors_as
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols import vllm
from loramux.app.api.protocols.control import read_optional
from loramux.app.api.protocols.sglang import errors as sglang_errors
from loramux.app.api.protocols.shared.fields import Ignored
from loramux.app.api.serving.control import PauseMode
from loramux.app.api.serving.service import Service
from loramux.app.common.errors import invalid
from loramux.app.common.messages import MEMORY_PARTS, MemoryPart

# SGLang's tag for the graphs' memory names the part that has it. vLLM's "scheduling" ends a sleep of level 0.
TAGS: dict[str, MemoryPart | None] = {
    "weights": "weights",
    "kv_cache": "kv_cache",
    "cuda_graph": "kv_cache",
    "scheduling": None,
}


class SleepStatus(Struct):
    status: Literal["sleeping", "awake"]
    released: list[MemoryPart]  # the parts of the memory that the server does not have now


class SleepState(Struct):
    is_sleeping: bool


class MemoryOccupationBody(Struct, forbid_unknown_fields=True):
    tags: list[str] | None = None  # none: all
    control_id: Ignored = None


def parts_of(tags: Iterable[str] | None) -> frozenset[MemoryPart]:
    """With no tags, all."""
    if not (named := set(tags or ())):
        return frozenset(MEMORY_PARTS)
    if not named <= TAGS.keys():
        raise invalid(f"A tag names no part of the memory. The tags are {', '.join(TAGS)}.")
    return frozenset(part for tag in named if (part := TAGS[tag]))


def sleep_routers(service: Service) -> list[Router]:
    def status() -> SleepStatus:
        return SleepStatus("sleeping" if service.controller.holding else "awake", sorted(service.controller.released))

    @post("/sleep", status_code=200)
    async def sleep(
        level: FromQuery[int] = 1, mode: FromQuery[PauseMode] = "abort", tags: FromQuery[list[str] | None] = None
    ) -> SleepStatus:
        """Pause, and from level 1 on give the device's memory back, until /wake_up."""
        if level not in (0, 1, 2):
            raise invalid("The level of a sleep is 0, 1 or 2.")
        parts = parts_of(tags)
        await service.controller.sleep(mode, parts if level else frozenset())
        return status()

    @post("/wake_up", status_code=200)
    async def wake_up(tags: FromQuery[list[str] | None] = None) -> SleepStatus:
        """Take these parts of the memory again, or all. Once the server has them all, this also ends the pause."""
        await service.controller.restore(parts_of(tags), then_resume=True)
        return status()

    @get("/is_sleeping", opt=ANY_KEY)
    async def is_sleeping() -> SleepState:
        """Whether the server is paused, or lacks a part of its memory."""
        return SleepState(service.controller.holding)

    @post("/release_memory_occupation", status_code=200, opt=documented([MemoryOccupationBody]))
    async def release_memory_occupation(request: AnyRequest) -> SleepStatus:
        """SGLang's /sleep. Open requests are frozen, and no pause begins."""
        await service.controller.release(parts_of((await read_optional(request, MemoryOccupationBody, service)).tags))
        return status()

    @post("/resume_memory_occupation", status_code=200, opt=documented([MemoryOccupationBody]))
    async def resume_memory_occupation(request: AnyRequest) -> SleepStatus:
        """SGLang's /wake_up. It ends no pause."""
        await service.controller.restore(parts_of((await read_optional(request, MemoryOccupationBody, service)).tags))
        return status()

    sglang = [release_memory_occupation, resume_memory_occupation]
    return [
        Router("/", route_handlers=[sleep, wake_up, is_sleeping], opt=WHOLE_SERVER | errors_as(vllm.error_body)),
        Router("/", route_handlers=sglang, opt=WHOLE_SERVER | errors_as(sglang_errors.error_body)),
    ]
