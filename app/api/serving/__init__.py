"""From the one internal request to a running generation. Nothing here knows a protocol."""
