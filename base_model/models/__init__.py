"""The supported model families. Each says, with no torch, which layer specs a decoder layer consists of."""
