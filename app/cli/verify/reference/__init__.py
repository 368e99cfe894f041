"""What the user evaluated, as transformers and PEFT run it.

It imports nothing of the server's models, tokenizers or templates, so a fault in those cannot cancel out.
"""
