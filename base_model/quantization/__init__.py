"""Quantized weights: `config` checks a checkpoint's method, `reader` reads its tensors, and `weights` multiplies."""
