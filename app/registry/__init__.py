"""The adapter registry: ids and their versions, from a source to the store and on to host memory."""
