"""The routes by which trainers pause, abort and empty the prefix cache, in vLLM's, SGLang's and AReaL's spellings."""

from typing import Annotated, Literal, TypeVar

from litestar import MediaType, Router, get, post, route
from litestar.params import FromQuery
from msgspec import Meta, Struct

from loramux.app.api.auth.access import ANY_KEY, WHOLE_SERVER
from loramux.app.api.http.body import AnyRequest, decode_json, read_body
from loramux.app.api.http.errors import errors_as
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols import vllm
from loramux.app.api.protocols.sglang import errors as sglang_errors
from loramux.app.api.protocols.shared.fields import Ignored
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.control import PauseMode
from loramux.app.api.serving.service import Service
from loramux.app.common.errors import invalid

Body = TypeVar("Body")

MAX_ABORTED_IDS, MAX_ABORTED_ID = 2**14, 512  # any key may send these, and they are matched on the event loop
AbortedId = Annotated[str, Meta(max_length=MAX_ABORTED_ID)]

# A fleet's ingress sends these to every replica.
PAUSES = {"/pause", "/pause_generation", "/areal_pause_generation"}
RESUMES = {"/resume", "/continue_generation", "/areal_continue_generation"}
ABORTS = {"/abort_requests", "/abort_request"}
RESETS = {"/reset_prefix_cache", "/flush_cache"}


class ControlStatus(Struct, omit_defaults=True):
    status: str
    message: str | None = None
    aborted: int | None = None  # choices


class PauseState(Struct):
    is_paused: bool


class Succeeded(Struct):
    success: bool
    message: str


class VLLMAbortBody(Struct, forbid_unknown_fields=True):
    request_ids: Annotated[list[AbortedId], Meta(max_length=MAX_ABORTED_IDS)] | None = None  # none: every request


class SGLangAbortBody(Struct, forbid_unknown_fields=True):
    rid: AbortedId | None = None
    abort_all: bool = False


class SGLangPauseBody(Struct, forbid_unknown_fields=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"
    control_id: Ignored = None


class SGLangContinueBody(Struct, forbid_unknown_fields=True):
    torch_empty_cache: Ignored = None  # a push leaves nothing in torch's cache
    control_id: Ignored = None


def control_routers(service: Service) -> list[Router]:
    return [vllm_control_router(service), sglang_control_router(service), areal_control_router(service)]


async def read_optional(request: AnyRequest, type: type[Body], service: Service) -> Body:
    return decode_json((await read_body(request, service.settings)).strip() or b"{}", type)


def vllm_control_router(service: Service) -> Router:
    @post("/pause", status_code=200)
    async def pause(
        mode: FromQuery[PauseMode] = "abort",
        clear_cache: FromQuery[bool] = True,
        wait_for_inflight_requests: FromQuery[bool] = False,
    ) -> ControlStatus:
        """Hold new requests until /resume. The open ones are frozen (`keep`), finished (`wait`) or aborted."""
        await service.controller.pause("wait" if wait_for_inflight_requests else mode, clear_cache)
        return ControlStatus("paused")

    @post("/resume", status_code=200)
    async def resume() -> ControlStatus:
        """End a pause."""
        service.controller.resume()
        return ControlStatus("resumed")

    @get("/is_paused", opt=ANY_KEY)
    async def is_paused() -> PauseState:
        """Whether new requests are held."""
        return PauseState(service.controller.paused)

    @post("/abort_requests", status_code=200, opt=ANY_KEY | documented([VLLMAbortBody]))
    async def abort_requests(request: AnyRequest) -> ControlStatus:
        """End the requests with these ids, or all. Each is answered with the tokens that it has so far."""
        ids, caller = (await read_optional(request, VLLMAbortBody, service)).request_ids, current_context.get().caller
        count = service.controller.abort(caller, ids) if ids else service.controller.abort_all(caller)
        return ControlStatus("aborted", aborted=count)

    @post("/reset_prefix_cache", status_code=200)
    async def reset_prefix_cache(reset_running_requests: FromQuery[bool] = False) -> Succeeded:
        """Empty the prefix cache. With `reset_running_requests`, those that run are computed again."""
        await service.controller.reset_prefix_cache(reset_running_requests)
        return Succeeded(True, "The prefix cache was emptied.")

    @post("/finish_session", status_code=200, opt=ANY_KEY)
    async def finish_session() -> ControlStatus:
        """SkyRL tells vLLM's router that a trajectory has ended. We route by adapter, and keep nothing for one."""
        return ControlStatus("ok")

    handlers = [pause, resume, is_paused, abort_requests, reset_prefix_cache, finish_session]
    return Router("/", route_handlers=handlers, opt=WHOLE_SERVER | errors_as(vllm.error_body))


def sglang_control_router(service: Service) -> Router:
    @post("/pause_generation", status_code=200, opt=documented([SGLangPauseBody]))
    async def pause_generation(request: AnyRequest) -> ControlStatus:
        """SGLang's /pause. `in_place` freezes the open requests, and `retract` also frees their KV."""
        mode = (await read_optional(request, SGLangPauseBody, service)).mode
        await service.controller.pause("abort" if mode == "abort" else "keep", clear_cache=mode == "retract")
        return ControlStatus("ok", "Generation is paused.")

    @post("/continue_generation", status_code=200, opt=documented([SGLangContinueBody]))
    async def continue_generation(request: AnyRequest) -> ControlStatus:
        """SGLang's /resume."""
        await read_optional(request, SGLangContinueBody, service)
        service.controller.resume()
        return ControlStatus("ok", "Generation goes on.")

    @post("/abort_request", status_code=200, opt=ANY_KEY | documented([SGLangAbortBody]))
    async def abort_request(request: AnyRequest) -> ControlStatus:
        """SGLang's /abort_requests."""
        body, caller = await read_optional(request, SGLangAbortBody, service), current_context.get().caller
        if body.abort_all:
            return ControlStatus("aborted", aborted=service.controller.abort_all(caller))
        if not body.rid:
            raise invalid("The body names no request. Give its `rid`, or set `abort_all` to true.")
        return ControlStatus("aborted", aborted=service.controller.abort(caller, [body.rid]))

    @route("/flush_cache", http_method=["GET", "POST"], status_code=200, media_type=MediaType.TEXT)
    async def flush_cache() -> str:
        """SGLang's /reset_prefix_cache. It need not wait for the server to be idle."""
        await service.controller.reset_prefix_cache(preempt=False)
        return "Cache flushed.\n"

    handlers = [pause_generation, continue_generation, abort_request, flush_cache]
    return Router("/", route_handlers=handlers, opt=WHOLE_SERVER | errors_as(sglang_errors.error_body))


def areal_control_router(service: Service) -> Router:
    @post("/areal_pause_generation", status_code=200)
    async def areal_pause() -> Succeeded:
        """AReaL's name for /pause, on its vLLM backend."""
        await service.controller.pause("abort", clear_cache=True)
        return Succeeded(True, "Generation is paused, and the open requests were aborted.")

    @post("/areal_continue_generation", status_code=200)
    async def areal_continue() -> Succeeded:
        """AReaL's name for /resume."""
        service.controller.resume()
        return Succeeded(True, "Generation goes on.")

    return Router("/", route_handlers=[areal_pause, areal_continue], opt=WHOLE_SERVER | errors_as(vllm.error_body))
