"""A model's tensors with random values. Unless a family says otherwise, they are Llama's, in compressed-tensors'
FP8-dynamic layout: a scale for each output channel, and the head in bfloat16."""

from dataclasses import dataclass, field

import torch

FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMMON = {"hidden_act": "silu", "torch_dtype": "bfloat16", "tie_word_embeddings": False,
          "bos_token_id": 0, "eos_token_id": 1}  # fmt: skip


def normal(*shape, std=0.02):
    return torch.randn(shape, device=DEVICE) * std


def mlp(at, hidden, width):
    return [(f"{at}.gate_proj", width, hidden), (f"{at}.up_proj", width, hidden), (f"{at}.down_proj", hidden, width)]


@dataclass(frozen=True)
class Shape:
    config: dict
    adapters: dict  # rank: how many
    kinds: dict = field(default_factory=dict)  # "head", "dora" or "classifier": how many more, of rank 16

    @property
    def quantization(self):
        scheme = {"targets": ["Linear"], "weights": FP8 | {"strategy": "channel", "dynamic": False},
                  "input_activations": FP8 | {"strategy": "token", "dynamic": True}}  # fmt: skip
        return {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed",
                "config_groups": {"group_0": scheme}, "ignore": ["lm_head", r"re:.*mlp\.gate$"]}  # fmt: skip

    def projections(self, layer):
        """Name, output width and input width of each linear layer that is quantized and adapted."""
        return [*self.attention(f"model.layers.{layer}.self_attn"), *self.mlps(f"model.layers.{layer}.mlp")]

    def attention(self, at):
        hidden, head = self.config["hidden_size"], self.config["head_dim"]
        q, kv = self.config["num_attention_heads"] * head, self.config["num_key_value_heads"] * head
        sizes = ("q", q, hidden), ("k", kv, hidden), ("v", kv, hidden), ("o", hidden, q)
        return [(f"{at}.{name}_proj", rows, columns) for name, rows, columns in sizes]

    def mlps(self, at):
        return mlp(at, self.config["hidden_size"], self.config["intermediate_size"])

    def plain(self, layer):
        """The layer's tensors that are stored in bfloat16."""
        ones = torch.ones(self.config["hidden_size"])
        return {f"model.layers.{layer}.{n}_layernorm.weight": ones for n in ("input", "post_attention")}

    def layer(self, layer):
        tensors = {name: tensor.bfloat16() for name, tensor in self.plain(layer).items()}
        for name, rows, columns in self.projections(layer):
            weight = normal(rows, columns)
            scale = weight.abs().amax(1, keepdim=True) / 448
            tensors[f"{name}.weight"] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}.weight_scale"] = scale
        return tensors

    def ends(self):
        """Embeddings of unit size keep tokens distinct through the layers, so that routers spread them."""
        table = self.config["vocab_size"], self.config["hidden_size"]
        ends = {"model.embed_tokens.weight": normal(*table, std=1), "lm_head.weight": normal(*table),
                "model.norm.weight": torch.ones(table[1])}  # fmt: skip
        return {name: tensor.bfloat16() for name, tensor in ends.items()}

    def adapter(self, rank):
        """The shape of each of an adapter's tensors, and what its config says of its targets."""
        shapes, targets = {}, set()
        for layer in range(self.config["num_hidden_layers"]):
            for name, rows, columns in self.projections(layer):
                shapes |= {f"{name}.lora_A.weight": (rank, columns), f"{name}.lora_B.weight": (rows, rank)}
                targets.add(name.rpartition(".")[2])
        return shapes, {"target_modules": sorted(targets)}
