"""DeepSeek-V2-Lite. Its adapters cover every projection, and the routed experts as `target_parameters` saves them."""

import torch

from benchmarks.race.shapes.shape import COMMON, Shape, mlp, normal

CONFIG = COMMON | {
    "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "vocab_size": 102400, "hidden_size": 2048,
    "intermediate_size": 10944, "num_hidden_layers": 27, "num_attention_heads": 16, "num_key_value_heads": 16,
    "q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6,
    "first_k_dense_replace": 1, "topk_method": "greedy", "rms_norm_eps": 1e-6, "rope_theta": 10000,
    "max_position_embeddings": 163840,
    "rope_scaling": {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 0.707,
                     "mscale_all_dim": 0.707, "original_max_position_embeddings": 4096},
}  # fmt: skip


class DeepseekLite(Shape):
    def attention(self, at):
        c = self.config
        hidden, heads, rank = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
        key, rotary, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
        return [
            (f"{at}.q_proj", heads * (key + rotary), hidden),
            (f"{at}.kv_a_proj_with_mqa", rank + rotary, hidden),
            (f"{at}.kv_b_proj", heads * (key + value), rank),
            (f"{at}.o_proj", hidden, heads * value),
        ]

    def mlps(self, at):
        if at == "model.layers.0.mlp":
            return super().mlps(at)
        c = self.config
        hidden, width = c["hidden_size"], c["moe_intermediate_size"]
        routed = [each for n in range(c["n_routed_experts"]) for each in mlp(f"{at}.experts.{n}", hidden, width)]
        return routed + mlp(f"{at}.shared_experts", hidden, width * c["n_shared_experts"])

    def plain(self, layer):
        at, c = f"model.layers.{layer}", self.config
        router = {f"{at}.mlp.gate.weight": normal(c["n_routed_experts"], c["hidden_size"])} if layer else {}
        return super().plain(layer) | router | {f"{at}.self_attn.kv_a_layernorm.weight": torch.ones(c["kv_lora_rank"])}

    def adapter(self, rank):
        (shapes, settings), c = super().adapter(rank), self.config
        shapes = {name: size for name, size in shapes.items() if ".experts." not in name}
        hidden, width, ranks = c["hidden_size"], c["moe_intermediate_size"], rank * c["n_routed_experts"]
        for layer in range(1, c["num_hidden_layers"]):
            for name, rows, columns in ("experts.base_layer", 2 * width, hidden), ("experts", hidden, width):
                at = f"model.layers.{layer}.mlp.{name}"
                shapes |= {f"{at}.lora_A.weight": (ranks, columns), f"{at}.lora_B.weight": (rows, ranks)}
        return shapes, settings | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


DEEPSEEK_V2_LITE = DeepseekLite(CONFIG, {16: 8})
