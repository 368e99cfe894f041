"""HTTP itself: bodies, streamed replies, errors, the access log and the OpenAPI schema."""
