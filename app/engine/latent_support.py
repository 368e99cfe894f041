"""Refuses settings and shapes that latent attention cannot run with."""

from loramux.app.messages import EngineSettings
from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.families.deepseek import LatentAttention

CACHED = 512, 64  # the widths of the latent and of the rotated key that FlashInfer's kernel is written for
TILE = 128  # of heads times tokens
MOST_TILES = 16384 - 256  # that FlashInfer's plan has room for, which it does not check, less the splits of long ones
WIDTHS = (16, 32, 64, 128)


def check_latent(settings: EngineSettings, config: ModelConfig) -> None:
    if not (part := next((part for part in config.parts if isinstance(part, LatentAttention)), None)):
        return
    if settings.kv_dtype == "fp8":
        raise ModelRejected("Latent attention keeps its cache in the model's dtype. Serve it without --kv-dtype fp8.")
    if settings.device == "cpu":
        return
    if (part.rank, part.rotary.dim) != CACHED or TILE % part.heads:
        raise ModelRejected(
            f"On a GPU, latent attention needs a kv_lora_rank of {CACHED[0]}, a qk_rope_head_dim of {CACHED[1]} and a "
            f"number of heads that divides {TILE}. They are {part.rank}, {part.rotary.dim} and {part.heads}. "
            "Use --device cpu."
        )
    if part.key_width not in WIDTHS or part.value_width not in WIDTHS or (part.query_rank or 0) % 16:
        raise ModelRejected(
            f"On a GPU, qk_nope_head_dim and v_head_dim must be among {WIDTHS}, and q_lora_rank a multiple of 16. "
            f"They are {part.key_width}, {part.value_width} and {part.query_rank}. Use --device cpu."
        )
    if settings.max_step_tokens * part.heads // TILE + 2 * settings.max_running > MOST_TILES:
        raise ModelRejected(
            f"With {part.heads} heads of latent attention, --max-step-tokens times {part.heads / TILE:g} and twice "
            f"--max-running may add up to {MOST_TILES}. Lower one of them."
        )
