"""--cors-origin: which other sites' pages may call the server from a browser."""

from typing import Any

from litestar import Litestar
from litestar.config.cors import CORSConfig
from litestar.middleware._internal.cors import CORSMiddleware

EXPOSED = ["ETag", "Retry-After", "X-Request-Id"]


def allow_origins(app: Any, origins: tuple[str, ...]) -> Any:
    """Litestar's middleware, around the whole of an ASGI app.

    Its `cors_config` would not reach a fleet's ingress, which is no Litestar app. Keys are sent in headers, so cookies
    are not allowed.
    """
    if not origins:
        return app
    cors = CORSMiddleware(app, CORSConfig(allow_origins=list(origins), expose_headers=EXPOSED))
    responder = Litestar(openapi_config=None, logging_config=None)  # it answers a preflight through the scope's app

    async def front(scope: Any, receive: Any, send: Any) -> None:
        scope["litestar_app"] = responder
        await cors(scope, receive, send)

    return front
