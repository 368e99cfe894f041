"""The ways to apply a step's adapters. Each turns the step's segments into a subclass of `LayerOps`."""
