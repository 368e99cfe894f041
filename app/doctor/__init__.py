"""`loramux doctor`: what this machine has, and whether each kernel is right on its card."""
