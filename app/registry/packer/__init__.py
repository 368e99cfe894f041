"""The worker process that reads adapters and packs them into the host arena, and the API's client for it."""
