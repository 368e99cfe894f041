"""The flags of vLLM, SGLang and LoRAX that `loramux serve` has another name for. docs/moving.md has the same table."""

from typing import Any

from typer.core import TyperCommand

ADVICE = {
    "--model --model-path --model-id": "Name the model first, as in `loramux serve MODEL`.",
    "--hostname": "Use --host.",
    "--admin-api-key": "Use --admin-key.",
    "--ssl-certfile --ssl-keyfile": "Use --tls-cert and --tls-key.",
    "--allowed-origins --cors-allow-origin": "Use --cors-origin, once for each.",
    "--scheduling-policy --enable-priority-scheduling": "Leave it out: `priority` needs no flag.",
    "--quantization": "Leave it out, since the checkpoint says. For a 16-bit one, use --quantize.",
    "--trust-remote-code": "Leave it out: remote code is never run.",
    "--kv-cache-dtype": "Use --kv-dtype.",
    "--tensor-parallel-size --tp-size --num-shard": "Use --tensor-parallel.",
    "--speculative-config --speculative-algorithm": "Use --speculate auto, and for EAGLE-3 or MTP --draft.",
    "--speculative-draft-model-path": "Use --draft.",
    "--enable-deterministic-inference": "Use --deterministic.",
    "--enable-fp32-lm-head": "Use --float32-head.",
    "--max-model-len --context-length --max-total-tokens": "Use --max-context.",
    "--max-num-seqs --max-running-requests": "Use --max-running.",
    "--max-queued-requests --max-concurrent-requests": "Use --max-queue.",
    "--max-num-batched-tokens --chunked-prefill-size --max-batch-prefill-tokens": "Use --max-step-tokens.",
    "--gpu-memory-utilization --mem-fraction-static --cuda-memory-fraction": "Use --gpu-memory, as in 20GiB.",
    "--otlp-traces-endpoint --otlp-endpoint --enable-trace": (
        "Set OTEL_EXPORTER_OTLP_ENDPOINT, and for port 4317 OTEL_EXPORTER_OTLP_PROTOCOL=grpc."
    ),
    "--max-logprobs": "Use --max-top-logprobs.",
    "--lora-modules --lora-paths --preloaded-adapter-ids": "Use --adapter ID=SOURCE, once for each.",
    "--default-adapter-source": "Use --adapter-fallback.",
    "--max-loras --max-loras-per-batch --max-active-adapters --adapter-memory-fraction": (
        "Use --adapter-memory, with a size like 4GiB."
    ),
    "--max-cpu-loras --max-loaded-loras": "Use --host-adapter-memory, with a size like 32GiB.",
    "--enable-lora --max-lora-rank --lora-target-modules": "Leave it out: adapters need no flag.",
    "--tool-call-parser --reasoning-parser --enable-auto-tool-choice": "Leave it out: the chat template says.",
    "--runner --is-embedding": "Leave it out: one server generates and embeds.",
}
BY_FLAG = {flag: advice for flags, advice in ADVICE.items() for flag in flags.split()}


class AdvisingCommand(TyperCommand):
    """Answers all of a command line's foreign flags at once. None is obeyed, since few mean quite the same."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = dict.fromkeys(arg.partition("=")[0].replace("_", "-") for arg in args)  # vLLM also takes underscores
        if lines := [f"{flag} is not a flag of loramux. {BY_FLAG[flag]}" for flag in flags if flag in BY_FLAG]:
            ctx.fail("\n".join(lines))
        return super().parse_args(ctx, args)
