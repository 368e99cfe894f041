"""Who may call a route. One guard covers the whole app, so a new route needs a key unless it says otherwise."""

import ipaddress
from typing import Any
from urllib.parse import urlsplit

from litestar.connection import ASGIConnection

from loramux.app.api.auth.callers import Caller, caller_of, hashed
from loramux.app.common.errors import Problem
from loramux.app.common.keys import Key, has_admin
from loramux.app.common.priority import HIGHEST
from loramux.app.common.settings import Settings

OPEN = {"access": "open"}  # values for a route's or a router's `opt`
ADMIN = {"access": "admin"}
WHOLE_SERVER = {"access": "operator"}
ANY_KEY = {"access": "key"}  # as a route has by default, but it does not count as a use of the model
METRICS = {"access": "metrics"}
OPERATOR, NOBODY = Caller("admin", "admin", highest_priority=HIGHEST), Caller("", prefixes=())


class Access:
    """Finds a request's caller by its key, and checks that its role reaches the route."""

    def __init__(self, settings: Settings) -> None:
        self._gateway_metrics, self._origins = settings.gateway_metrics, settings.cors_origins
        self.replace_keys(settings.keys)

    def replace_keys(self, keys: dict[str, Key]) -> None:
        self.by_name = {name: caller_of(name, key) for name, key in keys.items()}
        self._callers = {caller.digest: caller for caller in self.by_name.values()}
        self._has_admin = has_admin(keys)

    def has_revoked(self, caller: Caller) -> bool:
        """Whether the key that it was identified by is no longer one of the server's."""
        return bool(caller.digest) and caller.digest not in self._callers

    def identify(self, connection: ASGIConnection[Any, Any, Any, Any], access: str | None) -> Caller:
        headers = connection.headers
        if not self._has_admin:
            allowed = (origin := headers.get("origin")) in self._origins or "*" in self._origins
            refuse_foreign(headers.get("host", "localhost"), None if allowed else origin)
        if access == "open":
            return NOBODY
        if not self._callers:
            return OPERATOR
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if not given and access == "metrics" and self._gateway_metrics:
            return NOBODY
        given = given or headers.get("x-api-key", "").strip().encode("latin-1")  # as Anthropic's clients send it
        if not (given and (found := self._callers.get(hashed(given)))):
            cause = "The key is not one of this server's." if given else "This route needs a key."
            raise Problem("unauthorized", f"{cause} Send it in the header `Authorization: Bearer KEY`.")
        return found

    def check(self, caller: Caller, access: str | None) -> None:
        remedy = "Send an admin key." if self._has_admin else "Start the server with --admin-key, and send that."
        if caller.role == "metrics":
            if access != "metrics":
                raise Problem("forbidden", "This key can only read /metrics. Send another.")
        elif access == "admin" and not caller.admin:
            raise Problem("forbidden", f"This key can only generate. {remedy}")
        elif access == "operator" and not caller.operator:
            raise Problem("forbidden", f"This route acts on the whole server, so its key must see all ids. {remedy}")
        elif access == "metrics" and not (caller is NOBODY or caller.operator):
            detail = "/metrics needs the operator's admin key, or a metrics key. GET /status has this key's counts."
            raise Problem("forbidden", detail)


def refuse_foreign(host: str, origin: str | None) -> None:
    """Without a key, keep out web pages: they can reach loopback, directly or by pointing their own name at it."""
    remedy = "Use localhost, or start the server with --admin-key."
    port = loopback_port(f"http://{host}")
    if port is None:
        raise Problem("foreign_host", f"A server with no admin key refuses the Host {host[:100]!r}. {remedy}")
    if origin is not None and loopback_port(origin) != port:
        remedy = "Name it with --cors-origin."
        raise Problem("foreign_origin", f"A server with no admin key refuses the Origin {origin[:100]!r}. {remedy}")


def loopback_port(url: str) -> int | None:
    """The URL's port, if it names this machine."""
    try:
        parts = urlsplit(url)
        local = parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback
        return (parts.port or 80) if local else None
    except ValueError:
        return None
