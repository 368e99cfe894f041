"""Qwen3.5-9B's text model. As in its FP8 checkpoints, in_proj_b and in_proj_a stay in 16 bits; adapters cover them."""

import torch

from benchmarks.race.shapes.shape import COMMON, Shape, normal

CONFIG = COMMON | {
    "architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 4096,
    "intermediate_size": 12288, "num_hidden_layers": 32, "head_dim": 256, "num_attention_heads": 16,
    "num_key_value_heads": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "rms_norm_eps": 1e-6, "max_position_embeddings": 262144,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                        "mrope_section": [11, 11, 10], "mrope_interleaved": True},
}  # fmt: skip
NARROW = ("in_proj_b", "in_proj_a")


class Hybrid(Shape):
    @property
    def quantization(self):
        return super().quantization | {"ignore": ["lm_head", "re:.*in_proj_[ab]$"]}

    @property
    def widths(self):
        """DeltaNet's heads, the columns of its values, and those that it convolves."""
        heads, keys = (self.config[f"linear_num_{name}_heads"] for name in ("value", "key"))
        values = heads * self.config["linear_value_head_dim"]
        return heads, values, 2 * keys * self.config["linear_key_head_dim"] + values

    def is_linear(self, layer):
        return self.config["layer_types"][layer] == "linear_attention"

    def projections(self, layer):
        if not self.is_linear(layer):
            (name, rows, hidden), *others = super().projections(layer)
            return [(name, 2 * rows, hidden), *others]
        at, hidden, (heads, values, channels) = f"model.layers.{layer}", self.config["hidden_size"], self.widths
        inputs = {"in_proj_qkv": channels, "in_proj_z": values} | dict.fromkeys(NARROW, heads)
        own = [(f"{at}.linear_attn.{name}", rows, hidden) for name, rows in inputs.items()]
        return [*own, (f"{at}.linear_attn.out_proj", hidden, values), *self.mlps(f"{at}.mlp")]

    def plain(self, layer):
        at, (heads, _, channels) = f"model.layers.{layer}", self.widths
        norms = {name: torch.zeros_like(ones) for name, ones in super().plain(layer).items()}  # which count from one
        if not self.is_linear(layer):
            return norms | {f"{at}.self_attn.{n}_norm.weight": torch.zeros(self.config["head_dim"]) for n in "qk"}
        own = {
            "conv1d.weight": normal(channels, 1, self.config["linear_conv_kernel_dim"], std=0.5),
            "A_log": torch.linspace(-6, 0, heads),
            "dt_bias": torch.zeros(heads),
            "norm.weight": torch.ones(self.config["linear_value_head_dim"]),
        }
        return norms | {f"{at}.linear_attn.{name}": tensor for name, tensor in own.items()}

    def layer(self, layer):
        tensors = super().layer(layer)
        for name in [name for name, *_ in self.projections(layer) if name.endswith(NARROW)]:
            weight = tensors[f"{name}.weight"].float() * tensors.pop(f"{name}.weight_scale")
            tensors[f"{name}.weight"] = weight.bfloat16()
        return tensors


QWEN3_5_9B = Hybrid(CONFIG, {16: 8})
