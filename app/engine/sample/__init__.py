"""The sampler: from logits to tokens and logprobs."""
