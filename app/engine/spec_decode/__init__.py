"""--speculate: tokens guessed from a sequence's own text run as further decoding rows of its step."""
