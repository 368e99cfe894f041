"""The service: command line, HTTP routes, adapter registry and engine."""
