"""Structured output: the masks that keep sequences within their grammars."""
