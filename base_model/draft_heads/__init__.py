"""Draft heads (--draft): a small decoder that guesses further tokens from the base's hidden states.

At each position it takes the base's hidden states there and the token that follows, and guesses the token after that.
It can then go on from its own output. No adapter acts on it: it meets them only in the hidden states.
"""
