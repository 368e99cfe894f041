"""How checkpoints store quantized weights."""
