"""The model as plain data: its layers, their linear layers, and the vision tower. Needs no torch."""
