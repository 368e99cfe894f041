"""The layers that run: attention, MLA, GDN, the MLP and MoE, with their KV cache and attention backends."""
