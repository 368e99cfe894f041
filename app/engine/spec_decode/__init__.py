"""Speculative decoding (--speculate): draft tokens run as further rows of their sequence's step.

The `Drafter` decides how many rows each sequence gets, before their tokens are known. After a step is sampled, the
`Verifier` finds on the device which drafts were right, and has a `Guesser` fill the next step's rows.
"""
