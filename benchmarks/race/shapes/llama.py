"""Llama-3.1-8B, and Llama-3.2-3B's layers."""

from benchmarks.race.shapes.shape import COMMON, Shape

CONFIG = COMMON | {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128, "num_attention_heads": 32,
    "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 500000.0, "max_position_embeddings": 131072,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                     "original_max_position_embeddings": 8192},
}  # fmt: skip
SMALLER = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}
LLAMA_8B = Shape(CONFIG, {16: 128, 8: 8, 32: 8, 64: 8, 128: 8}, {"head": 32, "dora": 4, "classifier": 64})
LLAMA_3B = Shape(CONFIG | SMALLER, {16: 8})
