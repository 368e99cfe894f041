"""Qwen3-8B, and Qwen3-30B-A3B, whose adapters cover the experts too."""

import torch

from benchmarks.race.shapes.shape import COMMON, Shape, mlp, normal

CONFIG = COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048,
    "intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 48, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
    "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [], "rms_norm_eps": 1e-6, "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}  # fmt: skip
DENSE = COMMON | {
    "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096,
    "intermediate_size": 12288, "num_hidden_layers": 36, "head_dim": 128, "num_attention_heads": 32,
    "num_key_value_heads": 8, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "max_position_embeddings": 40960,
}  # fmt: skip


class Qwen3(Shape):
    def plain(self, layer):
        ones = torch.ones(self.config["head_dim"])
        return super().plain(layer) | {f"model.layers.{layer}.self_attn.{n}_norm.weight": ones for n in "qk"}


class Qwen3Moe(Qwen3):
    def mlps(self, at):
        sizes = self.config["hidden_size"], self.config["moe_intermediate_size"]
        return [each for n in range(self.config["num_experts"]) for each in mlp(f"{at}.experts.{n}", *sizes)]

    def plain(self, layer):
        at, config = f"model.layers.{layer}", self.config
        router = {f"{at}.mlp.gate.weight": normal(config["num_experts"], config["hidden_size"])}
        return super().plain(layer) | router


QWEN3_8B = Qwen3(DENSE, {16: 64, 8: 8, 32: 8, 64: 8, 128: 8}, {"head": 32, "dora": 4})
QWEN3_30B = Qwen3Moe(CONFIG, {16: 4})
