"""Each protocol's routes, and its translation to the internal request and back."""
