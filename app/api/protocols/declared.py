"""What the routes declare, for a process that passes requests on and serves none: a fleet's ingress."""

from types import SimpleNamespace
from typing import Any, cast

from litestar import Litestar
from litestar.exceptions import HTTPException
from litestar.utils import normalize_path

from loramux.app.api.http.errors import Shape, details
from loramux.app.api.protocols.routes import protocol_routers
from loramux.app.api.protocols.shared.target import read_target
from loramux.app.api.serving.service import Service
from loramux.app.common.errors import Problem
from loramux.app.common.settings import Settings
from loramux.app.registry.store.ids import parse_reference


class DeclaredRoutes:
    """The protocols' routes, of which only the `opt` is read: the bodies that each takes, and its errors' shape."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        service = cast(Service, SimpleNamespace(settings=settings))  # all that a router reads until it is called
        self.app = Litestar(protocol_routers(service), openapi_config=None, logging_config=None)

    def error_shape(self, method: str, path: str) -> Shape:
        shape: Shape = self._find(method, path)[0].get("shape", details)
        return shape

    def access(self, method: str, path: str) -> str | None:
        access: str | None = self._find(method, path)[0].get("access")
        return access

    def takes_uploads(self, method: str, path: str) -> bool:
        return bool(self._find(method, path)[0].get("uploads"))

    def adapter_ids(self, method: str, path: str, content: bytes | bytearray) -> list[str]:
        """Those that the path's `id` or the body names, sorted and without versions. The route itself judges them."""
        opt, parameters = self._find(method, path)
        if "id" in parameters:
            references = [parameters["id"].removeprefix("/")]
        else:
            target = read_target(content, opt.get("takes", ()), self._settings.served_model_name)
            references = [reference for reference, _ in target["adapters"]]
        if len(references) > self._settings.max_mixed_adapters:
            return []
        try:
            return sorted({parse_reference(reference)[0] for reference in references})
        except Problem:
            return []

    def _find(self, method: str, path: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The route's `opt` and the path's parameters. Both are empty if there is no such route."""
        try:
            _, handler, _, parameters, _ = self.app.asgi_router.handle_routing(normalize_path(path), method)
        except HTTPException:
            return {}, {}
        return handler.opt, parameters
