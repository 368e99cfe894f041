"""The HTTP API.

Each part imports only those after it: app, protocols, http, metrics, serving, tool_parsers, auth, limits.
"""
