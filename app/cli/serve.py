"""`loramux serve`: its flags, each also an environment variable, become Settings."""

import math
import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from loramux.base_model.utf8 import decode_utf8

UNITS = {"": 1} | {
    f"{unit}{i}b": base ** (n + 1) for n, unit in enumerate("kmgt") for i, base in (("", 1000), ("i", 1024))
}
MODEL, MEMORY, STORE, ACCESS, LIMITS = "Model", "Memory", "Adapters", "Address and keys", "Limits"
WATCH = "Logs and metrics"
SHARED = "one pool for both, of what is free"
FOREVER = 1e9  # seconds. Settings reach other processes as JSON, which has no infinity
USUAL_GUESSES, MOST_GUESSES = 8, 16


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:b|([kmgt]i?b))?", text.strip().lower())
    size = int(Decimal(match[1]) * UNITS[match[2] or ""]) if match else 0
    if not 0 < size < 2**62:
        raise typer.BadParameter(f"{text!r} is not a size. Write it like 512MiB or 4GiB.")
    return size


def parse_size_or_zero(text: str) -> int:
    return 0 if text.strip() == "0" else parse_size(text)


def parse_guesses(text: str) -> str:
    if text not in ("auto", *map(str, range(MOST_GUESSES + 1))):
        raise typer.BadParameter(f"{text!r} is neither auto nor a number from 0 to {MOST_GUESSES}.")
    return text


def flag(panel: str, help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, **settings)


def size(panel: str, help: str, default: str | bool = True) -> Any:
    return flag(panel, help, parser=parse_size, metavar="SIZE", show_default=default)


def seconds(panel: str, help: str, **settings: Any) -> Any:
    def finite(value: float | None) -> float | None:
        if value and math.isnan(value):
            raise typer.BadParameter("It is not a number. Give seconds, or inf for no limit.")
        return value and min(value, FOREVER)

    return flag(panel, help, callback=finite, **settings)


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(envvar="LORAMUX_MODEL", help="A folder or a Hugging Face name.")],
    host: Annotated[str, flag(ACCESS, "Any but a loopback address needs --admin-key.")] = "127.0.0.1",
    port: Annotated[int, flag(ACCESS, "0 takes a free one.", min=0, max=65535)] = 8000,
    admin_key: Annotated[str | None, flag(ACCESS, "The bearer token for every route.")] = None,
    api_key: Annotated[str | None, flag(ACCESS, "A bearer token that can only generate.")] = None,
    keys: Annotated[
        str | None, flag(ACCESS, "A TOML file of keys, with roles and limits. SIGHUP reads it again.", metavar="FILE")
    ] = None,
    tls_cert: Annotated[str | None, flag(ACCESS, "Serve HTTPS, with this chain in PEM.", metavar="FILE")] = None,
    tls_key: Annotated[
        str | None, flag(ACCESS, "Its private key.", metavar="FILE", show_default="in --tls-cert")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, flag(ACCESS, "A site whose pages may call the server. Repeatable.", metavar="ORIGIN")
    ] = None,
    replicas: Annotated[
        int, flag(MODEL, "More than one run on Ray Serve, here or at RAY_ADDRESS.", min=1, max=1024)
    ] = 1,
    model_impl: Annotated[
        Literal["auto", "native", "transformers"],
        flag(MODEL, "Whose code runs the model. auto is native where there is a family."),
    ] = "auto",
    device: Annotated[Literal["auto", "cuda", "cpu"], flag(MODEL, "auto is cuda if there is a GPU.")] = "auto",
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"], flag(MODEL, "auto is float32 on a CPU.")
    ] = "auto",
    kv_dtype: Annotated[
        Literal["auto", "fp8"], flag(MODEL, "fp8 holds twice the tokens in the KV cache, less exactly.")
    ] = "auto",
    quantize: Annotated[
        Literal["fp8", "int8", "nf4", "nf4-single"] | None,
        flag(MODEL, "Quantize a 16-bit model while loading. nf4 is QLoRA's, and nf4-single omits double quantization."),
    ] = None,
    lora_backend: Annotated[
        Literal["auto", "triton", "flashinfer", "torch"], flag(MODEL, "The kernels that apply adapters.")
    ] = "auto",
    tensor_parallel: Annotated[int, flag(MODEL, "Ranks that the model is split over, a GPU each.", min=1)] = 1,
    expert_parallel: Annotated[bool, flag(MODEL, "Each rank holds whole experts.")] = False,
    data_parallel_attention: Annotated[bool, flag(MODEL, "Each rank attends to its own sequences.")] = False,
    deterministic: Annotated[bool, flag(MODEL, "A request's tokens and logprobs do not depend on its batch.")] = False,
    float32_head: Annotated[bool, flag(MODEL, "Compute logits in float32.")] = False,
    speculate: Annotated[
        str | None,
        flag(
            MODEL,
            f"Guess up to N tokens a step, at most {MOST_GUESSES}, as far as that pays.",
            parser=parse_guesses,
            metavar="auto|N",
            show_default="0, or auto with --draft",
        ),
    ] = None,
    draft: Annotated[
        str | None, flag(MODEL, "An EAGLE-3 head to guess with, or mtp for the model's own.", metavar="MODEL")
    ] = None,
    max_context: Annotated[
        int | None, flag(MODEL, "Prompt and new tokens.", min=2, show_default="the model's, as memory allows")
    ] = None,
    served_model_name: Annotated[str | None, flag(MODEL, "The base's name.", show_default="MODEL")] = None,
    revision: Annotated[str | None, flag(MODEL, "A branch, tag or commit on the hub.")] = None,
    chat_template: Annotated[str | None, flag(MODEL, "A Jinja file, or the template itself.")] = None,
    logprobs_mode: Annotated[
        Literal["raw", "processed"], flag(MODEL, "processed: those of the distribution sampled from.")
    ] = "raw",
    return_sampling_mask: Annotated[
        bool, flag(MODEL, "/inference/v1/generate lists what each token was drawn from, unasked.")
    ] = False,
    enable_return_routed_experts: Annotated[
        bool, flag(MODEL, "Keep the experts that each token was routed to, and return them to trainers.")
    ] = False,
    gpu_memory: Annotated[int | None, size(MEMORY, "All that it takes of each GPU.", "what is free")] = None,
    adapter_memory: Annotated[int | None, size(MEMORY, "For adapters on the device.", SHARED)] = None,
    host_adapter_memory: Annotated[int | None, size(MEMORY, "For adapters on the host.", "from what is free")] = None,
    kv_memory: Annotated[int | None, size(MEMORY, "For KV and recurrent states.", SHARED)] = None,
    host_kv_memory: Annotated[
        int | None,
        flag(
            MEMORY,
            "For cached prefixes that have left the device. 0 keeps none.",
            parser=parse_size_or_zero,
            metavar="SIZE",
            show_default="0",
        ),
    ] = None,
    speculate_memory: Annotated[
        int | None,
        flag(
            MEMORY,
            "For the replies that --speculate guesses from. 0 keeps none.",
            parser=parse_size_or_zero,
            metavar="SIZE",
            show_default="1GiB",
        ),
    ] = None,
    max_running: Annotated[
        int | None, flag(MEMORY, "Sequences in a batch.", min=1, max=65536, show_default="256, or what fits the GPU")
    ] = None,
    max_step_tokens: Annotated[
        int | None, flag(MEMORY, "Tokens in a step.", min=1, max=1 << 20, show_default="8192, or what fits the GPU")
    ] = None,
    store: Annotated[
        str | None, flag(STORE, "A folder, s3://, gs:// or az://.", show_default="in the user's data folder")
    ] = None,
    keep_versions: Annotated[
        int | None,
        flag(STORE, "Versions kept for each id. The store remembers it.", min=1, show_default="the store's, or 10"),
    ] = None,
    sweep_after: Annotated[float, seconds(STORE, "Seconds until retired files are removed.", min=0.01)] = 60,
    max_stale: Annotated[float, seconds(STORE, "Seconds that a version is served with no store or Redis.", min=0)] = 0,
    redis_url: Annotated[str | None, flag(STORE, "Replicas that share a store and a Redis are one fleet.")] = None,
    adapter_root: Annotated[
        list[str] | None,
        flag(STORE, "A folder or bucket prefix that sources may name. Repeatable.", show_default="working directory"),
    ] = None,
    adapter: Annotated[
        list[str] | None, flag(STORE, "Register at start, unless done before. Repeatable.", metavar="ID=SOURCE")
    ] = None,
    adapter_fallback: Annotated[
        str | None, flag(STORE, "Register an unknown id from PREFIX/id on first use.", metavar="PREFIX")
    ] = None,
    log_format: Annotated[Literal["text", "json"], flag(WATCH, "json is one object a line.")] = "text",
    log_requests: Annotated[
        Literal["none", "summary", "prompts"], flag(WATCH, "What is logged of each request.")
    ] = "summary",
    gateway_metrics: Annotated[
        bool, flag(WATCH, "With no key, /metrics gives a gateway's gauges, which name adapters.")
    ] = False,
    max_adapter_labels: Annotated[int, flag(WATCH, "Adapters that have series of their own.", min=0)] = 128,
    max_body_bytes: Annotated[int | None, size(LIMITS, "A JSON body.", "16MiB")] = None,
    max_json_depth: Annotated[int, flag(LIMITS, "JSON nesting.", min=4, max=500)] = 64,
    max_adapter_bytes: Annotated[int | None, size(LIMITS, "An adapter's files.", "8GiB")] = None,
    max_rank: Annotated[int, flag(LIMITS, "An adapter's rank.", min=1)] = 1024,
    max_buffered_bytes: Annotated[int | None, size(LIMITS, "All open bodies and unread replies.", "1GiB")] = None,
    client_timeout: Annotated[float, seconds(LIMITS, "Seconds that a client may stall or idle.", min=1)] = 75,
    drain_timeout: Annotated[float, seconds(LIMITS, "Seconds that open requests get after SIGTERM.", min=0)] = 20,
    max_queue: Annotated[int, flag(LIMITS, "Requests that wait.", min=1)] = 4096,
    max_queue_wait: Annotated[float, seconds(LIMITS, "Seconds that a request waits.", min=0.01)] = 60,
    max_stop_strings: Annotated[int, flag(LIMITS, "`stop` strings in a request.", min=0)] = 32,
    max_top_logprobs: Annotated[int, flag(LIMITS, "`top_logprobs` in a request.", min=0)] = 20,
    max_choices: Annotated[int, flag(LIMITS, "Sequences in a request: prompts times `n`.", min=1)] = 8192,
    max_mixed_adapters: Annotated[int, flag(LIMITS, "`adapters` in a request.", min=1)] = 16,
    max_grammar_bytes: Annotated[int | None, size(LIMITS, "A JSON schema, regex or grammar.", "1MiB")] = None,
    max_images: Annotated[int, flag(LIMITS, "Images in a request. 0 leaves the vision tower out.", min=0)] = 32,
    max_image_bytes: Annotated[int | None, size(LIMITS, "An image's file.", "10MiB")] = None,
    max_image_pixels: Annotated[int, flag(LIMITS, "An image's width times its height.", min=1)] = 64_000_000,
    max_image_tokens: Annotated[
        int | None, flag(LIMITS, "A larger image is scaled down to this.", min=1, show_default="the model's")
    ] = None,
    engine_timeout: Annotated[
        float | None,
        seconds(LIMITS, "Seconds in one step until the engine counts as stuck.", min=2, show_default="60; CPU 600"),
    ] = None,
) -> None:
    """Serve a base model and its adapters."""
    flags = dict(locals())
    hooks = flags.pop("context").obj or {}  # from commands that start a server of their own

    from loramux.app.server.hangup import reloader

    reloader.hold_signal(bool(keys))  # before the slower imports

    from loramux.app.cli.web_flags import check_tls, read_origins
    from loramux.app.common.hardware import choose_device, choose_dtype
    from loramux.app.common.keys import KeysRejected, has_admin
    from loramux.app.common.messages import MTP, EngineSettings
    from loramux.app.common.settings import Settings
    from loramux.app.common.startup import CannotStart, keep_torch_out
    from loramux.app.common.tracer import get_tracer
    from loramux.app.fleet.launch import check_fleet, launch_fleet
    from loramux.app.server.launch import launch, take_port
    from loramux.base_model.config import ModelRejected
    from loramux.base_model.loader.download import fetch_draft_head, fetch_model

    if return_sampling_mask and logprobs_mode != "processed":
        detail = "Trainers take the logprobs to be those within the mask. Add --logprobs-mode processed."
        raise typer.BadParameter(detail, param_hint="--return-sampling-mask")
    keep_torch_out()
    flags["adapters"] = tuple(map(parse_adapter, flags.pop("adapter") or []))
    flags["adapter_roots"] = tuple(flags.pop("adapter_root") or ["."])
    flags["chat_template"] = chat_template and read_template(chat_template)
    flags["served_model_name"] = served_model_name or model
    try:
        flags["keys"] = reloader.read(keys, flags.pop("admin_key"), flags.pop("api_key"))
        get_tracer()  # or it would refuse its settings only after the download
        flags["cors_origins"] = read_origins(flags.pop("cors_origin") or [], bool(flags["keys"]))
        check_tls(tls_cert, tls_key)
        listener = take_port(host, port, has_admin(flags["keys"]))
        elsewhere = replicas > 1 and check_fleet(device, store)
        flags["device"] = device if elsewhere else choose_device(device)
        folder = fetch_model(model, flags.pop("revision"), impl=model_impl)
        if draft and draft != MTP:
            head = fetch_draft_head(draft)
            flags["draft"] = draft if elsewhere else str(head)  # other machines fetch it for themselves
        flags["dtype"] = choose_dtype(flags["device"], folder) if dtype == "auto" else dtype
    except (CannotStart, KeysRejected, ModelRejected) as error:
        raise SystemExit(f"Error: {error}") from None
    flags["engine_timeout"] = engine_timeout or (60 if flags["device"] == "cuda" else 600)
    flags["scalable"] = tuple(name for name in ("max_running", "max_step_tokens") if flags[name] is None)
    if gpu_memory and flags["device"] == "cpu":
        raise typer.BadParameter(
            "The server runs on a CPU. Use --kv-memory and --adapter-memory.", param_hint="--gpu-memory"
        )
    usual = EngineSettings(model_folder="")
    decoding = min(max_step_tokens or usual.max_step_tokens, max_running or usual.max_running)
    row_by_row = deterministic and flags["device"] == "cpu"
    if row_by_row:  # each token runs alone, so a long step would only stall streams, and drafts save no time
        flags["max_step_tokens"] = decoding
    guesses = speculate or ("auto" if draft else "0")
    flags["speculate"] = int(guesses) if guesses != "auto" else 0 if row_by_row else min(USUAL_GUESSES, decoding - 1)
    given = {name: value for name, value in flags.items() if value not in (None, "")}
    engine = {name: given.pop(name) for name in EngineSettings.__struct_fields__ if name in given}
    settings = Settings(engine=EngineSettings(model_folder=str(folder), **engine), **given)
    if replicas > 1:
        launch_fleet(settings, folder.name, listener, **hooks)  # a hub model's commit, as its branch may move
    launch(settings, listener, **hooks)


def parse_adapter(text: str) -> tuple[str, str]:
    id, _, source = text.partition("=")
    if not (id and source):
        raise typer.BadParameter(f"{text!r} is not ID=SOURCE, as in support=./out.", param_hint="--adapter")
    return id, source


def read_template(given: str) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        is_text = "{" in given and not os.path.exists(given)
        template = given if is_text else decode_utf8(Path(given).read_bytes())
        render_jinja_template([], chat_template=template)  # only compiles it
    except (OSError, UnicodeError, TemplateSyntaxError) as error:
        raise typer.BadParameter(f"{error}. Give a Jinja template or its file.", param_hint="--chat-template") from None
    return template
