"""Adapters as tensors: reading PEFT folders, the device pool and the backends that apply them."""
