"""Speculative decoding (--speculate): draft tokens run as further decoding rows of their sequence's step."""
