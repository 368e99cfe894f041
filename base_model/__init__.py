"""The base model: checkpoints, quantized linears, rotary, attention and the decoder."""
