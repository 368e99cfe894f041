"""Tensor, expert and data parallelism. To the decoder and the kernels, a rank's shard is a narrower model."""
