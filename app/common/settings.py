"""What a server is started with."""

from typing import Literal

from msgspec import Struct

from loramux.app.common.keys import Key
from loramux.app.common.messages import EngineSettings


class Settings(Struct, frozen=True, kw_only=True):
    """A server's configuration: the flags of `loramux serve`, resolved. `engine` is the engine process's part."""

    engine: EngineSettings
    model: str  # as the user named it: a folder or a Hugging Face name
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    tls_cert: str | None = None  # a file, as is the key
    tls_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    replicas: int = 1
    keys: dict[str, Key] = {}  # by name
    chat_template: str | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    return_sampling_mask: bool = False
    speculate_memory: int = 1 << 30

    log_format: Literal["text", "json"] = "text"
    log_requests: Literal["none", "summary", "prompts"] = "summary"
    gateway_metrics: bool = False
    max_adapter_labels: int = 128

    store: str | None = None  # None: a folder for this base, in the user's data folder
    keep_versions: int | None = None  # None: the number that the store has
    sweep_after: float = 60.0  # seconds that retired files stay, for replicas that are reading them
    max_stale: float = 0.0  # seconds that a version is served on, with no word from the store or Redis
    redis_url: str | None = None
    host_adapter_memory: int | None = None  # None: from what is free
    adapter_roots: tuple[str, ...] = (".",)
    adapters: tuple[tuple[str, str], ...] = ()  # (id, source), registered at start
    adapter_fallback: str | None = None

    max_body_bytes: int = 16 << 20
    max_json_depth: int = 64
    max_adapter_bytes: int = 8 << 30
    max_buffered_bytes: int = 1 << 30
    client_timeout: float = 75.0  # longer than the 60 s of common load balancers, so that they close first
    drain_timeout: float = 20.0
    max_queue: int = 4096
    max_stop_strings: int = 32
    max_top_logprobs: int = 20
    max_choices: int = 8192
    max_mixed_adapters: int = 16
    max_grammar_bytes: int = 1 << 20
    max_image_bytes: int = 10 << 20
    max_image_pixels: int = 64_000_000
    engine_timeout: float = 600.0  # an engine that is silent for this many seconds is stuck
