"""The base model: `decoder` runs `layers`, LoRA enters them through `ops`, and `loader` reads the weights."""
