"""--cors-origin: which other sites' pages may call the server from a browser."""

from typing import Any

from starlette.middleware.cors import CORSMiddleware

EXPOSED = "ETag", "Retry-After", "X-Request-Id"


def allow_origins(app: Any, origins: tuple[str, ...]) -> Any:
    """Starlette's middleware, as Litestar's would not reach a fleet's ingress, which is a plain ASGI app.

    Keys are sent in headers, so cookies are not allowed.
    """
    if not origins:
        return app
    return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=EXPOSED)
