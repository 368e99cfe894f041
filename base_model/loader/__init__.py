"""The model loader: downloads a checkpoint, reads its config and tensors, and builds the linear layers."""
