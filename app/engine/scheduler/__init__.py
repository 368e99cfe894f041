"""The scheduler: which tokens, pages, adapters and images each step has. It sees integers, and imports no torch."""
