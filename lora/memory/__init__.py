"""Adapters in memory: `packed` lays one out as bytes, and `pool` keeps those on the device."""
