"""The process that runs llguidance for the engine: a grammar and its tokens go in, and masks come out."""
