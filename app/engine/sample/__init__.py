"""The sampler: from logits to tokens and logprobs.

To add an option, give `SamplingParams` its field, and write a class in `logits_processors.py`, which says how.
"""
