"""The life of one server: starting its processes, serving HTTP with uvicorn, and stopping."""
