"""HTTP routes: one module a protocol, all giving the same internal request."""
