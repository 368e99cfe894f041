"""Runs transformers' own model with our linear layers and paged attention, where there is no native family."""
