"""`loramux verify`: whether a running server gives what transformers and PEFT give."""
