"""Vision towers, behind one interface: our own for Qwen3-VL and Qwen3.5, and transformers' for the others."""
