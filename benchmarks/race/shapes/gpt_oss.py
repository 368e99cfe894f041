"""gpt-oss-20b as it is published: experts in MXFP4, and the rest in bfloat16. Its adapters cover the experts too."""

import torch

from benchmarks.race.shapes.shape import COMMON, DEVICE, Shape, normal

CONFIG = COMMON | {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880,
    "intermediate_size": 2880, "num_hidden_layers": 24, "head_dim": 64, "num_attention_heads": 64,
    "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128,
    "attention_bias": True, "rms_norm_eps": 1e-5, "rope_theta": 150000, "max_position_embeddings": 131072,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
}  # fmt: skip
EXPONENT = 118  # weights of about 0.006, so that the experts do not drown the tokens that the routers tell apart


class GptOss(Shape):
    @property
    def quantization(self):
        return {"quant_method": "mxfp4"}

    def mlps(self, at):
        return []

    def stacks(self, layer):
        """Name, PEFT's name for it, output width and input width."""
        at = f"model.layers.{layer}.mlp.experts"
        hidden, width = self.config["hidden_size"], self.config["intermediate_size"]
        return [(f"{at}.gate_up_proj", f"{at}.base_layer", 2 * width, hidden), (f"{at}.down_proj", at, hidden, width)]

    def layer(self, layer):
        at, experts = f"model.layers.{layer}", self.config["num_local_experts"]
        tensors = self.plain(layer) | {f"{at}.self_attn.sinks": normal(self.config["num_attention_heads"], std=1)}
        for name, rows, columns in [
            *self.projections(layer),
            (f"{at}.mlp.router", experts, self.config["hidden_size"]),
        ]:
            tensors |= {f"{name}.weight": normal(rows, columns, std=0.01), f"{name}.bias": normal(rows)}
        tensors |= {f"{name}_bias": normal(experts, rows) for name, _, rows, _ in self.stacks(layer)}
        tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        for name, _, rows, columns in self.stacks(layer):
            groups = experts, rows, columns // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8, device=DEVICE)
            tensors[f"{name}_scales"] = torch.full(groups, EXPONENT, dtype=torch.uint8)
        return tensors

    def adapter(self, rank):
        (shapes, settings), ranks = super().adapter(rank), rank * self.config["num_local_experts"]
        for layer in range(self.config["num_hidden_layers"]):
            for _, name, rows, columns in self.stacks(layer):
                shapes |= {f"{name}.lora_A.weight": (ranks, columns), f"{name}.lora_B.weight": (rows, ranks)}
        return shapes, settings | {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


GPT_OSS_20B = GptOss(CONFIG, {16: 8})
