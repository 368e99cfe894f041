"""The protocol that TGI and LoRAX share, with the fields of both."""
