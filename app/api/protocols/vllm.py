"""vLLM's routes for loading adapters, and the one that SkyRL adds to them."""

from litestar import MediaType, Router, post
from msgspec import Struct

from loramux.app.api.auth.access import ADMIN
from loramux.app.api.http.body import AnyRequest, read_json
from loramux.app.api.http.errors import errors_as, status_of
from loramux.app.api.http.schema import documented
from loramux.app.api.protocols.shared.fields import Ignored, Unsupported, refuse_unsupported
from loramux.app.api.protocols.shared.target import LoraName
from loramux.app.api.serving.service import Service
from loramux.app.common.errors import Problem, invalid

TYPES = {400: "InvalidUserInput", 404: "NotFoundError"}


class VLLMLoadBody(LoraName):
    lora_path: str
    load_inplace: Ignored = None  # it always is
    is_3d_lora_weight: Ignored = None  # the files say


class VLLMUnloadBody(LoraName):
    lora_int_id: Ignored = None
    lora_path: Ignored = None  # callers often send the body that they loaded with


class SkyRLLoadBody(LoraName):
    lora_path: str | None = None
    in_memory: Unsupported = False


class SkyRLLoaded(Struct):
    status: str
    lora_name: str
    version: int


class VLLMErrorInfo(Struct):
    message: str
    type: str
    param: None
    code: int


class VLLMError(Struct):
    error: VLLMErrorInfo


def error_body(problem: Problem) -> VLLMError:
    status = status_of(problem)
    return VLLMError(VLLMErrorInfo(problem.detail, TYPES.get(status, problem.code), None, status))


def vllm_router(service: Service) -> Router:
    """Callers look for vLLM's own words in the replies."""

    @post("/v1/load_lora_adapter", status_code=200, media_type=MediaType.TEXT, opt=documented([VLLMLoadBody]))
    async def vllm_load(request: AnyRequest) -> str:
        """vLLM's way to register an adapter. Loading a name again makes its next version."""
        body = await read_json(request, VLLMLoadBody, service.settings)
        record = await service.adapters().load(body.lora_name, body.lora_path)
        return f"Success: LoRA adapter '{record.id}' added successfully."

    @post("/v1/unload_lora_adapter", status_code=200, media_type=MediaType.TEXT, opt=documented([VLLMUnloadBody]))
    async def vllm_unload(request: AnyRequest) -> str:
        """vLLM's way to stop serving an adapter. Versions that came by PUT stay in the store."""
        body = await read_json(request, VLLMUnloadBody, service.settings)
        await service.adapters().unload(body.lora_name)
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."

    @post("/skyrl/v1/load_lora_adapter", status_code=200, opt=documented([SkyRLLoadBody]))
    async def skyrl_load(request: AnyRequest) -> SkyRLLoaded:
        """SkyRL's name for /v1/load_lora_adapter."""
        body = await read_json(request, SkyRLLoadBody, service.settings)
        refuse_unsupported(body)
        if body.lora_path is None:
            raise invalid("`lora_path` is missing. Name the folder that the adapter was saved in.")
        record = await service.adapters().load(body.lora_name, body.lora_path)
        return SkyRLLoaded("ok", record.id, record.version)

    return Router("/", route_handlers=[vllm_load, vllm_unload, skyrl_load], opt=ADMIN | errors_as(error_body))
