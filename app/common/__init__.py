"""What every process and package of the server shares. It imports nothing else of `app`."""
