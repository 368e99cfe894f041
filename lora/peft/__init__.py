"""Reads PEFT folders: `saved` opens and checks one, and `reader` turns it into an `Adapter`."""
