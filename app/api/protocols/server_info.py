"""What trainers ask of a vLLM before they start. It is our settings under vLLM's names, and nothing that is secret."""

import asyncio
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import msgspec
from litestar import Router, get
from litestar.params import FromQuery
from msgspec import Struct

from loramux.app.api.http.errors import errors_as
from loramux.app.api.protocols.vllm import error_body
from loramux.app.api.serving.service import Service
from loramux.app.common.messages import PAGE_SIZE
from loramux.base_model.config import ModelImpl
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.quantization.config import QuantConfig, read_quant_config

VLLM_RELEASE = "0.36.0"  # whose routes ours follow. Trainers compare /version with it to choose among those
# Trainers call one of these as soon as /health answers, and give up on a 503. So they wait for the model to load.
AWAIT_LOAD = {
    "/v1/models",
    "/server_info",
    "/tokenizer_info",
    "/version",
    "/get_world_size",
    "/load_lora_adapter",
    "/v1/load_lora_adapter",
    "/skyrl/v1/load_lora_adapter",
}


class VLLMModelConfig(Struct):
    model: str
    served_model_name: str
    dtype: str  # of the activations
    quantization: str | None  # --quantize, or the checkpoint's `quant_method`
    quantized_at_load: bool  # this and the next are our own, for `loramux verify`
    activation_quantization: str | None
    max_model_len: int
    max_logprobs: int
    logprobs_mode: str
    return_sampling_mask: bool
    enable_return_routed_experts: bool


class VLLMLoRAConfig(Struct):
    max_lora_rank: int
    max_loras: int  # in one batch, where each sequence may have its own


class VLLMParallelConfig(Struct):
    tensor_parallel_size: int
    enable_expert_parallel: bool
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1  # more would tell TRL that a load reaches only one replica


class VLLMCacheConfig(Struct):
    cache_dtype: str
    num_gpu_blocks: int
    block_size: int = PAGE_SIZE
    enable_prefix_caching: bool = True


class VLLMSchedulerConfig(Struct):
    max_num_seqs: int
    max_num_batched_tokens: int


class VLLMConfig(Struct):
    model_config: VLLMModelConfig
    lora_config: VLLMLoRAConfig
    parallel_config: VLLMParallelConfig
    cache_config: VLLMCacheConfig
    scheduler_config: VLLMSchedulerConfig
    weight_transfer_config: None = None  # the base model's weights cannot be replaced


class ServerInfo(Struct):
    vllm_config: VLLMConfig | str


class ServerVersion(Struct):
    version: str
    loramux: str


class WorldSize(Struct):
    world_size: int


@cache
def stored_quantization(folder: Path, impl: ModelImpl) -> QuantConfig:
    return read_quant_config(folder, read_config(folder, impl).quantization)


def describe_as_vllm(service: Service) -> VLLMConfig:
    """Each field is named here, so that no key, URL or path among the settings can come along."""
    settings, engine = service.settings, service.engine.settings
    stored = stored_quantization(Path(engine.model_folder), engine.model_impl)
    return VLLMConfig(
        VLLMModelConfig(
            model=settings.served_model_name,
            served_model_name=settings.served_model_name,
            dtype=f"torch.{engine.dtype}",
            quantization=engine.quantize or stored.method,
            quantized_at_load=bool(engine.quantize),
            activation_quantization=engine.quantize if engine.quantize in ("fp8", "int8") else stored.activations,
            max_model_len=service.max_context,
            max_logprobs=settings.max_top_logprobs,
            logprobs_mode=f"{settings.logprobs_mode}_logprobs",
            return_sampling_mask=settings.return_sampling_mask,
            enable_return_routed_experts=engine.enable_return_routed_experts,
        ),
        VLLMLoRAConfig(engine.max_rank, engine.max_decoding),
        VLLMParallelConfig(engine.tensor_parallel, engine.expert_parallel),
        VLLMCacheConfig(engine.kv_dtype, service.engine.most_pages),
        VLLMSchedulerConfig(engine.max_decoding, engine.max_step_tokens),
    )


def server_info_router(service: Service) -> Router:
    @get("/server_info")
    async def server_info(config_format: FromQuery[Literal["text", "json"]] = "text") -> ServerInfo:
        """One replica's settings, under vLLM's names."""
        config = await asyncio.to_thread(describe_as_vllm, service)
        return ServerInfo(config if config_format == "json" else msgspec.json.encode(config).decode())

    @get("/version")
    async def server_version() -> ServerVersion:
        """The release of vLLM whose routes these follow, and our own."""
        own = version("loramux")
        return ServerVersion(f"{VLLM_RELEASE}+loramux.{own}", own)

    @get("/get_world_size")
    async def get_world_size() -> WorldSize:
        """The ranks of one replica."""
        return WorldSize(service.settings.engine.tensor_parallel)

    return Router("/", route_handlers=[server_info, server_version, get_world_size], opt=errors_as(error_body))
