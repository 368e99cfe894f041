"""The text models of Gemma 4 E4B and 26B-A4B. Adapters cover attention and the dense MLP."""

import torch

from benchmarks.race.shapes.shape import COMMON, Shape, mlp, normal

PERIOD = ["sliding_attention"] * 5 + ["full_attention"]
CONFIG = COMMON | {
    "architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text", "vocab_size": 262144, "head_dim": 256,
    "global_head_dim": 512, "final_logit_softcapping": 30.0, "rms_norm_eps": 1e-6, "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0, "attention_k_eq_v": False, "enable_moe_block": False,
}  # fmt: skip
E4B = CONFIG | {
    "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42, "layer_types": PERIOD * 7,
    "num_attention_heads": 8, "num_key_value_heads": 2, "sliding_window": 512, "max_position_embeddings": 131072,
    "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 18,
}  # fmt: skip
A4B = CONFIG | {
    "hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 30, "layer_types": PERIOD * 5,
    "num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024, "max_position_embeddings": 262144,
    "attention_k_eq_v": True, "num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128,
    "top_k_experts": 8, "moe_intermediate_size": 704,
}  # fmt: skip
NORMS = ["input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"]


class Gemma4(Shape):
    def _heads(self, layer):
        """Their width, how many keys have, and the projections for keys and values."""
        config = self.config
        full = config["layer_types"][layer] == "full_attention"
        width, kv_heads, stored = config["global_head_dim" if full else "head_dim"], config["num_key_value_heads"], "kv"
        if full and config["attention_k_eq_v"]:
            kv_heads, stored = config["num_global_key_value_heads"], "k"
        return width, kv_heads, stored if layer < config["num_hidden_layers"] - config["num_kv_shared_layers"] else ""

    def _adapted(self, layer):
        at, hidden, (width, kv_heads, stored) = f"model.layers.{layer}", self.config["hidden_size"], self._heads(layer)
        q = self.config["num_attention_heads"] * width
        sizes = [("q", q, hidden), *((name, kv_heads * width, hidden) for name in stored), ("o", hidden, q)]
        return [(f"{at}.self_attn.{name}_proj", *shape) for name, *shape in sizes] + self.mlps(f"{at}.mlp")

    def projections(self, layer):
        config = self.config
        experts = (
            mlp(f"model.layers.{layer}.experts.{n}", config["hidden_size"], config["moe_intermediate_size"])
            for n in range(config["num_experts"] if config["enable_moe_block"] else 0)
        )
        return [*self._adapted(layer), *(each for expert in experts for each in expert)]

    def plain(self, layer):
        config, hidden, (width, _, stored) = self.config, self.config["hidden_size"], self._heads(layer)
        tensors, norms = {"layer_scalar": torch.full((1,), 0.9), "self_attn.q_norm.weight": torch.ones(width)}, NORMS
        if stored:
            tensors["self_attn.k_norm.weight"] = torch.full((width,), width**-0.5)
        if own := config["hidden_size_per_layer_input"]:
            tensors |= {"per_layer_input_gate.weight": normal(own, hidden)}
            tensors |= {"per_layer_projection.weight": normal(hidden, own)}
            norms = [*norms, "post_per_layer_input_norm"]
        if config["enable_moe_block"]:
            tensors |= {"router.proj.weight": normal(config["num_experts"], hidden), "router.scale": torch.ones(hidden)}
            tensors |= {"router.per_expert_scale": torch.ones(config["num_experts"])}
            norms = [*norms, f"{NORMS[2]}_2", f"{NORMS[3]}_1", f"{NORMS[3]}_2"]
        tensors |= {f"{name}.weight": torch.ones(hidden) for name in norms}
        return {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()}

    def ends(self):
        config, ends = self.config, super().ends()
        if own := config["hidden_size_per_layer_input"]:
            width = own * config["num_hidden_layers"]
            ends["model.embed_tokens_per_layer.weight"] = normal(config["vocab_size"], width).bfloat16()
            ends["model.per_layer_model_projection.weight"] = normal(width, config["hidden_size"]).bfloat16()
            ends["model.per_layer_projection_norm.weight"] = torch.ones(own, dtype=torch.bfloat16)
        return ends

    def adapter(self, rank):
        shapes, settings = super().adapter(rank)
        return {name: shape for name, shape in shapes.items() if ".experts." not in name}, settings


GEMMA4_E4B = Gemma4(E4B, {16: 8})
GEMMA4_26B = Gemma4(A4B, {16: 8})
