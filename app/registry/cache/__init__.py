"""Adapters in memory: the host tier, pins, and the fleet's map of who has which."""
