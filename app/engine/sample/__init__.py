"""The sampler: from logits to tokens and logprobs.

To add a sampling option, see `logits_processors.py`.
"""
