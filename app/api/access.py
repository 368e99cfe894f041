"""Who may call a route. One guard covers the whole app, so a new route needs a key unless it says otherwise."""

import hmac
import ipaddress
import os
from typing import Any
from urllib.parse import urlsplit

from litestar.connection import ASGIConnection

from loramux.app.api.callers import Caller
from loramux.app.errors import Problem
from loramux.app.settings import Settings

OPEN = {"access": "open"}  # values for a route's or a router's `opt`
ADMIN = {"access": "admin"}
METRICS = {"access": "metrics"}
OPERATOR, USER, NOBODY = Caller("admin", admin=True), Caller("api"), Caller("", prefixes=())


def check_access(connection: ASGIConnection[Any, Any, Any, Any], access: str | None, settings: Settings) -> Caller:
    headers = connection.headers
    if not settings.admin_key:
        refuse_foreign(headers.get("host", "localhost"), headers.get("origin"))
    if access == "open":
        return NOBODY
    if not (settings.admin_key or settings.api_key):
        return OPERATOR
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    if not given and access == "metrics" and settings.gateway_metrics:
        return NOBODY
    if is_key(given, settings.admin_key):
        return OPERATOR
    if not is_key(given, settings.api_key):
        cause = "The key is not one of this server's." if given else "This route needs a key."
        raise Problem(401, "unauthorized", f"{cause} Send it in the header `Authorization: Bearer KEY`.")
    if access in ("admin", "metrics"):
        remedy = "Send the admin key." if settings.admin_key else "Start the server with --admin-key, and send that."
        raise Problem(403, "forbidden", f"The API key can only generate. {remedy}")
    return USER


def is_key(given: bytes, key: str | None) -> bool:
    """A key that came from a file often ends in a newline, which no header can carry."""
    return bool(given and key and hmac.compare_digest(given, os.fsencode(key.strip())))


def refuse_foreign(host: str, origin: str | None) -> None:
    """Without a key, keep out web pages: they can reach loopback, directly or by pointing their own name at it."""
    remedy = "Use localhost, or start the server with --admin-key."
    port = loopback_port(f"http://{host}")
    if port is None:
        raise Problem(403, "foreign_host", f"A server with no admin key refuses the Host {host[:100]!r}. {remedy}")
    if origin is not None and loopback_port(origin) != port:
        raise Problem(
            403, "foreign_origin", f"A server with no admin key refuses the Origin {origin[:100]!r}. {remedy}"
        )


def loopback_port(url: str) -> int | None:
    """The URL's port, if it names this machine."""
    try:
        parts = urlsplit(url)
        local = parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback
        return (parts.port or 80) if local else None
    except ValueError:
        return None
